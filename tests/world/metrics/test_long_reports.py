"""What eval.py says of long rollouts, repeated frames and endings; its batch size; and the files that it spares."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from nanovwm import WorldModel, write_episode
from nanovwm.cli.flags import DEMO_MODEL, make_parser
from nanovwm.world.cli.eval import find_clips
from nanovwm.world.data.clips import Clips
from nanovwm.world.data.sources import pushing_sources
from nanovwm.world.metrics import endings, motion, page, report


def read_report(folder="runs/eval"):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_a_repeat_is_a_frame_that_stands_still_while_the_truth_moves():
    def flat(*levels):
        return torch.tensor(levels).view(1, -1, 1, 1, 1).expand(-1, -1, 3, 4, 4) / 255

    truth = flat(0, 100, 100, 102, 105, 205)  # it changes by 100, 0, 2, 3 and 100; 1% of the range is 2.55
    samples = [truth, flat(7, 7, 7, 7, 7, 7), flat(0, 9, 9, 9, 10, 21), flat(50, 0, 0, 0, 0, 0)]
    assert motion.repeat_sums(torch.stack(samples, dim=1), truth).tolist() == [[[0, 3], [3, 3], [1, 3], [2, 3]]]


@pytest.mark.usefixtures("models_loaded_once")
def test_a_long_report_has_scores_by_frame_and_short_pictures(run, monkeypatch):
    monkeypatch.setattr(page, "GIF_FRAMES", 6)
    monkeypatch.setattr(page, "SHEET_FRAMES", 4)
    said = run("eval", "--data", "pushing", "--examples", 1, "--frames", 11)
    found = read_report()
    assert found["curve_frames"] == list(range(1, 12))
    rows = [line.split() for line in said[said.index("PSNR at frame") :].splitlines()]
    assert rows[0][3:] == ["+1", "+5", "+10", "+11"]
    assert rows[1] == ["model", *(f"{found['curves']['psnr'][frame - 1]:.2f}" for frame in (1, 5, 10, 11))]

    frames = pushing_sources(1, 12, 32, held_out=True)[0].frames(slice(1, None)) / 255
    assert found["moving_frames"] == (np.square(np.diff(frames, axis=0)).mean(axis=(1, 2, 3)) >= 1e-4).sum() > 0
    assert found["baselines"]["repeat_last"]["repeated"] == 1 > found["repeated"]

    html = Path("runs/eval/report.html").read_text()
    assert [f"<figcaption>+{frame}<" in html for frame in (2, 3, 6, 9, 11)] == [False, True, True, True, True]
    assert "<th>PSNR at frame" in html and "<th>SSIM at frame" in html
    with Image.open("runs/eval/rollouts.gif") as gif:
        assert gif.n_frames == 7  # the context, every second frame, and the last
    # One clip has no other's actions to take, and is shown once.
    assert found["baselines"]["shuffled_actions"] is None and "No shuffled_actions" in said
    assert html.count(" rollout: ") == 1


@pytest.mark.usefixtures("models_loaded_once")
def test_the_batch_size_changes_no_score(run, monkeypatch):
    sizes = []
    batch = report.Scorer.batch
    monkeypatch.setattr(report.Scorer, "batch", lambda scorer, rows: sizes.append(len(rows)) or batch(scorer, rows))
    figures = {}
    for size in (2, 3):
        run("eval", "--data", "pushing", "--examples", 3, "--frames", 2, "--samples", 2, "--batch-size", size)
        figures[size] = []
        json.loads(Path("runs/eval/metrics.json").read_text(), parse_float=figures[size].append)
    assert sizes == [2, 1, 3]
    assert np.array(figures[2], float) == pytest.approx(np.array(figures[3], float), rel=1e-3, abs=1e-4)


def test_too_many_samples_are_refused_at_once(refusal):
    assert "from 1 to 65536" in refusal("eval", "--data", "nowhere", "--samples", 65537)
    clips = Clips(pushing_sources(1, 2, 32, held_out=True), 2)
    with pytest.raises(ValueError, match="samples must be"):
        report.evaluate(WorldModel.from_pretrained(DEMO_MODEL), clips, [0], report.Protocol(samples=65537))


def test_the_default_frames_fit_the_episodes_that_are_scored(episode_file):
    model = WorldModel.from_pretrained(DEMO_MODEL)
    args = make_parser("eval", None).parse_args(["--data", "data"])
    episode_file("data/short.npz", frames=3)
    episode_file("data/preview.npz", frames=12, action=None)
    clips = find_clips(model, args, [])
    assert clips.frames == 3

    held_out = replace(model.dataset, held_out_hashes=(clips.sources[0].identity.content,))
    model.metadata = replace(model.metadata, datasets={"mine": held_out})
    episode_file("data/trained-on.npz", frames=5, seed=1)
    assert [source.name for source in find_clips(model, args, []).sources] == ["data/short.npz"]
    args.all = True
    assert find_clips(model, args, []).frames == 5


def test_ending_scores_match_counting():
    rng = np.random.default_rng(0)
    at_endings = rng.integers(2, 11, 20) / 10  # with ties, some of them at the threshold
    elsewhere = rng.integers(0, 8, 50) / 10
    got = endings.summarise(at_endings, elsewhere)
    assert got["auc"] == pytest.approx((1 + np.sign(at_endings[:, None] - elsewhere)).mean() / 2)
    assert got["recall"] == sum(at_endings > 0.55) / 20 and got["false_positive_rate"] == sum(elsewhere > 0.55) / 50
    assert endings.summarise(at_endings[:0], elsewhere)["recall"] is None


def test_each_ending_is_scored_at_its_own_step(run, monkeypatch):
    model = WorldModel.from_pretrained(DEMO_MODEL)
    model.dynamics.termination_linear = torch.nn.Linear(model.dynamics.llm.config.hidden_size, 1)
    model.dataset = replace(model.dataset, terminations=True)
    rollout = model.rollout

    def reading_endings_from_actions(context, actions, **options):
        out = rollout(context, actions, **options)
        assert out.terminated.shape == actions[:, None, :, 0].shape
        out.terminated = actions[:, None, :, 0]
        return out

    model.rollout = reading_endings_from_actions
    monkeypatch.setattr(WorldModel, "from_pretrained", lambda *_, **__: model)
    Path("data").mkdir()
    for number, (last_action, ends) in enumerate([(0.9, True), (0.3, True), (0.7, False)]):
        frames = np.random.default_rng(number).integers(0, 256, (6, 32, 32, 3), np.uint8)
        actions = np.array([[0.1, 0]] * 4 + [[last_action, 0]])
        write_episode(f"data/{number}.npz", frames, actions, terminated=np.array([False] * 4 + [ends]))

    # Neither the first clip of all nor the last one ends, so two more are added.
    monkeypatch.setattr("nanovwm.world.cli.eval.at_random", lambda count, most: [0, count - 1])
    said = run("eval", "--data", "data", "--frames", 2, "--examples", 2)
    want = {"endings": 2, "other_steps": 6, "recall": 1 / 2, "false_positive_rate": 1 / 6, "auc": 11 / 12}
    assert read_report()["endings"] == pytest.approx(want)
    for where in (said, Path("runs/eval/report.html").read_text()):
        assert "50% of 2 are predicted at their step, and 16.7% of 6 other steps" in where


@pytest.mark.usefixtures("models_loaded_once")
def test_sample_writes_over_no_input_file(run, refusal, episode_file):
    for number in range(2):
        episode_file(f"eps/ep{number}.npz", seed=number)
    Path("eps/ep2.npz").write_bytes(b"PK, but damaged")
    Path("eps/ep3.npz").symlink_to(episode_file("elsewhere.npz"))
    Path("hard.npz").hardlink_to("eps/ep1.npz")
    Path("soft.npz").symlink_to("eps/ep1.npz")
    for name in ("eps/ep1.png", "goal.png"):
        Image.new("RGB", (32, 32)).save(name)
    before = {file: file.read_bytes() for file in Path().rglob("*.*")}

    command = ["sample", "--input", "eps", "--episode", 0, "--frames", 1]
    for out in before.keys() - {Path("goal.png")}:
        assert f"{out} is among the input files" in refusal(*command, "--out", out)
    assert "among the input files" in refusal(*command, "--goal", "goal.png", "--out", "goal.png")
    for _ in range(2):  # its own output may be replaced
        run(*command, "--out", "new.npz")
    assert before == {file: file.read_bytes() for file in before}


def write_gif(name):
    frames = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue", "green")]
    frames[0].save(name, save_all=True, append_images=frames[1:])
    return Path(name).read_bytes()


@pytest.mark.usefixtures("models_loaded_once")
def test_eval_writes_over_no_input_file(run, refusal, episode_file):
    episode_file("data/a.npz", frames=2)
    mine = write_gif("data/rollouts.gif")
    assert "data/rollouts.gif is among the input files" in refusal("eval", "--data", "data", "--out", "data")
    assert Path("data/rollouts.gif").read_bytes() == mine

    Path("data/rollouts.gif").unlink()
    for _ in range(2):  # its own report may be replaced, even in the data's folder
        run("eval", "--data", "data", "--out", "data/report")


def test_eval_spares_an_earlier_reports_gif_if_that_is_what_it_scores(refusal, case_folder):
    Path("report").mkdir()
    Path("report/metrics.json").touch()
    Path("report/report.html").touch()
    write_gif("report/rollouts.gif")
    model = case_folder("ivideogpt-tiny-action-free")
    assert "among the input files" in refusal(
        "eval", "--model", model, "--data", "report/rollouts.gif", "--out", "report"
    )
