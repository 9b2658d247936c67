"""LeRobot data sets that stray from the description, and how one is fetched from the Hub. See also field_cases.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub.utils import filter_repo_objects

import field_cases
import forms
from field_cases import TOP, differences
from nanovwm import read_episode, read_episodes
from nanovwm.data.find import find_episodes
from nanovwm.data.layouts.lerobot import _frames_of_rows
from nanovwm.messages import InputError
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture

WANTED, TABLES = field_cases.lerobot_episodes()
DATA = "set/data/chunk-000/file-001.parquet"  # of episode 1 alone
VIDEO = f"set/videos/{TOP}/chunk-000/file-000.mp4"
EPISODES = "set/meta/episodes/chunk-000/file-000.parquet"
INFO = "set/meta/info.json"
COMMIT = "0123456789" * 4


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot")
    field_cases.save_lerobot_v3(folder, TABLES, [want.frames for want in WANTED], files=(0, 1, 2))
    return folder


@pytest.fixture(autouse=True)
def _own_copy(sound, _seeded_and_apart):
    shutil.copytree(sound, "set")


def edit_info(**values):
    Path(INFO).write_text(json.dumps(json.loads(Path(INFO).read_text()) | values))


def edit_features(features):
    edit_info(features=json.loads(Path(INFO).read_text())["features"] | features)


def edit_table(path, columns):
    """A column of None is removed."""
    columns = pq.read_table(path).to_pydict() | columns
    pq.write_table(pa.table({key: rows for key, rows in columns.items() if rows is not None}), path)


def cut(path, size):
    Path(path).write_bytes(Path(path).read_bytes()[:size])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: cut(DATA, 0), "file-001.parquet is damaged"),
        (lambda: cut(DATA, -20), "file-001.parquet is damaged"),
        (lambda: Path(DATA).unlink(), "file-001.parquet is damaged or missing"),
        (lambda: edit_table(DATA, {"episode_index": [9] * 7}), "no rows in data/chunk-000/file-001.parquet"),
        (lambda: edit_table(DATA, {"action": None}), "file-001.parquet has no column action"),
        (lambda: edit_table(DATA, {"action": [[1.0]] * 3 + [None] * 4}), "action is missing in row 3"),
        (lambda: edit_table(DATA, {"action": [[1.0]] * 6 + [[1.0, 2.0]]}), "row 6, or is not of the first row's size"),
        (lambda: edit_table(DATA, {"frame_index": [0, 1, 2, 4, 5, 6, 7]}), "goes from 2 to 4"),
    ],
)
def test_a_bad_episode_is_named_and_the_others_are_read(spoil, message, capsys):
    spoil()
    for want, got in zip(WANTED[::2], read_episodes("set"), strict=True):
        assert differences(want, got) == []
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("skipped set episode 1") and message in line


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: cut(VIDEO, 0), "file-000.mp4 is damaged"),
        (lambda: cut(VIDEO, 600), "file-000.mp4 is damaged"),
        (lambda: Path(VIDEO).unlink(), "file-000.mp4"),
        (lambda: cut(EPISODES, -20), "meta/episodes/chunk-000/file-000.parquet is damaged"),
        (lambda: Path(EPISODES).unlink(), "no list of its episodes"),
        (lambda: cut(INFO, 50), "info.json"),
        (lambda: edit_info(splits={"val": "some"}), "split val as 'some'"),
    ],
)
def test_a_bad_data_set_is_refused_by_name(spoil, message):
    spoil()
    with pytest.raises(InputError, match=f"^set.*{message}"):
        list(read_episodes("set"))


def test_rows_are_found_in_whatever_file_has_them():
    edit_table(EPISODES, {"data/file_index": [7, 0, 1]})
    for want, got in zip(WANTED, read_episodes("set"), strict=True):
        assert differences(want, got) == []


def test_its_own_splits_are_kept():
    edit_info(splits={"train": "0:1", "val": "1:2", "test": "2:3"})
    assert [entry.held_out for entry in find_episodes("set", None)[1]] == [False, True, True]
    for lerobot_split, count in ((True, 2), (False, 1)):
        (dataset,) = Mixture(DataConfig("set", clip_frames=2, lerobot_split=lerobot_split), 16).datasets
        assert len(dataset.held.sources) == count


def test_ends_names_and_parts_of_any_type(capsys):
    features = {"next.success": {"dtype": "bool"}, "action.grip": {"dtype": "bool"}}
    edit_features(features | {"action": {"dtype": "float32", "names": {"motors": ["X", "y", "wrist roll"]}}})
    columns = {"next.success": [False] * 5 + [True] * 2, "action.grip": [True] * 7}
    edit_table(DATA, columns | {"observation.state": [None] * 7})
    episode = read_episode("set", episode=1)
    assert episode.terminated.tolist() == [False] * 5 + [True]
    assert np.array_equal(episode.actions, WANTED[1].actions)  # `action` is used alone
    assert episode.states is None and "observation.state is left out" in capsys.readouterr().err
    assert find_episodes("set", None)[1][1].open().action_names == "x y wrist_roll"

    edit_info(features={TOP: {"dtype": "video"}, "action.grip": {"dtype": "bool"}, "action.arm": {"dtype": "int64"}})
    edit_table(DATA, {"action.arm": [[2, -3]] * 7})
    assert read_episode("set", episode=1).actions.tolist() == [[1, 2, -3]] * 6
    assert find_episodes("set", None)[1][1].open().action_names == "action.grip action.arm.0 action.arm.1"


@pytest.mark.parametrize("seed", forms.seeds(30))
def test_an_episode_gets_its_own_frames_however_far_into_a_video(seed):
    rng = np.random.default_rng(seed)
    fps = rng.choice([5, 10, 29.97, 30])
    speed = rng.integers(1, 4)  # video frames per row
    rows = rng.integers(3, 500)
    first = rng.integers(100_000)
    times = np.arange(first + rows * speed + 50) / (fps * speed)
    start, end = np.float32(times[[first, first + rows * speed]]).tolist()
    timestamps = np.float32(np.arange(rows) / fps).astype(float)
    video = Path("v.mp4")

    assert np.array_equal(_frames_of_rows(times, timestamps, start, end, video), first + speed * np.arange(rows))
    with pytest.raises(InputError, match="Frames were dropped"):
        _frames_of_rows(times, timestamps, start, times[first + rows - 1], video)
    with pytest.raises(InputError, match="outside those frames"):
        _frames_of_rows(times, timestamps * 2 + 1, start, times[first + rows * speed + 1], video)


@pytest.fixture
def fetched(monkeypatch):
    """Serve set/ in place of the Hub. Each request is recorded as its revision and the files that it copied."""
    requests = []

    def snapshot_download(name, repo_type, allow_patterns, revision=None):
        assert (name, repo_type) == ("lab/stack", "dataset")
        files = sorted(file.relative_to("set").as_posix() for file in Path("set").rglob("*") if file.is_file())
        files = list(filter_repo_objects(files, allow_patterns=allow_patterns))
        for file in files:
            shutil.copy(Path("set", file), field_cases.made(Path("snapshots", COMMIT, file)))
        requests.append((revision, files))
        return f"snapshots/{COMMIT}"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return requests


def test_the_hub_gives_meta_first_and_then_one_camera(fetched):
    edit_features({f"{TOP}_left": {"dtype": "video"}})
    shutil.copytree(f"set/videos/{TOP}", f"set/videos/{TOP}_left")
    with pytest.raises(InputError, match="lab/stack: has several cameras"):
        read_episodes("lab/stack")
    ((_, files),) = fetched
    assert all(file.startswith("meta/") for file in files)

    assert differences(WANTED[2], read_episode("lab/stack@v3.0", "top", episode=2)) == []
    assert [revision for revision, _ in fetched] == [None, "v3.0", COMMIT]
    assert [f"set/{file}" for file in fetched[-1][1] if file.endswith(".mp4")] == [VIDEO]


def test_groot_on_the_hub_needs_no_choice_of_camera(fetched):
    edit_features({"observation.images.full": {"dtype": "video"}})
    field_cases.save_json(Path("set/meta/modality.json"), {"video": {"top": {"original_key": TOP}}})
    assert differences(WANTED[0], read_episode("lab/stack", episode=0)) == []


def test_another_format_on_the_hub_is_fetched_whole(fetched):
    shutil.rmtree("set")
    np.savez(field_cases.made(Path("set/runs/0.npz")), image=WANTED[0].frames)
    assert np.array_equal(read_episode("lab/stack").frames, WANTED[0].frames)
