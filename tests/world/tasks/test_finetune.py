"""What a fine-tuned model takes from its base: the units of each space that fits, and those columns' weights."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import nanovwm
from nanovwm import WorldModel, write_episode
from nanovwm.api import load_config
from nanovwm.data import pushing
from nanovwm.models.spaces import DatasetInfo, Space
from nanovwm.training import loop
from nanovwm.world.data.statistics import measure
from nanovwm.world.tasks.dynamics import Task
from nanovwm.world.tasks.finetune import inherit


def test_a_space_is_measured_over_all_rows_whatever_their_episodes():
    rng = np.random.default_rng(0)
    episodes = [rng.normal([1e6, 0, 7], [1, 1e-3, 0], (rows, 3)).astype(np.float32) for rows in (0, 1, 9, 40)]
    rows = np.concatenate(episodes).astype(float)
    space = measure(episodes)
    assert space.mean == pytest.approx(rows.mean(axis=0), rel=1e-12)
    assert space.std == pytest.approx([*rows.std(axis=0)[:2], 1]) and space.change[2] == 0
    assert (space.low, space.high) == (tuple(rows.min(axis=0)), tuple(rows.max(axis=0)))


def test_only_a_space_that_fits_takes_the_old_units():
    old = Space(2, mean=(1, 2), std=(3, 4), low=(0, 0), high=(9, 9), change=(5, 0), names=("x", "y"))
    new = Space(2, mean=(0, 0), std=(1, 1), low=(-9, -9), high=(1, 1), change=(6, 7))
    assert inherit(new, old) == replace(new, mean=(1, 2), std=(3, 4), change=(5, 7), names=("x", "y"))
    assert inherit(Space(1, choices=3), Space(1, choices=5)).choices == 5
    for unlike in (Space(3), Space(2, choices=2), Space(2, names=("y", "z"))):
        assert inherit(unlike, old) == unlike


@torch.no_grad()
def test_a_data_set_keeps_its_predictions_when_its_columns_move(base):
    rng = np.random.default_rng(0)
    for name, action_size, state_size in [("a", 1, 2), ("b", 2, 3), ("c", 4, 1)]:
        frames = rng.integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
        actions, states = rng.normal(size=(3, action_size)), rng.normal(size=(4, state_size))
        write_episode(f"{name}/0.npz", frames, actions, rng.random(3), states=states)

    def task_of(names, pretrained):
        data = {"mixture": [{"name": name, "path": name} for name in names], "clip_frames": 3, "cache_tokens": False}
        model = {"pretrained": str(pretrained), "states": True, "check_tokenizer": False}
        _, config = load_config({"task": "dynamics", "data": data, "model": model, "loss": {"action_recon": 1}}, [])
        return Task(config, torch.device("cpu"))

    def prediction_for_b(task):
        (clips,) = (dataset.train for dataset in task.mixture.datasets if dataset.name == "b")
        batch = task.examples.batch_of(clips.stored([0]), "b", clips, [0])
        out = task.model.eval()(task.tokenize(clips.pixels([0])), batch.actions)
        info = task.metadata.datasets["b"]
        changes = out.readout.state_changes[..., info.states.columns]
        return out.logits, out.rewards, changes, out.recovered_actions[..., info.actions.columns]

    old = task_of("ab", base / "dynamics")
    torch.nn.init.normal_(old.model.action_linear.weight)
    old.export(old.model, Path("old"))
    torch.testing.assert_close(prediction_for_b(task_of("cb", "old")), prediction_for_b(old))


UNIFORM = np.random.default_rng(0).uniform(-1, 1, (200, 3))
RARE = (UNIFORM > 0.995).astype(float)


@pytest.mark.parametrize(
    ("old", "new", "own"),
    [
        (UNIFORM, UNIFORM / 3 + 0.5, []),
        (UNIFORM, UNIFORM * [1, 1, 1e-3], []),  # a joint that the new task leaves alone
        (UNIFORM, UNIFORM * [1, 0, 0], []),
        (RARE, 1 - RARE, []),  # a gripper that was rarely closed
        (UNIFORM, 256 * UNIFORM + 256, [0, 1, 2]),
        (UNIFORM, UNIFORM + np.array([0, 100, 0]), [1]),
        (UNIFORM * [1000, 1000, 1], UNIFORM, [0, 1]),  # metres for millimetres, and the same gripper
        (None, UNIFORM / 100, []),  # a published model, whose spread is unknown
        (None, UNIFORM * [1, 1, 500], [2]),
    ],
)
def test_only_columns_in_other_units_get_their_own(old, new, own):
    new_space = replace(measure([new]), change=())
    old_space = Space(3) if old is None else replace(measure([old]), change=())
    values = torch.tensor(new)
    want = old_space.normalise(values, 3).clone()
    want[:, own] = new_space.normalise(values, 3)[:, own]
    torch.testing.assert_close(inherit(new_space, old_space).normalise(values, 3), want)
    assert inherit(new_space, old_space, keep_units=True).std == old_space.std


DEMO = "nanovwm/demo_model"
QUICK = {"data": {"path": "episodes", "clip_frames": 3, "holdout": 0}, "train": {"steps": 1, "batch_size": 1}}


def write_pushing(folder="episodes", scale=1, invert=False):
    for number, path in enumerate(pushing.trajectories(2, 20)):
        frames = 255 - path.frames(32) if invert else path.frames(32)
        actions = path.steps[:, :2] * scale
        write_episode(f"{folder}/{number}.npz", frames, actions, states=np.pad(actions, [(0, 1), (0, 0)]))


def begun(recipe, keys, resume=False):
    """The task of a run, as its first step would find it."""
    with mock.patch.object(loop, "train", side_effect=Begun) as train, pytest.raises(Begun):
        nanovwm.train(recipe, QUICK | keys, resume=resume)
    task = train.call_args.args[0]
    return getattr(task, "supervised", task)


class Begun(Exception):
    pass


def reading(task, number=0):
    config = task.mixture.datasets[number].config
    return config.stride, config.upside_down, config.center_crop


@pytest.fixture
def flipped():
    """The bundled model, as if it were of upside-down, cropped episodes at stride 2."""
    write_pushing()
    model = WorldModel.from_pretrained(DEMO)
    model.dynamics.action_linear = torch.nn.Linear(4, model.dynamics.llm.config.hidden_size)
    model.dynamics.action_recon_linear = None
    record = DatasetInfo(stride=2, upside_down=True, center_crop=True, action_size=4)
    model.metadata = replace(model.metadata, datasets={"robot": record})
    model.save_pretrained("flipped")
    return model


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("finetune", {}),
        pytest.param("finetune-lora", {}, marks=pytest.mark.slow),
        ("finetune-tokenizer", {"loss.lpips": 0}),
        ("grpo", {"data.clip_frames": 16}),
        ({"task": "goal"}, {}),
        ("robot", {"model.pretrained": None, "model.tokenizer": "flipped"}),
        ("world", {"model.pretrained": None, "model.tokenizer": "flipped"}),
    ],
)
def test_episodes_are_read_as_the_bases_were_unless_a_key_is_set(recipe, keys, flipped):
    keys = {"model.pretrained": "flipped"} | keys
    task = begun(recipe, keys)
    assert reading(task) == (2, True, True)
    if recipe == "finetune":
        assert torch.equal(task.model.action_linear.weight, flipped.dynamics.action_linear.weight)
    if recipe in ("finetune", "grpo"):
        assert reading(begun(recipe, keys | {"data.upside_down": False})) == (2, False, True)


def test_a_mixtures_data_set_is_read_as_its_namesake_was(flipped):
    mixture = [{"name": "robot", "path": "episodes", "center_crop": False}, {"name": "other", "path": "episodes"}]
    task = begun("finetune", {"model.pretrained": "flipped", "data.mixture": mixture})
    assert [reading(task, number) for number in (0, 1)] == [(2, True, False), (1, False, False)]


def test_a_run_resumes_with_the_reading_that_it_began_with(flipped):
    as_the_release_did = {"data.stride": 1, "data.upside_down": False, "data.center_crop": False}
    nanovwm.train("finetune", QUICK | {"model.pretrained": "flipped"} | as_the_release_did)
    assert reading(begun("finetune", {"model.pretrained": "flipped"}, resume=True)) == (1, False, False)


@pytest.mark.slow
def test_an_older_grpo_run_whose_defaults_meant_the_bases_resumes_so(flipped):
    keys = {"model.pretrained": "flipped", "data.clip_frames": 16, "grpo.samples": 2, "grpo.frames": 1}
    nanovwm.train("grpo", QUICK | keys)
    file = Path("runs/grpo/checkpoints/step-000001/state.json")
    state = json.loads(file.read_text())
    state["recipe"]["data"] |= {"stride": 1, "upside_down": False, "center_crop": False}
    file.write_text(json.dumps(state | {"history": {}}))
    assert reading(begun("grpo", keys, resume=True)) == (2, True, True)


def test_a_goal_conditioned_checkpoint_stays_so(case_folder):
    write_pushing()
    folder = shutil.copytree(case_folder("ivideogpt-tiny-action-free"), "ivideogpt-oxe-64-goal-cond")
    assert begun("finetune", {"model.pretrained": folder, "model.check_tokenizer": False}).metadata.goal_conditioned


def test_actions_and_states_in_other_units_start_afresh(capsys):
    write_pushing()
    write_pushing("pixels", scale=[1, 256])
    old = begun("finetune", {"model.pretrained": DEMO, "model.states": True})
    torch.nn.init.normal_(old.model.action_linear.weight)
    old.export(old.model, Path("old"))
    weight = old.model.action_linear.weight
    assert torch.equal(begun("finetune", {"model.pretrained": "old"}).model.action_linear.weight, weight)

    keys = {"model.pretrained": "old", "data.path": "pixels"}
    task = begun("finetune", keys)
    assert torch.equal(task.model.action_linear.weight, weight * torch.tensor([1, 0, 1, 0]))
    assert "columns [1] of pixels" in capsys.readouterr().err
    batch, _ = task.examples.load(list(range(30)), [np.random.default_rng(0)] * 30)
    assert batch.actions.abs().max() < 10 and batch.state_changes.nan_to_num().abs().max() < 10
    assert torch.equal(begun("finetune", keys | {"model.keep_units": True}).model.action_linear.weight, weight)
    with pytest.raises(ValueError, match="pixels has actions in other units"):
        begun("grpo", keys | {"model.pretrained": DEMO, "data.clip_frames": 16})


def test_a_tokenizer_that_cannot_reconstruct_the_episodes_is_found_before_the_first_step(capsys):
    write_pushing()
    write_pushing("inverted", invert=True)
    keys = {"model.pretrained": DEMO, "train.steps": 30, "data.cache_tokens": False}
    begun("finetune-lora", keys)
    keys["data.path"] = "inverted"
    with pytest.raises(ValueError, match=r"(?s)its PSNR is \d.* finetune-tokenizer .* model.check_tokenizer=false"):
        nanovwm.train("finetune-lora", QUICK | keys)
    assert not Path("runs/finetune-lora").exists()
    begun("finetune-lora", keys | {"model.check_tokenizer": False})
    assert "reconstruct" not in capsys.readouterr().err
    begun("finetune-lora", keys | {"train.steps": 1})
    assert "finetune-tokenizer" in capsys.readouterr().err
