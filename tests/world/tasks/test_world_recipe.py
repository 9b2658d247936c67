"""The task `world`, and going on with more episodes."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import nanovwm
from nanovwm import WorldModel, api, write_episode
from nanovwm.formats.runs import checkpoints_of
from nanovwm.training import checkpoints, exports
from nanovwm.training.config import TrainConfig
from nanovwm.training.loop import Stage, status
from nanovwm.training.recipe import read_settings
from nanovwm.training.trainer import Trainer
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.data.survey import choose_stride, count_outcomes, measure
from nanovwm.world.files import load_metadata
from nanovwm.world.tasks.settings import choose, completed, stage_configs
from tiny_runs import at_step, logged, on_ranks, terminate, weights

TINY = {
    "data": {"path": "episodes", "clip_frames": 3, "val_examples": 2, "holdout": 0.3, "start_every": 1},
    "train": {"steps": 2, "batch_size": 2, "warmup_steps": 2, "log_every": 1, "device": "cpu"},
    "train.precision": "fp32",  # the default depends on the processor
    "model.llama": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    "tokenizer.model.vq": {"block_out_channels": [8], "fsq_levels": [3, 3]},
    "tokenizer.train.batch_size": 2,
    "goal.train.batch_size": 2,
}
ADD = {"data.add_episodes": True}
RUN = Path("runs/world")


def write(numbers, length=6, actions=lambda rng, steps: rng.normal(size=(steps, 2)), **arrays):
    for number in numbers:
        rng = np.random.default_rng(number)
        frames = rng.integers(256, size=(length, 15, 17, 3), dtype=np.uint8)
        write_episode(f"episodes/{number}.npz", frames, actions(rng, length - 1), **arrays)


def dataset_of(run):
    (dataset,) = load_metadata(Path(run, "model")).datasets.values()
    return dataset


def split_of(stage):
    newest = checkpoints_of(RUN / "stages" / stage)[-1]
    return checkpoints.read_state(newest)["history"]["splits"][0]


def test_collect_train_repeat(capsys):
    write(range(4))
    options = TINY | {"data.split": "last"}
    assert nanovwm.train("world", options) == RUN
    assert "data.stride=1: frames that far apart differ" in capsys.readouterr().err
    assert WorldModel.from_pretrained(RUN).resolution == 16
    first = dataset_of(RUN)
    first_weights = weights(RUN)
    first_split = split_of("dynamics")
    assert first_split == split_of("tokenizer")

    write(range(4, 8), actions=lambda rng, steps: rng.normal(50, size=(steps, 2)))
    for overrides, resume, message in [
        ({}, False, "already exists"),
        ({}, True, "set data.add_episodes=true"),
        ({"data.stride": 2}, True, "data.stride was 1 and is 2"),
        ({"scale": 2}, True, "scale was 1 and is 2"),
        ({"tokenizer.train.steps": 9}, True, "tokenizer.train.steps can't change"),
        ({"tokenizer.loss.vq": 9}, True, "tokenizer.loss.vq was 0.01 and is 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            nanovwm.train("world", options | overrides, resume=resume)

    nanovwm.train("world", options | ADD, resume=True)
    split = split_of("dynamics")
    assert split["held"][0] == first_split["held"][0] and len(split["held"]) == 2
    assert split["train"][:3] == first_split["train"] and len(split["train"]) == 6
    second = dataset_of(RUN)
    assert (second.action_mean, second.action_std) == (first.action_mean, first.action_std)
    assert min(second.action_high) > 40
    assert logged(RUN / "stages/dynamics", "lr") == pytest.approx([0.002, 0.004, 0.002, 0.004])
    changed = {name.split("/")[0] for name, tensor in weights(RUN).items() if not tensor.equal(first_weights[name])}
    assert changed == {"transformer", "goal_cost"}

    Path("episodes/3.npz").unlink()  # it is held out
    with pytest.raises(ValueError, match="1 of the episodes that the run has used were removed or changed"):
        nanovwm.train("world", options | ADD, resume=True)


@pytest.mark.slow
def test_episodes_that_end_in_less_than_a_clip_are_used_by_every_stage(capsys):
    def choices(rng, steps):
        return np.arange(steps) % 2

    write(range(4), length=3, actions=choices, rewards=np.ones(2), terminated=np.array([False, True]))
    nanovwm.train("world", TINY | {"data.clip_frames": 5, "train.steps": 1})
    printed = capsys.readouterr().err
    assert "every reward is 1," in printed and "skipped" not in printed
    for stage in ("tokenizer", "dynamics"):
        assert sum(map(len, split_of(stage).values())) == 4
        assert logged(RUN / "stages" / stage, "val_psnr")[-1] > 0

    write([9], actions=lambda rng, steps: np.arange(steps), rewards=np.ones(5))
    with pytest.raises(ValueError, match="now has 5 discrete actions, but the run's action layer was built for 2"):
        nanovwm.train("world", TINY | {"data.clip_frames": 5, "data.holdout": 0.3} | ADD, resume=True)


def test_one_episode_of_frames_alone_and_a_failed_start_that_leaves_nothing_in_the_way():
    write([0], actions=lambda rng, steps: None)
    with pytest.raises(ValueError, match="too short"):
        nanovwm.train("world", TINY | {"data.stride": 9})
    nanovwm.train("world", TINY | {"train.steps": 1})
    assert WorldModel.from_pretrained(RUN).action_size == 0
    assert not (RUN / "stages/goal").exists()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("tokenizer.train.step", 2, "Did you mean tokenizer.train.steps"),
        ("tokenizer.model.vq.resolution", 32, "set frame_size"),
        ("model.llama.hidden", 2, "model.llama.hidden_size"),
        ("goal.train.lr", -1, "goal.train.lr must be at least 0"),
        ("goal.train.out", "x", "goal.train.out can't be set"),
        ("frame_size", 34, "multiple of 8"),
        ("frame_size", [32, 32, 32], "a height and a width"),
        ("model.pretrained", "x", "finetune"),
        ("validation.fvd", True, "validation.fvd needs"),
        ("validation.lpips", True, "Set validation.lpips_weights"),
        ("model.llama.hidden_size", 2_000_000, "model.llama: .* the limit"),
        ("goal.model.hidden_size", 2_000_000, "goal.model: .* the limit"),
        ("goal.train.device", "cuda:99", "can't be used here"),
    ],
)
def test_a_mistake_in_any_stage_is_found_before_the_first_begins(key, value, message):
    write([0])
    with pytest.raises(ValueError, match=message):
        nanovwm.train("world", TINY | {key: value})
    assert not RUN.exists()


@pytest.mark.slow
def test_two_context_frames_and_an_episode_that_is_removed_between_stages(capsys):
    write(range(4))
    options = TINY | {"data.holdout": 0, "model.context_frames": 2, "goal.train.steps": 3}

    def remove_then_stop(trainer):
        if trainer.config.out.endswith("dynamics"):
            Path("episodes/3.npz").rename("3.npz")
        elif trainer.config.out.endswith("goal"):
            terminate(trainer)

    with at_step(1, remove_then_stop), pytest.raises(KeyboardInterrupt):
        nanovwm.train("world", options)
    assert "all stages: about 1 min left" in capsys.readouterr().err
    with at_step(2, terminate), pytest.raises(KeyboardInterrupt):
        nanovwm.train("world", options, resume=True)  # without it
    Path("3.npz").rename("episodes/3.npz")
    nanovwm.train("world", options, resume=True)  # and with it
    assert split_of("goal") == split_of("dynamics")
    model = WorldModel.from_pretrained(RUN)
    assert model.rollout(torch.rand(1, 2, 3, 16, 16), torch.rand(1, 5, 2)).frames.shape == (1, 1, 5, 3, 16, 16)


def test_the_time_left_counts_the_later_stages():
    progress = SimpleNamespace(step=100, seconds=60.0)  # 1,000 examples a minute
    trainer = SimpleNamespace(progress=progress, steps=300, config=TrainConfig(batch_size=10))
    trainer.task = SimpleNamespace(examples=range(500))
    later = [Stage(TrainConfig(steps=200, batch_size=20), 1.0), Stage(TrainConfig(epochs=4, batch_size=50), 0.5)]
    assert status(trainer, 1.5, later) == "loss=1.5, all stages: about 7 min left"  # 2 + 4 + 1


@pytest.mark.parametrize(
    ("keys", "decoding", "precision"),
    [
        ({}, "one_pass", "bf16"),
        ({"model.decoding": "autoregressive"}, "autoregressive", None),
        ({"model.decoding": "maskgit"}, "maskgit", None),
        ({"tokenizer.model.vq.fsq_levels": []}, "autoregressive", None),
        ({"data.sliding": False}, "autoregressive", None),
    ],
)
def test_only_a_one_pass_model_gets_keypoints_a_policy_and_bfloat16(keys, decoding, precision, monkeypatch):
    monkeypatch.setattr("nanovwm.world.tasks.settings.bfloat16_available", lambda: True)
    write(range(4), rewards=np.arange(5.0))
    nanovwm.train("world", TINY | {"train.precision": None, "tokenizer.model.vq.block_out_channels": [8, 8]} | keys)
    model = WorldModel.from_pretrained(RUN)
    assert model.metadata.decoding == decoding
    assert (model.tokenizer.keypoints is not None) == (model.agent is not None) == (decoding == "one_pass")
    assert json.loads((RUN / "stages/dynamics/config.json").read_text())["train"]["precision"] == precision


def test_scale_sets_only_the_keys_that_are_left_open():
    def completed_with(*overrides):
        overrides = ["data.path=pushing", "data.stride=1", "frame_size=48", *overrides]
        _, config = api.load_config("world", overrides)
        settings = read_settings("world", overrides)
        return stage_configs(completed(config, settings, choose(config, settings)))

    small = completed_with()
    large = completed_with("scale=4")
    for stage, config in small.items():
        assert large[stage].train.steps > config.train.steps and large[stage].train.batch_size > config.train.batch_size
    longer = completed_with("minutes=20")
    for stage, config in small.items():  # the transformer gains most from the time
        ratio = longer[stage].train.steps / config.train.steps
        assert ratio > 2 if stage == "dynamics" else 1 < ratio < 2
    own = completed_with("scale=4", "train.steps=20", "tokenizer.train.epochs=2", "train.seed=5", "train.lr=7")
    assert own["dynamics"].train.steps == 20 and own["dynamics"].model.llama == large["dynamics"].model.llama
    train = own["tokenizer"].train
    assert (train.steps, train.epochs, train.seed, train.lr) == (None, 2, 5, small["tokenizer"].train.lr)


def drifting(length, speed, rest=1):
    """Frames in which a ramp of brightness runs up and down, each shown `rest` times."""
    phase = np.arange(length) // rest * speed % 500
    return np.broadcast_to(np.abs(phase - 250).astype(np.uint8)[:, None, None, None], (length, 2, 2, 3))


@pytest.mark.parametrize(
    ("frames", "stride", "reason"),
    [
        # Two random values of 0..250 are typically 73 apart, so half of that squared change is a difference of 52.
        (drifting(400, speed=61), 1, "differ"),
        (drifting(400, speed=21), 3, "differ"),
        (drifting(400, speed=61, rest=9), 1, "differ"),  # steps in which nothing changes don't count
        (drifting(400, speed=3), 5, "no larger one"),
        (drifting(24, speed=3), 2, "too short"),  # a clip of 9 frames needs 25 at stride 3
        (drifting(9, speed=0), 1, "nothing moves"),
        (drifting(1, speed=0), 1, "nothing moves"),
    ],
)
def test_the_stride(frames, stride, reason):
    chosen, why = choose_stride([measure(frames)], clip_frames=9)
    assert chosen == stride and reason in why


def walk(seed, outcomes, momentum=False):
    """Frames of one of 12 shades. A step adds its action, one of `outcomes` at random, and perhaps the last step."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(3, size=(300, 1))
    steps = actions[:, 0] + rng.integers(outcomes, size=300)
    shades = np.append(0, steps.cumsum() if momentum else steps).cumsum() % 12
    return np.broadcast_to(20 * shades.astype(np.uint8)[:, None, None, None], (301, 16, 16, 3)), actions


