"""The scores against their oracles, and the report that eval.py makes of them."""

import json
import re
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from scipy.linalg import sqrtm
from skimage.metrics import mean_squared_error, peak_signal_noise_ratio, structural_similarity

import metric_cases
from nanovwm import WorldModel
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.data.episodes import at_random, evenly
from nanovwm.formats.weights import sha256
from nanovwm.messages import InputError
from nanovwm.metrics import fvd
from nanovwm.metrics.frames import score
from nanovwm.metrics.lpips import load_lpips
from nanovwm.world.data.clips import Clips
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.data.sources import pushing_sources
from nanovwm.world.metrics import report, scores, tables
from nanovwm.world.tasks.validation import validation_clips
from tiny_runs import ROOT, torchrun


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_scores_match_scikit_image(noise):
    truth = torch.nn.functional.interpolate(torch.rand(3, 3, 6, 8), (30, 40), mode="bilinear")
    guess = truth + noise * torch.randn_like(truth)
    got = score(guess, truth)
    for i, pair in enumerate(zip(truth, guess, strict=True)):
        x, y = ((frame.clamp(0, 1) * 255).round().byte().numpy() for frame in pair)
        ssim = structural_similarity(x, y, channel_axis=0, gaussian_weights=True, use_sample_covariance=False)
        assert got["ssim"][i].item() == pytest.approx(ssim, abs=1e-4)
        assert got["psnr"][i].item() == pytest.approx(peak_signal_noise_ratio(x, y), abs=1e-4)
        assert got["mse"][i].item() == pytest.approx(mean_squared_error(x, y) / 255**2, rel=1e-4)


def test_a_perfect_frame_is_capped():
    frame = torch.rand(3, 16, 16)
    assert {k: v.item() for k, v in score(frame, frame).items()} == pytest.approx({"psnr": 50, "ssim": 1, "mse": 0})


@pytest.mark.parametrize("clips", [2, 3, 17])
def test_shuffling_leaves_no_clip_its_own_actions(clips):
    actions = torch.arange(clips)[:, None, None].expand(-1, 4, 2)
    for seed in range(10):
        mixed = scores.shuffled(actions, seed)
        assert (mixed != actions).all() and torch.equal(mixed.sort(0).values, actions)


def test_scores_match_recorded_piqa_and_lpips(lpips_folder):
    (truth, guess), want = metric_cases.pictures(), json.loads(metric_cases.RECORD.read_text())
    got = score(guess, truth, eight_bit=False) | {"lpips": load_lpips(str(lpips_folder))[0](guess, truth)}
    for name in ("psnr", "ssim", "lpips"):
        assert got[name].tolist() == pytest.approx(want[name], abs=1e-4)


def distance(x, y):
    """The Fréchet distance of two sets of features, summed in batches as eval.py does."""

    def moments(rows):
        clips = torch.zeros(1, 9, 3, 1, 1)
        return sum(fvd.moments(lambda *_, part=part, **__: part, clips) for part in torch.from_numpy(rows).split(7))

    return fvd.frechet_distance(moments(x), moments(y))


def test_the_frechet_distance_has_its_closed_form():
    rng = np.random.default_rng(0)
    corners = np.concatenate([np.eye(4), -np.eye(4)]) * 2  # mean 0 and covariance 1, exactly
    a, b, shift, turn = *rng.uniform(0.5, 9, (3, 4)), np.linalg.qr(rng.normal(size=(4, 4)))[0]
    want = np.square(shift).sum() + np.square(a - b).sum()
    assert distance(corners * a @ turn, corners * b @ turn + shift) == pytest.approx(want, abs=1e-8)
    x, y = rng.normal(size=(2, 50, 6)) @ rng.normal(size=(2, 6, 6))  # covariances that don't commute
    p, q = np.cov(x.T, bias=True), np.cov(y.T, bias=True)
    want = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(p + q - 2 * sqrtm(p @ q).real)
    assert distance(x, y) == pytest.approx(want, abs=1e-6)


def test_fvd_is_zero_for_few_equal_clips_and_refuses_short_ones():
    features = 50 + 10 * np.random.default_rng(0).normal(size=(5, 400))
    assert 0 <= distance(features, features[::-1].copy()) < 1e-4
    with pytest.raises(InputError, match="9 frames or more"):
        fvd.moments(None, torch.zeros(1, 8, 3, 4, 4))


class StandIn(torch.nn.Module):
    """Is called as I3D is, and checks its input."""

    def forward(self, x: torch.Tensor, rescale: bool = False, resize: bool = False, return_features: bool = False):
        assert rescale and resize and return_features and x.shape[1] == 3 and 100 < x.max() <= 255
        return torch.nn.functional.adaptive_avg_pool3d(x, (2, 2, 2)).flatten(1)


