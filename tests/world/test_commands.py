"""sample.py and eval.py as a user runs them, on the shipped demo model."""

import json
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from nanovwm import WorldModel
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.cli.main import main
from nanovwm.data import pushing
from tiny_runs import ROOT


def script(name, *argv):
    return subprocess.run([sys.executable, ROOT / name, *map(str, argv)], capture_output=True, text=True)


@pytest.mark.parametrize("as_script", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_bare_sample_writes_an_enlarged_gif(as_script, capsys):
    if as_script:
        done = script("sample.py")
        assert done.returncode == 0 and not done.stdout, done.stderr
    else:
        assert main("sample", []) == 0 and not capsys.readouterr().out
    with Image.open("rollout.gif") as gif:
        assert gif.n_frames == 9 and gif.height >= 128


def test_a_mistake_is_one_line_and_exit_status_2():
    done = script("eval.py", "--model", "nowhere", "--data", "pushing")
    assert done.returncode == 2 and done.stderr.startswith("error: nowhere") and done.stderr.count("\n") == 1


def test_help_does_not_load_torch():
    code = "import sys, nanovwm.cli.main as m; m.make_parser('train', None); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.usefixtures("models_loaded_once")
def test_the_demo_model_is_small_and_beats_its_baselines(run):
    assert sum(file.stat().st_size for file in DEMO_MODEL.rglob("*") if file.is_file()) <= 4_000_000
    table = run("eval", "--data", "pushing", "--examples", 16, "--out", "out")
    report = json.loads(Path("out/metrics.json").read_text())
    psnr = {name: scores["psnr"] for name, scores in report["baselines"].items()}
    assert psnr["tokenizer"] > report["psnr"] > max(psnr["repeat_last"], psnr["shuffled_actions"]) + 4
    assert f"{report['psnr']:.2f}" in table and report["protocol"]["frames"] == 8


@pytest.mark.parametrize("direction", [(1, 0), (-1, 0), (0, 1), (0, -1)])
@pytest.mark.usefixtures("models_loaded_once")
def test_in_the_demo_model_the_pusher_obeys_and_pushes_the_block(direction):
    action, colours = (
        np.array([direction], np.float32),
        np.stack([pushing.TABLE, pushing.PUSHERS[0], pushing.BLOCKS[0]]),
    )
    pusher, block = 0.5 - 0.33 * action, 0.5 - 0.05 * action
    context = torch.from_numpy(pushing.render(pusher, block, colours, 32)).permute(0, 3, 1, 2)[None] / 255
    frame = WorldModel.from_pretrained(DEMO_MODEL).rollout(context, np.tile(action, (1, 3, 1)), temperature=0).frames
    for _ in range(3):
        pusher, block = pushing.move(pusher, block, action)
    nearest = torch.cdist(frame[0, 0, -1].flatten(1).T * 255, torch.from_numpy(colours)).argmin(1).view(32, 32)
    for thing, want in ((1, pusher), (2, block)):
        centre = ((nearest == thing).nonzero().flip(1) + 0.5).mean(0) / 32
        assert centre.numpy() == pytest.approx(want[0], abs=0.06)  # they moved by 0.3 and 0.25


@pytest.mark.usefixtures("models_loaded_once")
def test_every_kind_of_output(run, episode_file):
    for suffix in ("png", "mp4", "npz"):
        run("sample", "--input", episode_file(), "--frames", 10, "--samples", 2, "--out", f"new/x.{suffix}")
    assert imageio.get_reader("new/x.mp4").count_frames() == 11
    assert Image.open("new/x.png").width > 11 * 96
    saved = np.load("new/x.npz")
    assert saved["frames"].shape == (1, 2, 10, 32, 32, 3) and saved["rewards"].shape == (1, 2, 10)


def test_eval_scores_only_what_training_held_out(run, dynamics, episode_file):
    for number in range(3):
        episode_file(f"data/{number}.npz", seed=number)
    run("train", *dynamics, "data.path=data", "train.steps=1", "data.split=last")
    Path("data/2.npz").rename("data/00-renamed.npz")
    for flags, episodes in (([], 1), (["--all"], 3)):
        run("eval", "--model", "runs/demo", "--data", "data", "--start-before", 2, *flags)
        protocol = json.loads(Path("runs/eval/metrics.json").read_text())["protocol"]
        assert (protocol["episodes"], protocol["clips"]) == (episodes, 2 * episodes)


@pytest.mark.parametrize("command", [["sample", "--input"], ["eval", "--data"]])
@pytest.mark.parametrize(
    ("episode", "flags", "message"),
    [
        ({"action_size": 7}, [], "actions of size 7, but the model takes actions of size 2"),
        ({"action": np.full((11, 2), np.nan)}, [], "action is NaN, infinite or missing in row 0"),
        ({"frames": 1}, [], "too short"),
        ({}, ["--frames", 12], "it has 12 frames, and a clip of 13"),
        ({"wrist": np.zeros((12, 4, 4, 3))}, [], "several cameras: image, wrist"),
    ],
)
@pytest.mark.usefixtures("models_loaded_once")
def test_a_bad_episode_gets_a_short_error(refusal, episode_file, command, episode, flags, message):
    said = refusal(*command, path := episode_file(**episode), *flags)
    assert message in said and str(path) in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "x.jpg"], "ends in .gif"),
        (["--samples", "0"], "--samples"),
        (["--temperature", "nan"], "temperature"),
        (["--device", "abacus"], "abacus"),
        (["--input", "gone.npz"], "no such file"),
    ],
)
@pytest.mark.usefixtures("models_loaded_once")
def test_a_bad_flag_gets_a_short_error(refusal, flags, message):
    assert message in refusal("sample", *flags)


@pytest.mark.slow
def test_real_episodes_roll_out_at_the_published_size(run, real_episodes, case_folder):
    for episode, flags in (("bair", ["--camera", "aux1_image"]), ("fractal", [])):
        path, model = real_episodes / f"{episode}.npz", case_folder("ivideogpt-64")
        run("sample", "--model", model, "--input", path, *flags, "--frames", 2, "--out", "x.npz")
        assert np.load("x.npz")["frames"].shape == (1, 1, 2, 64, 64, 3)


@pytest.mark.usefixtures("models_loaded_once")
def test_a_video_has_the_rate_and_the_size_that_are_asked_for(run):
    run("sample", "--episode", 0, "--frames", 4, "--out", "plain.gif")
    run("sample", "--episode", 0, "--frames", 4, "--out", "talk.gif", "--fps", 30, "--scale", 2)
    run("sample", "--episode", 0, "--frames", 4, "--out", "talk.mp4", "--fps", 7.5, "--scale", 2)
    with Image.open("plain.gif") as plain, Image.open("talk.gif") as gif, imageio.get_reader("talk.mp4") as video:
        about = video.get_meta_data()
        assert about["size"] == gif.size == (2 * plain.width, 2 * plain.height) and about["fps"] == 7.5
        halved = np.array(gif.convert("RGB"))[::2, ::2]
        assert np.array_equal(halved[18:], np.array(plain.convert("RGB"))[18:])  # below the captions
        durations = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
        assert sum(durations[1:4]) == 100


@pytest.mark.parametrize(
    "flags", ["--fps 0", "--fps nan", "--fps 60", "--fps 6 --out a.png", "--scale 2 --out a.npz", "--scale 9"]
)
def test_a_rate_or_a_size_that_the_file_cant_have_is_refused(refusal, flags):
    assert flags.split()[0] in refusal("sample", *flags.split())
