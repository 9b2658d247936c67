"""stable-worldmodel's four formats. cases/stable-worldmodel has TwoRoom episodes that its version 0.1.1 saved."""

import io
from pathlib import Path

import h5py
import imageio_ffmpeg
import lance
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from nanovwm import read_episode, read_episodes
from nanovwm.data.find import find_episodes
from tiny_runs import ROOT, TOKENIZER

SAVED = ROOT / "tests/cases/stable-worldmodel"
FORMS = ["set.h5", "pictures", "videos", "set.lance"]


def recorded(number, T, **changes):
    """An episode's columns. Row t holds t wherever it can, and the frame's grey tells the episode and the row."""
    rows = np.arange(T)
    pixels = np.broadcast_to((60 * number + 10 * rows)[:, None, None, None], (T, 16, 16, 3)).astype(np.uint8)
    action = np.float32([(number, t + 0.5) for t in rows[:-1]] + [(np.nan, np.nan)])
    columns = {"pixels": pixels, "goal": 255 - pixels, "action": action, "reward": np.r_[np.nan, rows[1:]]}
    columns |= {"terminated": (rows == T - 1) & (number == 1), "truncated": (rows == T - 1) & (number != 1)}
    columns |= {"proprio": np.float32([(t, number) for t in rows]), "state": np.zeros((T, 5), np.float32)}
    return {name: column for name, column in (columns | changes).items() if column is not None}


def jpeg(frame):
    stream = io.BytesIO()
    Image.fromarray(frame).save(stream, "JPEG")
    return stream.getvalue()


def is_camera(column):
    return column.dtype == np.uint8 and column.ndim == 4


def append_lance(path, number, episode):
    T = len(next(iter(episode.values())))
    table = {"episode_idx": np.full(T, number, np.int32), "step_idx": np.arange(T, dtype=np.int32)}
    for name, column in episode.items():
        if is_camera(column):
            table[name.replace(".", "_")] = [jpeg(frame) for frame in column]
        else:
            table[name] = pa.FixedSizeListArray.from_arrays(np.float32(column).ravel(), column[0].size)
    lance.write_dataset(pa.table(table), path, mode="append" if number else "create", max_rows_per_file=4)


def save(form, episodes):
    if form == "set.lance":
        for number, episode in enumerate(episodes):
            append_lance(form, number, episode)
        return form
    lengths = [len(next(iter(episode.values()))) for episode in episodes]
    columns = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    columns |= {"ep_len": np.int32(lengths), "ep_offset": np.cumsum([0, *lengths[:-1]])}
    if form == "set.h5":
        with h5py.File(form, "w") as file:
            file.update(columns)
        return form
    Path(form).mkdir(exist_ok=True)
    for name, column in columns.items():
        if not is_camera(column):
            np.savez(f"{form}/{name}.npz", column)
            continue
        Path(form, name).mkdir(exist_ok=True)
        for number, episode in enumerate(episodes):
            if form == "videos":
                write_video(f"{form}/{name}/ep_{number}.mp4", episode[name])
            else:
                for t, frame in enumerate(episode[name]):
                    Path(form, name, f"ep_{number}_step_{t}.jpeg").write_bytes(jpeg(frame))
    return form


def write_video(name, frames):
    writer = imageio_ffmpeg.write_frames(name, (16, 16), quality=9)
    writer.send(None)
    for frame in frames:
        writer.send(frame.tobytes())
    writer.close()


def is_close(frames, wanted):
    return frames.shape == wanted.shape and np.abs(frames.astype(int) - wanted).max() < 5


@pytest.mark.parametrize("form", FORMS)
def test_actions_lead_from_their_row_and_rewards_and_endings_led_to_it(form):
    episodes = [recorded(0, 12), recorded(1, 5)]
    read = list(read_episodes(save(form, episodes)))
    for episode, columns in zip(read, episodes, strict=True):
        assert is_close(episode.frames, columns["pixels"]) and np.array_equal(episode.states, columns["proprio"])
        assert np.array_equal(episode.actions, columns["action"][:-1])
        assert np.array_equal(episode.rewards, columns["reward"][1:])
    assert not read[0].terminated.any() and read[1].terminated.tolist() == [False, False, False, True]
    assert is_close(read_episode(".", "goal", episode=1).frames, episodes[1]["goal"])