@pytest.fixture
def i3d(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(StandIn()).save(path := tmp_path / fvd.FILE)
    return path


def test_a_downloaded_i3d_is_loaded_only_with_the_published_hash(i3d, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: i3d.parent)
    with pytest.raises(InputError, match="not the published I3D"):
        fvd.load_i3d("lab/i3d", "cpu")
    monkeypatch.setattr(fvd, "PUBLISHED_SHA256", sha256(i3d))
    assert fvd.load_i3d("lab/i3d", "cpu")[1] == {fvd.FILE: sha256(i3d)}


def test_standard_errors_count_episodes_not_clips():
    values = np.random.default_rng(0).normal(size=9)
    want = values.std(ddof=1) / 3
    assert report.standard_error(values, np.arange(9)) == pytest.approx(want)
    assert report.standard_error(values.repeat(5), np.arange(9).repeat(5)) == pytest.approx(want)
    assert report.standard_error(values, np.zeros(9, int)) is None


@torch.no_grad()
def perplexity_by_transformers(ids, actions, given):
    """The demo model's perplexity on `ids` [B, L], from its files alone. transformers aligns logits and labels."""
    weights = {name: w.float() for name, w in load_file(DEMO_MODEL / "transformer/model.safetensors").items()}
    config = transformers.LlamaConfig.from_json_file(DEMO_MODEL / "transformer/config.json")
    llama = transformers.LlamaForCausalLM(config).eval()
    llama.load_state_dict({name.removeprefix("llm."): w for name, w in weights.items() if name.startswith("llm.")})

    units = json.loads((DEMO_MODEL / "nanovwm.json").read_text())["datasets"]["pushing"]
    normalised = (actions - torch.tensor(units["action_mean"])) / torch.tensor(units["action_std"])
    normalised = torch.nn.functional.pad(normalised, (0, 0, given, 0))  # a given frame has a zero action
    separators = (ids[0] == config.vocab_size - 1).nonzero()[:, 0]  # one opens each future frame
    embeddings = llama.model.embed_tokens(ids)
    embeddings[:, separators] += normalised @ weights["action_linear.weight"].T + weights["action_linear.bias"]
    labels = ids.clone()
    labels[:, : separators[given] + 1] = -100  # the context, any given frames and the next separator aren't predicted
    return llama(inputs_embeds=embeddings, labels=labels).loss.exp().item()


@pytest.mark.parametrize(
    ("name", "rows_a_batch", "given"),
    [
        ("default", 1, 0),
        ("ivideogpt", 32, 1),
        pytest.param("default", 32, 1, marks=pytest.mark.slow),
        pytest.param("ivideogpt", 1, 0, marks=pytest.mark.slow),
    ],
)
def test_each_protocol_equals_its_rules_worked_by_hand(name, rows_a_batch, given, lpips_folder, monkeypatch):
    model, clips = WorldModel.from_pretrained(DEMO_MODEL), Clips(pushing_sources(3, 3, 32, True), 3)
    model.metadata = replace(model.metadata, overlap=3 * given)  # as a renewing model, and as a sliding one
    monkeypatch.setattr(report, "ROLLOUTS_PER_BATCH", rows_a_batch)
    lpips, paper = load_lpips(str(lpips_folder))[0], name == "ivideogpt"
    got, pictures = report.evaluate(model, clips, range(3), report.Protocol(name, 4, 2.0), report.Networks(lpips))

    clip, (actions, rewards) = clips.pixels(range(3)), clips.steps(range(3))
    seeds = np.random.SeedSequence(0).generate_state(3).tolist()
    out, ids = model.rollout(clip[:, :1], actions, samples=4, temperature=2.0, seed=seeds), model.tokenize(clip)
    guess, truth = (out.frames * 255).round() / 255, clip[:, None, 1:]
    if paper:
        guess, truth = (
            torch.cat([model.detokenize(ids)[:, None, :1].expand(-1, 4, -1, -1, -1, -1), out.frames], 2),
            clip[:, None],
        )
    psnr = -10 * ((guess - truth).square().mean((3, 4, 5)) + 1e-8).log10().mean(2)
    distances = lpips(guess.flatten(0, 2), truth.expand_as(guess).flatten(0, 2)).view(3, 4, -1).mean(2)
    by_clip = psnr.amax(1) if paper else psnr.mean(1)
    assert got["psnr"] == pytest.approx(by_clip.mean().item(), abs=1e-3) == np.mean(got["curves"]["psnr"])
    assert got["lpips"] == pytest.approx((distances.amin(1) if paper else distances).mean().item(), abs=1e-4)
    assert got["reward_error"] == pytest.approx((out.rewards - rewards[:, None]).abs().mean().item(), abs=1e-4)
    sequence = model.tokenize(torch.cat([clip[:, :given], clip], 1))
    assert got["perplexity"] == pytest.approx(perplexity_by_transformers(sequence, actions, given), rel=1e-4)
    future_psnr = -10 * ((guess - truth)[:, :, -2:].square().mean((3, 4, 5)) + 1e-8).log10().mean(2)
    shown_psnr = future_psnr.amax(1) if paper else future_psnr[:, 0]
    worst = shown_psnr.argmin()
    assert got["examples"]["worst"]["psnr"] == pytest.approx(shown_psnr.min().item(), abs=1e-3)
    assert got["examples"]["worst"]["episode"] == f"pushing episode {worst}"
    shown = out.frames[worst, psnr[worst].argmax() if paper else 0]
    torch.testing.assert_close(pictures["prediction"][2, 1:], shown, atol=1e-4, rtol=0)
    if not paper:
        still = [
            peak_signal_noise_ratio(c[0].numpy(), c[t].numpy()) for c in clip for t in (1, 2) if (c[0] != c[t]).any()
        ]
        want = np.mean(np.minimum(still + [50] * (6 - len(still)), 50))
        assert got["baselines"]["repeat_last"]["psnr"] == pytest.approx(want, abs=1e-3)


def test_the_best_sample_is_shown_from_whichever_pass_it_is_in(monkeypatch):
    monkeypatch.setattr(scores, "SAMPLES_PER_PASS", 2)
    model, clips = WorldModel.from_pretrained(DEMO_MODEL), Clips(pushing_sources(3, 2, 32, True), 2)
    got, _ = report.evaluate(model, clips, range(3), report.Protocol("ivideogpt", 5, 3.0))
    assert np.mean([shown["psnr"] for shown in got["examples"].values()]) == pytest.approx(got["curves"]["psnr"][1])


def read_report(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


@pytest.mark.usefixtures("models_loaded_once")
def test_the_papers_protocol_takes_100_samples_from_frame_0(run, episode_file):
    run("eval", "--data", episode_file(), "--protocol", "ivideogpt", "--frames", 1, "--out", "out")
    found = read_report("out")
    assert (found["protocol"]["samples"], found["protocol"]["clips"], len(found["curves"]["psnr"])) == (100, 1, 2)


@pytest.mark.usefixtures("models_loaded_once")
def test_missing_metric_weights_are_said_and_the_rest_is_reported(run, refusal, episode_file, i3d):
    command = ["eval", "--data", episode_file("<b>&.npz"), "--examples", 2, "--out", "out"]
    said, found = run(*command), read_report("out")
    assert "No LPIPS" in said and "No FVD" in said and found["lpips"] is found["fvd"] is None
    weights = "transformer/model.safetensors"
    assert found["sha256"].keys() == {"model"} and found["sha256"]["model"][weights] == sha256(DEMO_MODEL / weights)
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;&amp;.npz" in page and "<b>&.npz" not in page
    assert page.count("src=") == page.count('src="data:') > 0 and "://" not in page
    assert "no such file" in refusal(*command, "--fvd", "gone.pt")
    assert "9 frames or more" in refusal(*command, "--fvd", i3d, "--frames", 7)


@pytest.mark.usefixtures("models_loaded_once")
def test_the_page_opens_with_a_verdict_and_explains_every_score(run, episode_file, lpips_folder, i3d):
    for number in range(2):
        episode_file(f"data/{number}.npz", frames=9, seed=number)
    said = run("eval", "--data", "data", "--lpips", lpips_folder, "--fvd", i3d, "--out", "out")
    found, page = read_report("out"), Path("out/report.html").read_text()
    repeat_last = found["baselines"]["repeat_last"]
    assert repeat_last["lead"] == pytest.approx(found["psnr"] - repeat_last["psnr"])
    assert (
        f"the last frame by {abs(repeat_last['lead']):.1f} ±"
        in said.splitlines()[0]
        == re.findall(r"<p.*>(.*)</p>", page)[0]
    )
    assert "camera: image" in said and "camera: image" in page
    assert all(f"<p>{heading}: how" in page for heading in ("PSNR", "SSIM", "LPIPS", "FVD"))

    for heading, decimals in (("LPIPS", 4), ("FVD", 1)):
        row = page.split(f"<tr><th>{heading}<small>lower is better")[1].split("<tr>")[0]
        values = [scores[heading.lower()] for scores in (found, *found["baselines"].values())]
        assert re.findall(r"<td>([\d.]+)", row) == [f"{value:.{decimals}f}" for value in values] and min(values) > 0
    charts = re.findall(r"<svg.*?</svg>", page, re.DOTALL)
    assert any("LPIPS by frame" in chart for chart in charts)
    assert {re.findall(r'class="(\w+)"', chart)[-1] for chart in charts} == {"model"}  # the last drawn is on top


@pytest.mark.parametrize(
    ("lead", "error", "episodes", "said"),
    [
        (5.0, 0.2, 30, "beats repeating the last frame by 5.0 ± 0.2 dB."),
        (-9.1, None, 1, "loses to repeating the last frame by 9.1 dB in this one episode."),
        (0.3, 0.2, 30, "beats repeating the last frame by 0.3 ± 0.2 dB (which may be chance)."),
        (2.0, 0.2, 2, "beats repeating the last frame by 2.0 ± 0.2 dB (which may be chance)."),  # t is 12.7
        (0.0, 0.0, 30, "ties with repeating the last frame."),
    ],
)
def test_the_verdict_claims_no_more_than_the_scores_show(lead, error, episodes, said):
    baselines = {"repeat_last": {"lead": lead, "standard_errors": {"lead": error}}, "shuffled_actions": None}
    found = {"baselines": baselines, "protocol": {"episodes": episodes}, "episodes": {"trained_on": 0}, "warnings": []}
    assert tables.verdict(found) == f"The model {said}"


def test_the_number_of_clips_moves_a_score_only_by_its_standard_error():
    """Each of 20 episodes has 100 clips, and stands still at its start and end, where repeat_last gets 50 dB."""
    psnr = np.random.default_rng(0).normal(20, 1, (20, 100))
    psnr[:, :15] += 30
    psnr[:, -15:] += 30

    def deviations(choose):
        for count in range(16, 301):
            chosen = np.array(choose(psnr.size, count))
            episodes = np.unique(chosen // 100, return_inverse=True)[1]
            yield (psnr.flat[chosen].mean() - psnr.mean()) / report.standard_error(psnr.flat[chosen], episodes)

    found = np.array(list(deviations(at_random)))
    assert np.abs(found).max() < 4 and np.sqrt(np.square(found).mean()) < 1.5
    assert max(np.abs(list(deviations(evenly)))) > 8  # so these episodes do trap even spacing
    assert at_random(5, 9) == [0, 1, 2, 3, 4] and len(set(at_random(10**9, 300))) == 300


@pytest.mark.usefixtures("models_loaded_once")
def test_eval_and_validation_score_every_moment_of_equal_episodes(run, episode_file, monkeypatch):
    for number in range(10):  # 9 clips each, so 10 even steps over the first 82 would all be an episode's first
        episode_file(f"data/{number}.npz", frames=10 if number < 9 else 2, seed=number)
    starts = []
    locate = Clips.locate
    monkeypatch.setattr(Clips, "locate", lambda *args: starts.extend(s for _, s in locate(*args)) or locate(*args))
    run("eval", "--data", "data", "--frames", 1, "--examples", 10)
    assert len(set(starts)) > 3

    config = DataConfig("data", clip_frames=2, holdout=0.9, split="last", val_examples=9)
    (held,) = validation_clips(Mixture(config, 32))
    assert len({start for _, start in held.clips.locate(held.indices)}) > 3


@pytest.mark.slow
def test_three_ranks_report_what_one_does(run, episode_file, i3d, tmp_path):
    for number in range(5):
        episode_file(f"data/{number}.npz", frames=9, seed=number, reward=np.ones(8))
    Path("data/broken.npz").write_bytes(b"PK")
    flags = ["--data", "data", "--samples", 16, "--fvd", i3d, "--lpips", "off", "--device", "cpu", "--examples", 3]
    printed = torchrun(3, ROOT / "eval.py", *flags, "--out", "three", cwd=tmp_path)  # 2 batches, so one rank is idle
    assert printed.count("Protocol default: 3 clips") == 1 and len(list(Path("runs/cache").glob("*/*/*"))) == 5
    shutil.rmtree("runs/cache")
    assert "not the published I3D" in run("eval", *flags, "--out", "one")

    one, three = [], []
    for folder, figures in (("one", one), ("three", three)):
        json.loads(Path(folder, "metrics.json").read_text(), parse_float=lambda x, f=figures: f.append(float(x)))
    assert three == pytest.approx(one, rel=1e-4, abs=1e-6) and read_report("one")["fvd"] > 0
