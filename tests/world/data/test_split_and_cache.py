"""Nothing that is scored was trained on, a run notices changed data, and the cache is shared and pruned."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import field_cases as cases
from nanovwm import write_episode
from nanovwm.data.episodes import Entry, Reading
from nanovwm.data.layouts.npz_streams import FileEpisode
from nanovwm.messages import InputError
from nanovwm.world.data import cache, sources, split
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.data.loading import sources_at
from tiny_runs import assert_same_run, perform


def load(**options):
    return Mixture(DataConfig("data", clip_frames=2, **options), 32)


def cached_files():
    return set(Path("runs/cache").glob("episodes/*/*"))


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


@pytest.fixture
def decoded(monkeypatch):
    """The stems of the .npz files that have been decoded."""
    stems, open_file = [], FileEpisode.__call__
    monkeypatch.setattr(FileEpisode, "__call__", lambda file: stems.append(file.path.stem) or open_file(file))
    return stems


def test_no_group_is_divided_and_no_side_is_left_empty():
    rng = np.random.default_rng(0)
    for _ in range(300):
        count = rng.integers(3, 10)
        labels = np.append(rng.integers(4, size=count - 1), 4)
        groups = [np.flatnonzero(labels == label).tolist() for label in set(labels)]
        held = set(rng.permutation(count)[: rng.integers(1, count)].tolist())
        result = split.keep_together(groups, set(range(count)) - held, held, own=set())
        assert 0 < len(result) < count
        for group in map(set, groups):
            assert group <= result or not group & result
            if group <= held:
                assert group <= result
    assert split.keep_together([[0, 2]], {0, 1}, {2, 3}, own={2, 3}) == {0, 2, 3}


@pytest.mark.parametrize("augment", ["none", "strong"])
def test_views_with_the_same_actions_stay_on_one_side(augment, capsys):
    for e in range(5):
        for view in range(2):
            write_episode(f"data/{view}/{e}.npz", cases.frames(e, 5, view, (64, 64)), cases.actions(e, 4))
    (dataset,) = load(holdout=0.5, augment=augment).datasets
    train, held = ({Path(source.name).stem for source in side.sources} for side in (dataset.train, dataset.held))
    assert train and held and not train & held
    assert {source.frames(slice(1)).shape[1] for source in dataset.held.sources} == {32}
    assert len({source.frames(slice(1)).shape[1] for source in dataset.train.sources}) == 1
    assert "10 episodes are copies or views of each other" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        ("a/front a/wrist b/front b/wrist", [[0, 1], [2, 3]]),
        ("run1_front run1_wrist run2_cam0 run2_cam1", [[0, 1], [2, 3]]),
        ("run1 run2 cat dog", []),
    ],
)
def test_views_without_actions_are_known_by_their_names(names, groups):
    entries = [Entry(Path(f"{name}.mp4"), "video", (), open=None) for name in names.split()]
    source = sources.Source("", None, None, length=5, action_size=0, choices=0, has_rewards=False, cache_key="")
    assert split.find_groups(entries, dict.fromkeys(range(4), source)) == groups


def test_episodes_that_begin_and_end_alike_are_told_apart(dynamics, run):
    for e in range(6):
        frames = cases.frames(e, 6)
        frames[[0, -1]] = 0
        write_episode(f"data/{e}.npz", frames, None)
    run("train", *dynamics, "data.path=data", "data.split=last", "train.steps=1")
    score = ["eval", "--model", "runs/demo", "--data", "data", "--examples", 2, "--frames", 2]
    assert "only the 1 that training held out" in run(*score)

    def as_format_1(model):
        del (
            model["datasets"]["data"]["held_out_hashes"],
            model["lineage_complete"],
            model["trained_on"],
            model["held_out"],
        )

    edit_json(Path("runs/demo/model/nanovwm.json"), as_format_1)
    assert "6 episodes that count as held out are alike" in run(*score)


@pytest.mark.parametrize("key", ["frames", "rewards", "terminated", "states"])
def test_a_change_to_any_array_changes_what_a_run_records(key):
    arrays = {"frames": cases.frames(0, 5), "rewards": np.ones(4), "terminated": np.ones(4), "states": np.ones((5, 2))}
    write_episode("data/e.npz", actions=cases.actions(0, 4), **arrays)
    before = load().hashes()
    arrays[key][2] = 0
    write_episode("data/e.npz", actions=cases.actions(0, 4), **arrays)
    after = load().hashes()
    assert after != before and after["episodes"] == before["episodes"]  # which older checkpoints go by


def test_a_run_keeps_the_split_that_it_began_with_and_refuses_changed_rewards(dynamics, refusal):
    cases.write("duplicate_episodes", Path())
    command = [*dynamics, "data.path=duplicate_episodes", "train.steps=3"]
    perform([*command, "data.group_copies=false", "train.out=whole"])
    perform([*command, "data.group_copies=false", "train.out=parts"], stop_at=1)
    perform([*command, "train.out=parts", "--resume"])
    assert_same_run("parts", "whole")

    for path in Path("duplicate_episodes").glob("*/*.npz"):
        arrays = dict(np.load(path))
        np.savez(path, **arrays | {"reward": -1000 * arrays["reward"]})
    assert "other episodes' frames, rewards" in refusal("train", *command, "train.out=parts", "--resume")


@pytest.mark.parametrize("augment", [pytest.param("none", marks=pytest.mark.slow), "strong"])
def test_eval_decodes_nothing_that_training_has(augment, dynamics, run, decoded):
    for e in range(3):
        write_episode(f"data/{e}.npz", cases.frames(e, 6, size=(64, 64)), cases.actions(e, 5))
    run("train", *dynamics, "data.path=data", "train.steps=1", f"data.augment={augment}")
    assert "only the 1 that" in run("eval", "--model", "runs/demo", "--data", "data", "--examples", 2, "--frames", 2)
    assert sorted(decoded) == ["0", "1", "2"]

    # Where nothing that was held out is among them, all are scored, and so are needed at the model's size.
    options = {"clip_span": lambda _: 2, "pushing_episodes": 0, "scored": lambda source: False}
    found = sources_at("data", Reading(), 32, Path("runs/cache"), **options)
    assert [source.frames(slice(1)).shape[1] for source in found.test] == [32] * 3


def test_a_warm_cache_needs_no_writing_even_after_chmod(episode_file, decoded, monkeypatch):
    path = episode_file("data/a.npz")
    load()
    path.chmod(0o444)
    open_path = Path.open

    def open_read_only(self, mode="r", *args, **options):  # file permissions would not stop root
        if mode.strip("rbt"):
            raise PermissionError(13, "Permission denied")
        return open_path(self, mode, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_read_only)
        load()
        assert decoded == ["a"]
        with pytest.raises(InputError, match=r"a\.npz is not in the cache.*Set data\.cache"):
            load(upside_down=True)

    load()
    monkeypatch.setattr(cache, "checksum", None)  # the new times are recorded, so the file isn't even hashed again
    load()
    assert decoded == ["a", "a"]


def test_only_what_is_out_of_date_is_pruned_and_only_when_no_other_process_reads(episode_file):
    episode_file("data/kept.npz")
    load()
    (kept,) = cached_files()
    episode_file("data/edited.npz", seed=1)
    episode_file("data/deleted.npz", seed=2)
    load(holdout=0)
    stale = cached_files() - {kept}
    episode_file("data/edited.npz", seed=3)
    Path("data/deleted.npz").unlink()

    folder = Path("runs/cache")
    old = [kept.with_name(".a.partial"), folder / f"tokens-{'a' * 24}/000000.int32"]
    staying = [kept, kept.with_name(".b.partial"), kept.with_name("notes"), folder / f"tokens-{'b' * 24}/000000.int32"]
    for path in old + staying[1:]:
        cases.made(path).touch()
    for path in (old[0], old[1].parent, kept, staying[2]):
        os.utime(path, (0, 0))

    code = "import fcntl; f = open('runs/cache/.lock'); fcntl.lockf(f, fcntl.LOCK_SH); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        load()
        assert stale <= cached_files() and old[1].exists()
        reader.communicate(b"\n")
    load()
    assert not any(path.exists() for path in [*stale, *old])
    assert all(path.exists() for path in staying)

    shutil.rmtree(folder)  # a cache that is deleted and made again is locked again
    load()
    code = "import fcntl; fcntl.lockf(open('runs/cache/.lock', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    assert b"BlockingIOError" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr


def test_a_run_says_how_it_read_the_data(capsys):
    libero = cases.write("libero", Path("data"))
    load(camera=libero.camera)
    shutil.rmtree("data")
    cases.write("dreamer_v3_chunks", Path("data"))
    load()
    shutil.rmtree("data")
    calvin = cases.write("calvin", Path("data"))
    load(camera=calvin.camera)
    said = capsys.readouterr().err
    for line in (
        "2 with end flags, 2 with states, 2 with an instruction",
        "2 × LIBERO HDF5, camera agentview_rgb, 32×32, action row t led to frame t, state from ee_states",
        "3 × DreamerV3 .npz, camera image, 32×32, action row t leads from frame t, reward row t led to frame t",
        "3 × CALVIN, camera rgb_static, 32×32, action row t leads from frame t, from the columns rel_actions",
        "the data set's own validation split is held out",
    ):
        assert line in said