@pytest.mark.parametrize("momentum", [False, True])
@pytest.mark.parametrize("outcomes", [1, 2, 4, 9])
def test_chance_is_told_from_actions_and_momentum(outcomes, momentum):
    surveys = [measure(*walk(seed, outcomes, momentum)) for seed in range(16)]
    assert count_outcomes(surveys, stride=1) == pytest.approx(outcomes, rel=0.08)


@pytest.mark.parametrize(
    ("outcomes", "keys", "decoding"),
    [
        (4, [], "one_pass"),
        (9, [], None),
        (9, ["model.modes=12"], "one_pass"),
        (9, ["model.decoding=one_pass"], "one_pass"),
    ],
)
def test_a_world_too_random_for_one_pass_is_decoded_a_code_at_a_time(outcomes, keys, decoding):
    for seed in range(8):
        write_episode(f"episodes/{seed}.npz", *walk(seed, outcomes))
    overrides = ["data.path=episodes", "data.stride=1", "frame_size=16", *keys]
    _, config = api.load_config("world", overrides)
    chosen = choose(config, read_settings("world", overrides))
    assert chosen.get("model.decoding") == decoding and ("tokenizer.model.vq.keypoints" in chosen) == bool(decoding)


@pytest.mark.parametrize("rule", ["hashed", "last"])
def test_no_episode_changes_sides_however_many_are_added_renamed_or_copied(rule):
    rng = np.random.default_rng(0)
    config = DataConfig("episodes", clip_frames=2, holdout=0.3, split=rule, add_episodes=True)
    history = None
    for first in range(0, 12, 3):
        write(range(first, first + 3), length=2)
        files = sorted(Path("episodes").iterdir())
        shutil.copy(rng.choice(files), f"episodes/{rng.integers(100, 10**6)}.npz")
        rng.choice(files).rename(f"episodes/{rng.integers(100, 10**6)}.npz")
        earlier = history["splits"][0] if history else {}
        history = Mixture(config, 8, history=history).history()
        split = history["splits"][0]
        assert all(set(hashes) <= set(split[side]) for side, hashes in earlier.items())
        assert not set(split["train"]) & set(split["held"])
        assert len(split["train"] + split["held"]) == len(files) + 1


