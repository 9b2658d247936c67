"""What a fine-tuned model takes from its base: the units of each space that fits, and those columns' weights."""

from pathlib import Path

import numpy as np
import pytest
import torch

from nanovwm import write_episode
from nanovwm.api import load_config
from nanovwm.models.spaces import Space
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
    old = Space(2, mean=(1, 2), std=(3, 4), low=(0, 0), change=(5, 0), names=("x", "y"))
    new = Space(2, mean=(0, 0), std=(1, 1), low=(-9, -9), change=(6, 7))
    assert inherit(new, old) == Space(2, mean=(1, 2), std=(3, 4), low=(-9, -9), change=(5, 7), names=("x", "y"))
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
        model = {"pretrained": str(pretrained), "states": True}
        _, config = load_config({"task": "dynamics", "data": data, "model": model, "loss": {"action_recon": 1}}, [])
        return Task(config, torch.device("cpu"))

    def prediction_for_b(task):
        (clips,) = (dataset.train for dataset in task.mixture.datasets if dataset.name == "b")
        batch = task.examples.batch_of(clips.stored([0]), "b", clips, [0], rng)
        out = task.model.eval()(task.tokenize(clips.pixels([0])), batch.actions)
        info = task.metadata.datasets["b"]
        changes = out.readout.state_changes[..., info.states.columns]
        return out.logits, out.rewards, changes, out.recovered_actions[..., info.actions.columns]

    old = task_of("ab", base / "dynamics")
    torch.nn.init.normal_(old.model.action_linear.weight)
    old.export(old.model, Path("old"))
    torch.testing.assert_close(prediction_for_b(task_of("cb", "old")), prediction_for_b(old))
