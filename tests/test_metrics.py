import pytest
import torch
from skimage.metrics import mean_squared_error, peak_signal_noise_ratio, structural_similarity

from nanovwm.data.clips import Clips, Source
from nanovwm.data.pushing import pushing_episodes
from nanovwm.metrics import report
from nanovwm.metrics.frames import score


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
        mixed = report.shuffled(actions, seed)
        assert (mixed != actions).all() and torch.equal(mixed.sort(0).values, actions)


def test_the_report_scores_predicted_frames_however_they_are_batched(tiny, monkeypatch):
    episodes = pushing_episodes(3, tiny.context_frames + 2, tiny.resolution)
    for episode in episodes:
        object.__setattr__(episode, "actions", episode.actions.repeat(3, 1)[:, : tiny.action_size])
    clips, C = Clips([Source("", e) for e in episodes], tiny.context_frames + 2), tiny.context_frames
    whole, _ = report.evaluate(tiny, clips, range(3), samples=2)
    monkeypatch.setattr(report, "ROWS_A_BATCH", 1)
    assert report.evaluate(tiny, clips, range(3), samples=2)[0]["psnr"] == pytest.approx(whole["psnr"], abs=1e-3)
    frames = [[peak_signal_noise_ratio(e.frames[C - 1], e.frames[t]) for t in (C, C + 1)] for e in episodes]
    assert whole["baselines"]["repeat_last"]["psnr"] == pytest.approx(
        torch.tensor(frames).clamp(max=50).mean().item(), 1e-5
    )