@pytest.mark.slow
def test_a_tokenizer_goes_on_with_more_episodes():
    write(range(4))
    options = {"data": TINY["data"], "train": TINY["train"], "model.vq.block_out_channels": [8]}
    run = nanovwm.train("demo-tokenizer", options | {"data.max_episodes": 1})
    held = dataset_of(run).held_out_hashes
    nanovwm.train("demo-tokenizer", options | ADD | {"data.max_episodes": None}, resume=True)
    nanovwm.train("demo-tokenizer", options | {"data.max_episodes": None, "train.steps": 3}, resume=True)
    assert logged(run, "step") == [1, 2, 3, 4, 5] and set(held) <= set(dataset_of(run).held_out_hashes)


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_or_a_signal_anywhere_resumes_to_the_same_model_and_config_json_repeats_it(monkeypatch):
    write(range(4))
    options = TINY | {"tokenizer.train.steps": 2, "goal.train.steps": 2, "train.save_every": 1}
    want = weights(nanovwm.train("world", options | {"train.out": "whole"}))
    repeated = nanovwm.train("whole/config.json", {"train.out": "repeated"})
    torch.testing.assert_close(weights(repeated), want, atol=0, rtol=0)

    seen = set()
    step = Trainer.step
    publish = exports.publish

    def is_first(place):
        is_new = place not in seen
        seen.add(place)
        return is_new

    def failing_step(trainer, share):
        if is_first(("kill", trainer.config.out, trainer.progress.step)):
            raise Killed
        if trainer.progress.step == 1 and is_first(("signal", trainer.config.out)):  # in a stage's last step
            terminate(trainer)
        return step(trainer, share)

    def failing_publish(out, export):
        if out == RUN and is_first(out):
            raise Killed
        publish(out, export)

    monkeypatch.setattr(Trainer, "step", failing_step)
    monkeypatch.setattr(exports, "publish", failing_publish)
    for _ in range(10):
        with pytest.raises((Killed, KeyboardInterrupt)):
            nanovwm.train("world", options, resume=True)
        if checkpoints_of(RUN / "stages/dynamics"):
            assert WorldModel.from_pretrained(RUN).action_size == 2
        else:
            with pytest.raises(ValueError, match="no model or checkpoint yet"):
                WorldModel.from_pretrained(RUN)
    torch.testing.assert_close(weights(nanovwm.train("world", options, resume=True)), want, atol=0, rtol=0)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    write(range(4))
    words = ["--config", "world", "data.path=episodes", "data.clip_frames=3", "train.steps=3", "train.device=cpu"]
    on_ranks(2, [[words, 1], [[*words, "--resume"]]], tmp_path)
    assert WorldModel.from_pretrained(RUN).action_size == 2
    assert len(json.loads((RUN / "config.json").read_text())["origin"]) == 2
