"""The cache, the split, mixtures and augmentation, and what they make of a training run."""

import colorsys
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

from nanovwm import WorldModel
from nanovwm.data.layouts.npz_streams import FileEpisode
from nanovwm.formats.schema import build
from nanovwm.messages import InputError
from nanovwm.training.recipe import read_settings
from nanovwm.world.data import augment
from nanovwm.world.data.config import DataConfig, MixtureEntry
from nanovwm.world.data.dataset import Mixture
from tiny_runs import DATA, TOKENIZER, assert_same_run, logged, perform


def load(path="data", size=16, **options):
    return Mixture(DataConfig(path, clip_frames=4, **options), size).datasets[0]


def names(clips):
    return [Path(source.name).relative_to("data").with_suffix("").as_posix() for source in clips.sources]


def test_each_file_is_decoded_once_until_it_or_its_cache_changes(episode_file, monkeypatch):
    opened, open_file = [], FileEpisode.__call__
    monkeypatch.setattr(FileEpisode, "__call__", lambda file: opened.append(file.path.stem) or open_file(file))

    def decoded(**options):
        opened.clear()
        source = load(size=32, holdout=0, **options).train.sources[0]
        want = np.load("data/a.npz")["image"]
        assert np.array_equal(source.frames(slice(None)), want[:, ::-1] if options.get("upside_down") else want)
        return "".join(sorted(opened))

    episode_file("data/a.npz"), episode_file("data/b.npz")
    assert [decoded(), decoded(), decoded(stride=2)] == ["ab", "", ""]
    before = os.stat("data/a.npz")
    os.utime(episode_file("data/a.npz", seed=1), ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` leaves it
    assert decoded() == "a"
    for number, path in enumerate(Path("runs/cache").glob("episodes/*/*")):
        os.truncate(path, (0, 999)[number % 2])
    assert [decoded(), decoded(upside_down=True)] == ["ab", "ab"]


def test_damaged_and_stray_files_are_named_and_skipped(episode_file, dynamics, run):
    for number in range(6):
        episode_file(f"data/{number}.npz", seed=number)
    os.truncate("data/1.npz", 5000)
    episode_file("data/2.npz", action=np.full((11, 2), np.nan)), episode_file("data/3.npz", frames=2)
    np.savez("data/statistics.npz", mean=np.zeros(2))
    Image.new("RGB", (8, 8)).save("data/preview.gif")
    Path("data/README.md").write_text("Pushes")
    for command in (
        ["train", *dynamics, "data.path=data", "train.steps=1"],
        ["eval", "--model", "runs/demo", "--data", "data", "--all", "--examples", 2, "--frames", 2],
    ):
        said = run(*command)
        assert "data: 3 episodes, 36 frames, actions of size 2, no rewards" in said
        assert "3 × .npz, camera image, 32×32, action row t leads from frame t" in said
        for fault in (
            "1.npz is damaged",
            "2.npz: action is NaN",
            "3.npz has 2 frames",
            "statistics.npz: has no frames",
        ):
            assert f"skipped data/{fault}" in said
        assert "skipped data/preview.gif has no actions" in said and "README" not in said
    assert Image.open("runs/demo/preview.png").width > 3 * 96


def test_an_episode_keeps_its_side_when_others_come_or_the_folder_moves(episode_file):
    for number in range(60):
        episode_file(f"data/{number}.npz", frames=4, seed=number)
        if number == 29:
            early = names(load(holdout=0.3).held)
    Path("data").rename("moved")
    late = [Path(source.name).stem for source in load("moved", holdout=0.3).held.sources]
    assert [name for name in late if int(name) < 30] == early and 10 < len(late) < 26
    capped = load("moved", holdout=0.3, max_episodes=5).train.sources
    assert len(capped) == 5 and not {Path(source.name).stem for source in capped} & set(late)


def test_each_folders_last_episode_can_be_held_out(episode_file):
    for name in ("a/1", "a/2", "a/10", "b/x", "b/y", "b/.hidden"):
        episode_file(f"data/{name}.npz")
    dataset = load(split="last")
    assert (names(dataset.held), names(dataset.train)) == (["a/10", "b/y"], ["a/1", "a/2", "b/x"])
    assert dataset.train.pixels([0]).shape == (1, 4, 3, 16, 16)


def test_episodes_that_disagree_are_refused(episode_file):
    episode_file("data/1.npz"), episode_file("data/2.npz", action_size=7)
    with pytest.raises(InputError, match=r"has actions of size [27].*has actions of size [27]"):
        load()


def test_a_center_crop_keeps_the_middle_square(episode_file):
    frames = np.random.default_rng(0).integers(0, 256, (12, 16, 24, 3), np.uint8)
    episode_file("data/1.npz", image=frames)
    assert np.array_equal(load(center_crop=True).train.sources[0].frames(slice(None)), frames[:, :, 4:20])


def test_a_mixture_draws_by_weight_whatever_the_sizes(episode_file):
    episode_file("a.npz", frames=60), episode_file("b.npz", frames=8, wrist=np.zeros((8, 8, 8, 3), np.uint8))
    parts = (
        MixtureEntry("a", "a.npz", 1),
        MixtureEntry("b", "b.npz", 3, stride=2, camera="wrist"),
        MixtureEntry("c", weight=0),
    )
    mixture, rng = Mixture(DataConfig(mixture=parts, clip_frames=3), 16), np.random.default_rng(0)
    draws = [mixture.draw(0, rng) for _ in range(4000)]
    of_b = [index for dataset, index in draws if dataset.name == "b"]
    assert len(of_b) == pytest.approx(3000, abs=100) and set(of_b) == {0, 1, 2, 3}
    assert not mixture.clip(mixture.datasets[1], 0, rng).any()


def test_the_bundled_mixture_is_read_from_its_table():
    config = build(DataConfig, read_settings("oxe-64-tokenizer", ["data.root=oxe"])["data"])
    parts = config.parts()
    share, taco = parts["taco_play"]
    assert (len(parts), taco.path, taco.stride, taco.camera) == (39, "oxe/taco_play", 5, "rgb_static")
    assert parts["ssv2"][0] == pytest.approx(0.15, abs=1e-3) and share == pytest.approx(0.85 * 0.00645, abs=1e-5)


@pytest.fixture
def mixed(episode_file, dynamics):
    """A run on 4-D actions, 7-D ones at stride 2 with rewards, discrete ones, and none."""
    for number in range(2):
        rng = np.random.default_rng(number)
        episode_file(f"four/{number}.npz", seed=number, action=100 + 5 * rng.normal(size=(11, 4)))
        episode_file(f"seven/{number}.npz", seed=number + 2, action_size=7, reward=rng.random(11))
        episode_file(f"keys/{number}.npz", seed=number + 4, action=np.arange(11) % 3)
        episode_file(f"video/{number}.npz", seed=number + 6, action=None)
    Path("mixture.csv").write_text("Name;Weight;Stride\nfour;1;\nseven;1,5;2\nkeys;1;\nvideo;1;\n")
    return [*dynamics, "data.mixture=mixture.csv", "train.steps=5"]


@pytest.mark.parametrize("scored", [["seven"], pytest.param(["four", "keys", "video"], marks=pytest.mark.slow)])
def test_each_data_set_of_a_mixture_keeps_its_own_actions(scored, mixed, run, refusal):
    run("train", *mixed)
    assert logged("runs/demo", "val_psnr/seven")[-1] > 0 and np.isfinite(logged("runs/demo")).all()
    context = torch.rand(1, 1, 3, 32, 32)
    for name, size in {"four": 4, "seven": 14, "keys": 1, "video": 0}.items():
        model = WorldModel.from_pretrained("runs/demo", dataset=name)
        out = model.rollout(context, torch.ones(1, 2, size) if size else None, frames=2)
        assert model.action_size == size and (out.rewards is not None) == (name == "seven")
    for name in scored:
        run("eval", "--model", "runs/demo", "--dataset", name, "--data", name, "--examples", 2, "--frames", 2)
        assert json.loads(Path("runs/eval/metrics.json").read_text())["protocol"]["episodes"] == 1
    assert model.dynamics.action_linear.weight.abs().sum(0).count_nonzero() == 4 + 14 + 3

    four = WorldModel.from_pretrained("runs/demo", dataset="four")
    statistics = [(a.mean(0), a.std(0)) for a in (np.load(f"four/{number}.npz")["action"] for number in range(2))]
    assert any(np.allclose([four.dataset.action_mean, four.dataset.action_std], pair) for pair in statistics)
    with pytest.raises(InputError, match=r"integers from 0 to 2, not 0\.5"):
        WorldModel.from_pretrained("runs/demo", dataset="keys").rollout(context, [[[0.5]]])
    assert "--dataset" in refusal("sample", "--model", "runs/demo", "--input", "four/0.npz")

    options = ["model.pretrained=runs/demo", "data.path=seven", "data.stride=2", *DATA, "train.steps=1", "train.lr=0"]
    run("train", "--config", "finetune", *options, "train.batch_size=2")
    before, after = (
        WorldModel.from_pretrained("runs/demo", dataset="seven"),
        WorldModel.from_pretrained("runs/finetune"),
    )
    actions = torch.randn(1, 2, 14)
    torch.testing.assert_close(tuple(after.rollout(context, actions)), tuple(before.rollout(context, actions)))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_augmented_mixture_resumes_exactly_after_moving(workers, mixed):
    perform([*mixed, "data.augment=strong", "train.out=whole"])
    perform([*mixed, "data.augment=strong", "train.out=parts"], stop_at=2)
    Path("moved").mkdir()
    for name in ("four", "seven", "keys", "video"):
        Path(name).rename(f"moved/{name}")
    perform(
        [*mixed, "data.augment=strong", "train.out=parts", "data.root=moved", f"train.workers={workers}", "--resume"]
    )
    assert_same_run("parts", "whole")
    assert not list(Path("runs/cache").glob("tokens-*"))


def test_a_goal_conditioned_model_trains_scores_and_samples(dynamics, run, refusal):
    goal = ["data.goal=true", "data.clip_frames=4", "train.steps=2"]
    assert "two or more" in refusal("train", *dynamics, *goal)
    run("train", *TOKENIZER, *goal, "model.vq.context_length=2")
    run("train", *dynamics, *goal, "model.tokenizer=runs/demo-tokenizer")
    run("eval", "--model", "runs/demo", "--data", "pushing", "--examples", 2)
    assert json.loads(Path("runs/eval/metrics.json").read_text())["protocol"]["goal"]
    Image.new("RGB", (50, 40), "white").save("goal.png")
    for name, flags in {"own": [], "white": ["--goal", "goal.png"]}.items():
        run("sample", "--model", "runs/demo", "--frames", 3, *flags, "--out", f"{name}.npz")
    assert not np.array_equal(np.load("own.npz")["frames"], np.load("white.npz")["frames"])
    run("sample", "--model", "runs/demo", "--out", "x.png")
    assert "not trained to reach one" in refusal("sample", "--goal")
    with pytest.raises(InputError, match="Give goal="):
        WorldModel.from_pretrained("runs/demo").start(torch.rand(1, 2, 3, 32, 32))


@pytest.mark.parametrize("amount", [0.6, 1.4])
def test_colour_changes_match_pillow_and_colorsys(amount):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    pixels[0, :3] = [[9, 9, 9], [200, 200, 0], [0, 70, 70]]
    clip = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    oracles = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    for change, oracle in zip((augment.brightness, augment.contrast, augment.saturation), oracles, strict=True):
        want = np.asarray(oracle(Image.fromarray(pixels)).enhance(amount))
        np.testing.assert_allclose(change(clip, amount)[0].clamp(0, 1).permute(1, 2, 0) * 255, want, atol=1.5)
    hsv = [colorsys.rgb_to_hsv(*rgb) for rgb in pixels.reshape(-1, 3) / 255]
    want = [colorsys.hsv_to_rgb((h + amount - 1) % 1, s, v) for h, s, v in hsv]
    np.testing.assert_allclose(augment.hue(clip, amount - 1)[0].flatten(1).T, want, atol=1e-5)


@pytest.mark.parametrize("name", augment.LEVELS)
def test_a_clip_gets_one_crop_within_its_levels_bounds(name):
    level, rng, ramp = augment.LEVELS[name], np.random.default_rng(0), (torch.arange(200) + 0.5) / 200
    clip = torch.stack([ramp.expand(200, -1), ramp[:, None].expand(-1, 200), torch.zeros(200, 200)]).expand(
        2, -1, -1, -1
    )
    areas = []
    for _ in range(60):
        crop = augment.augment(clip, level._replace(colour=0, hue=0), 50, rng)
        width, height = (crop[0, :2, -2, -2] - crop[0, :2, 1, 1]) * 50 / 47
        assert level.ratios[0] - 0.01 < width / height < level.ratios[1] + 0.01
        areas.append(width * height)
        torch.testing.assert_close(*augment.augment(clip, level, 50, rng))
    assert level.area - 0.01 < min(areas) < level.area + 0.05 and 0.9 < max(areas) < 1.01