def test_its_own_files_agree_and_each_action_makes_the_next_move():
    for video, table in zip(read_episodes(SAVED / "video"), read_episodes(SAVED / "tworoom.lance"), strict=True):
        assert video.frames.shape == (20, 64, 64, 3) and np.abs(video.frames.astype(int) - table.frames).mean() < 3
        for name in ("actions", "rewards", "terminated", "states"):
            assert np.array_equal(getattr(video, name), getattr(table, name))
        misses = np.abs(np.diff(video.states, axis=0) - 5 * video.actions)  # TwoRoom's speed is 5, but for walls
        assert np.median(misses) < 1e-3


@pytest.mark.parametrize("form", ["set.h5", "pictures", "set.lance"])
def test_discrete_actions_several_views_and_missing_columns(form):
    views = {"pixels": None, "pixels.top": recorded(0, 4)["pixels"], "pixels.side": recorded(1, 4)["pixels"]}
    absent = {"proprio": None, "reward": np.full(4, np.nan), "terminated": None}
    save(form, [recorded(0, 4, action=np.array([2, 0, 1, 1]), **views, **absent)])
    with pytest.raises(ValueError, match=r"several cameras: pixels\.side, pixels\.top"):
        read_episode(form)
    episode = read_episode(form, ["top", "side"])
    assert is_close(episode.frames, np.concatenate([views["pixels.top"], views["pixels.side"]], axis=1))
    assert episode.actions.dtype == np.int64 and episode.actions.tolist() == [[2], [0], [1]]
    assert episode.rewards is None and episode.terminated is None and episode.states.shape == (4, 5)


def test_lance_decides_for_all_episodes_whether_actions_are_discrete():
    save("set.lance", [recorded(0, 3, action=np.ones(3)), recorded(1, 3, action=np.full(3, 0.5))])
    assert [episode.actions.dtype for episode in read_episodes("set.lance")] == [np.float32] * 2


def test_frames_that_are_not_bytes_are_a_column_of_a_folder():
    pixels = recorded(1, 4)["pixels"]
    save("pictures", [recorded(n, 4, pixels=pixels.transpose(0, 3, 1, 2) / 255) for n in range(2)])
    assert np.array_equal(read_episode("pictures", episode=1).frames, pixels)


def cache_keys(form):
    entries = find_episodes(form, None)[1]
    return [(entry.files, entry.settings, [file.read_bytes() for file in entry.files]) for entry in entries]


def test_appending_changes_nothing_that_earlier_episodes_are_cached_by():
    episodes = [recorded(number, 6, goal=None) for number in range(3)]
    table, pictures = (cache_keys(save(form, episodes[:2])) for form in ("set.lance", "pictures"))
    append_lance("set.lance", 2, episodes[2])
    assert cache_keys("set.lance")[:2] == table and len({file for files, *_ in table for file in files}) == 4
    assert cache_keys(save("pictures", episodes))[:2] == pictures
    episodes[1]["action"][2] = 9
    first, second, _ = cache_keys(save("pictures", episodes))
    assert first == pictures[0] and second != pictures[1]


@pytest.mark.parametrize(
    ("form", "damage", "words"),
    [
        ("pictures", lambda: Path("pictures/pixels/ep_0_step_2.jpeg").unlink(), "ep_0: lacks frame 2 in pixels/"),
        ("videos", lambda: write_video("videos/pixels/ep_0.mp4", recorded(0, 6)["pixels"]), "6 frames, but 5 rows"),
        ("set.lance", lambda: lance.dataset("set.lance").delete("episode_idx = 0 and step_idx = 2"), "step_idx skips"),
    ],
)
def test_an_episode_with_other_frames_than_rows_is_skipped(form, damage, words, capsys):
    episodes = [recorded(number, 5, goal=None) for number in range(2)]
    save(form, episodes)
    damage()
    (episode,) = read_episodes(form)
    assert is_close(episode.frames, episodes[1]["pixels"]) and words in capsys.readouterr().err
    assert np.array_equal(episode.states, episodes[1]["proprio"])


@pytest.mark.parametrize(
    ("name", "column", "words"),
    [
        ("ep_offset", [0, 3], "overlap"),
        ("ep_len", [5], "one integer for each episode"),
        ("action", np.zeros((8, 2)), "3 rows of action, but should have 5"),
    ],
)
def test_a_table_that_contradicts_itself_is_refused(name, column, words):
    with h5py.File(save("set.h5", [recorded(0, 5), recorded(1, 5)]), "a") as file:
        del file[name]
        file[name] = column
    with pytest.raises(ValueError, match=words):
        read_episode("set.h5", episode=1 if name == "action" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["video", "tworoom.lance"])
def test_its_own_files_train(name, run):
    printed = run("train", *TOKENIZER, f"data.path={SAVED / name}", "train.steps=1")
    assert "stable-worldmodel" in printed and "state from proprio" in printed
