"""Runs and models of format 3 and before get their episodes as they were read then. Never record SAVED again."""

import hashlib
import json
from pathlib import Path

import pytest
from rule_cases import WRITERS

import nanovwm
from nanovwm import WorldModel
from nanovwm.data.episodes import Reading
from nanovwm.data.find import find_episodes, or_failure, read_entry
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.loading import training_sources
from tiny_runs import logged

# From the release of format 3: a hash of all that `read_episodes` gave, and the `held_out_hashes` of a run.
SAVED = {
    "three_grey_frames": ("3213e5e1d7b9", ["d014feb01dc9e786"]),
    "powderworld": ("7115505b362b", ["d6b5ec94aa09126c", "eb4524142ea9e0e5"]),
    "ogbench_masks": ("db377d14f533", ["fb37b4dd725658c8", "c067b5a2544ae533"]),
    "rlds_steps_that_begin_at_rest": ("df537c5cd5c3", ["77cefcef5b2d11e5", "b7beda806f8f9558"]),
    "gripper_in_a_table": ("0c5d201dfa91", ["9fbcec1fd3661c90"]),
    "rlds_last_row": ("d6ff725be768", ["9988c634b62536be"]),
    "robomimic_of_two_arms_with_next_obs": ("3608a8a7b36b", ["2336bbbb894ca2bf", "2a8991b7751fad6f"]),
    "libero_upside_down": ("4b0101dea53f", ["a469799e16154851"]),
    "umi_of_two_arms_and_an_idle_chunk": ("96b290aadc0e", ["6e33e37c9d135e54"]),
    "validation_folder": ("4c003c9c76e8", ["ab019d1300fb59ab"]),
}
OTHER_PICTURES = ("three_grey_frames", "powderworld")


def read(name, old_rules):
    entries = find_episodes(name, None)[1]
    results = [or_failure(lambda entry=entry: read_entry(entry, Reading(old_rules=old_rules))) for entry in entries]
    return [result for result in results if not isinstance(result, str)]


@pytest.mark.parametrize("name", SAVED)
def test_the_old_rules_give_the_episodes_and_the_split_that_they_gave(name):
    WRITERS[name](Path(name))
    digest = hashlib.sha256()
    for converted in read(name, old_rules=True):
        got = converted.episode
        for array in (got.frames, got.actions, got.rewards, got.terminated, got.states):
            digest.update(b"-" if array is None else array.tobytes())
    _, held, _ = training_sources(DataConfig(name, clip_frames=3, holdout=0.25, old_rules=True), 32)
    assert (digest.hexdigest()[:12], [source.identity.content for source in held]) == SAVED[name]

    if name not in OTHER_PICTURES:  # so a new run that builds on an old model knows its episodes too
        assert set(SAVED[name][1]) <= {converted.identity.content for converted in read(name, old_rules=False)}


def test_the_old_rules_of_lerobot():
    WRITERS["lerobot_last_row"](Path("set"))  # a video's pixels depend on the encoder, so there is no saved hash
    for old, new in zip(read("set", old_rules=True), read("set", old_rules=False), strict=True):
        assert not old.episode.rewards.any() and not old.episode.terminated.any() and old.episode.instruction is None
        assert old.identity == new.identity


def without_the_key(table):
    return {key: value for key, value in table.items() if key != "old_rules"}


@pytest.mark.slow
def test_a_run_whose_files_lack_the_key_goes_on_by_the_old_rules():
    WRITERS["gripper_in_a_table"](Path("set"))
    keys = {"data.path": "set", "data.clip_frames": 3, "data.stride": 1, "data.val_examples": 1, "train.batch_size": 2}
    keys |= {"tokenizer.train.steps": 1, "goal.train.steps": 1, "tokenizer.model.vq.block_out_channels": [8, 8]}
    nanovwm.train("world", keys | {"train.steps": 1, "data.old_rules": True})
    for path in Path("runs/world").rglob("*.json"):
        if "old_rules" in path.read_text():
            content = json.loads(path.read_text(), object_hook=without_the_key)
            path.write_text(json.dumps(content))
    assert WorldModel.from_pretrained("runs/world").dataset.old_rules

    nanovwm.train("world", keys | {"train.steps": 2}, resume=True)
    dataset = WorldModel.from_pretrained("runs/world").dataset
    assert logged("runs/world/stages/dynamics", "step")[-1] == 2
    assert dataset.old_rules and dataset.action_names == ("action_x", "action_y")
