"""The .npz and HDF5 formats beyond their field cases: streams cut anywhere, bad files, and `write_episode`."""

import os
import zipfile
from dataclasses import astuple, replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import field_cases as cases
import forms
from field_cases import at, differences, episode, then
from nanovwm import read_episode, read_episodes, write_episode
from nanovwm.data import convert, episodes
from nanovwm.data.find import find_episodes
from nanovwm.messages import InputError


def assert_reads(path, wanted, **options):
    found = list(read_episodes(path, **options))
    assert [differences(want, got) for want, got in zip(wanted, found, strict=True)] == [[]] * len(wanted)


def random_episodes(rng):
    lengths = rng.integers(2, 7, rng.integers(1, 6))
    return [
        replace(episode(e, n, size=(8, 8)), terminated=at(-1, n - 1, rng.random() < 0.5)) for e, n in enumerate(lengths)
    ]


def test_a_cut_stream_keeps_every_row_once_and_begins_at_every_start():
    rng = np.random.default_rng(0)
    for _ in range(300):
        length = int(rng.integers(12))
        starts = rng.integers(length + 1, size=rng.integers(6))
        pieces = episodes.cut_stream(length, starts)
        assert [row for piece in pieces for row in piece] == list(range(length))
        assert [piece[0] for piece in pieces] == [row for row in range(length) if row == 0 or row in starts]
    for outside in (-1, 6):
        with pytest.raises(InputError, match=f"border at row {outside}, but only 5"):
            episodes.cut_stream(5, [2, outside])


@pytest.mark.parametrize("seed", forms.seeds(12))
def test_dreamer_streams_of_two_workers_read_back_wherever_the_chunks_cut_them(seed):
    rng = np.random.default_rng(seed)
    wanted = random_episodes(rng) + random_episodes(rng)
    for worker, own in enumerate((wanted[::2], wanted[1::2]), start=1):
        stream = cases.joined([cases.dreamer_v3_rows(want) for want in own])
        count = len(stream["is_first"])
        stream["stepid"] = np.zeros((count, 20), np.uint8)
        size = int(rng.integers(1, 9))
        for number, start in enumerate(range(0, count, size)):
            chunk = {key: rows[start : start + size] for key, rows in stream.items()}
            name = cases.chunk_name(number, 100 * worker + number, 100 * worker + number + 1, len(chunk["image"]))
            np.savez(name, **chunk)
            if len(chunk["image"]) > 1:  # also saved earlier, while it had one row and no successor
                np.savez(cases.chunk_name(number, 100 * worker + number, 0, 1), **chunk)
    found = list(read_episodes("."))
    assert len(found) == len(wanted)
    assert all(any(differences(want, got) == [] for got in found) for want in wanted)


@pytest.mark.parametrize("seed", forms.seeds(12))
def test_a_flat_file_reads_back_in_any_order(seed):
    rng = np.random.default_rng(seed)
    wanted = random_episodes(rng)
    rows = [
        {"pixels": w.frames[:-1], "next_pixels": w.frames[1:], "actions": w.actions, "rewards": w.rewards}
        | {"terminals": w.terminated[:, None] * 1.0, "timeouts": at(-1, len(w.actions), not w.terminated.any())}
        for w in wanted
    ]
    arrays = cases.joined(rows)
    arrays["timeouts"][-1] = False  # the rows after the last flag are an episode too
    if seed % 3 == 0:
        arrays["actions"] = np.asfortranarray(arrays["actions"])
    (np.savez, np.savez_compressed)[seed % 2]("flat.npz", **arrays)
    for number in rng.permutation(len(wanted)):
        assert differences(wanted[number], read_episode("flat.npz", episode=number)) == []


def test_a_flat_file_may_exceed_the_limit_on_one_array_and_is_unpacked_twice_at_most(monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (400, 16, 16, 3), np.uint8)
    np.savez_compressed("flat.npz", observations=frames, terminals=np.arange(400) % 10 == 9)
    unpacked = []
    read = zipfile.ZipExtFile.read
    monkeypatch.setattr(zipfile.ZipExtFile, "read", lambda *args: unpacked.append(read(*args)) or unpacked[-1])
    for module in (episodes, convert):
        monkeypatch.setattr(module, "MAX_BYTES", frames.nbytes // 4)
    assert np.array_equal(np.concatenate([got.frames for got in read_episodes("flat.npz")]), frames)
    assert sum(map(len, unpacked)) < 2.1 * frames.nbytes


def test_a_changed_byte_in_a_flat_file_is_noticed_before_any_episode_is_given():
    np.savez("flat.npz", observations=np.zeros((400, 16, 16, 3), np.uint8), terminals=np.arange(400) % 10 == 9)
    with open("flat.npz", "r+b") as file:
        file.seek(1000)
        file.write(b"\1")
    with pytest.raises(InputError, match=r"flat\.npz episode 0 is damaged.*CRC"):
        read_episode("flat.npz", episode=0)


@pytest.mark.parametrize(
    ("flags", "lengths"),
    [
        ({"dones": [0, 0, 1, 0, 0, 0]}, [3, 3]),
        ({"terminated": [0, 1, 0, 0, 0, 0], "truncated": [0, 0, 0, 1, 0, 1]}, [2, 2, 2]),
        ({"terminated": [0, 0, 0, 1, 1, 1]}, [6]),
        ({"terminated": [0, 1, 0, 0, 1]}, [6]),
        ({"dones": [0, 0, 0, 0, 1]}, [6]),
        ({"done": True}, [6]),
        ({"is_first": [1, 0, 0, 0, 1, 0]}, [4, 2]),
    ],
)
def test_which_flags_end_an_episode(flags, lengths):
    np.savez("e.npz", image=cases.frames(0, 6), action=cases.actions(0, 6), **flags)
    assert [len(got.frames) for got in read_episodes("e.npz")] == lengths


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"terminals": at(1, 4)}, "4 rows of terminals for 6 frames"),
        ({"terminals": at(1, 5)}, "5 rows of terminals for 6 frames"),
        ({"terminals": np.full(6, np.nan)}, "terminals is NaN"),
        ({"terminals": np.zeros((6, 2))}, "not one flag per row"),
        ({"terminals": at(2, 6), "actions": cases.actions(0, 5)}, "5 rows of actions, but 6 of observations"),
        ({"terminals": at(2, 6), "next_observations": cases.frames(0, 5)}, "differ in shape"),
    ],
)
def test_an_inconsistent_flat_file_is_refused(arrays, message):
    np.savez("flat.npz", observations=cases.frames(0, 6), **arrays)
    with pytest.raises(InputError, match=f"flat.npz.*{message}"):
        list(read_episodes("flat.npz"))


@pytest.mark.parametrize("state", [np.zeros((3, 2)), np.full((6, 2), np.nan), np.array([{}] * 6), np.float32(1)])
def test_an_unfit_state_is_left_out_with_a_note(state, capsys):
    np.savez("e.npz", image=cases.frames(0, 6), action=cases.actions(0, 5), state=state)
    got = read_episode("e.npz")
    assert got.states is None and np.array_equal(got.actions, cases.actions(0, 5))
    assert "left out" in capsys.readouterr().err


def test_an_instruction_makes_rlds_of_a_file_whose_first_action_is_zeros():
    actions = np.arange(6.0)[:, None] * [1, 2]
    steps = {"image": cases.frames(0, 6), "action": actions, "is_first": at(0, 6), "is_last": at(-1, 6)}
    np.savez("dreamer.npz", **steps)
    np.savez("rlds.npz", **steps, language_instruction=["wipe the café".encode()] * 6)
    assert np.array_equal(read_episode("dreamer.npz").actions, actions[1:])
    got = read_episode("rlds.npz")
    assert np.array_equal(got.actions, actions[:-1]) and got.instruction == "wipe the café"


def test_the_alignment_option_overrides_a_formats_rule_or_says_that_it_cannot(capsys):
    libero = cases.write("libero", Path())
    got = read_episode(libero.path, libero.camera, episode=0, alignment="leads_from")
    assert np.array_equal(got.actions[1:], libero.episodes[0].actions[:-1])
    assert "every reward is 0" in capsys.readouterr().err

    dreamer = cases.write("dreamer_v3_of_2023", Path())
    got = read_episode(dreamer.path, alignment="led_to")
    assert np.array_equal(got.actions[:-1], dreamer.episodes[0].actions[1:])
    assert np.array_equal(got.rewards, dreamer.episodes[0].rewards)

    minari = cases.write("minari", Path())
    assert_reads(minari.path, minari.episodes, alignment="led_to")
    assert capsys.readouterr().err.count("alignment=led_to moves no action") == 1


@pytest.mark.parametrize("keep", [0, 0.6])
@pytest.mark.parametrize(
    "name", ["dreamer_v2", "dreamer_v3_of_2023", "flat_npz", "libero", "aloha_compressed", "maniskill", "minari"]
)
def test_an_empty_or_truncated_file_is_refused_by_name(name, keep):
    case = cases.write(name, Path())
    file = find_episodes(case.path, case.camera)[1][0].path
    os.truncate(file, int(keep * file.stat().st_size))
    with pytest.raises(InputError, match=f"{file.name} is damaged"):
        list(read_episodes(case.path, case.camera))


def test_a_lost_chunk_cuts_its_episode_short_and_is_named(capsys):
    case = cases.write("dreamer_v3_chunks", Path())
    os.truncate(first := min(case.path.iterdir()), 100)
    rest = episode(1, 7)
    assert_reads(case.path, [cases.Episode(rest.frames[3:], rest.actions[3:], rest.rewards[3:]), case.episodes[2]])
    assert f"skipped {first} is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "episode_0000102.npz").unlink(), "step 102 is missing"),
        (lambda folder: os.truncate(folder / "episode_0000102.npz", 0), "episode_0000102.npz is damaged"),
        (lambda folder: np.save(folder / "ep_start_end_ids.npy", [[104, 100], [105, 108]]), "from 1 to 1,000,000"),
    ],
)
def test_a_bad_calvin_episode_is_named_and_the_rest_are_read(spoil, message, capsys):
    case = cases.write("calvin", Path())
    spoil(case.path / "training")
    assert_reads(case.path, case.episodes[1:], camera=case.camera)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("libero", "data/demo_0/actions", lambda rows: rows[:3], "6 frames need 6 or 5 rows"),
        ("libero", "data/demo_0/obs/agentview_rgb", lambda rows: rows[:0], "is empty"),
        ("libero", "data/demo_0/dones", lambda rows: rows[:3], "end flag has shape [3]"),
        ("aloha", "observations/qpos", lambda rows: rows[:3], "the state has shape [3, 14]"),
        ("aloha", "action", None, "has no action"),
        ("maniskill", "traj_0/actions", then, "6 rows of actions, but 6 frames need 5"),
        ("minari", "episode_0/actions", None, "has no actions"),
        ("minari", "episode_0/observations", lambda rows: np.zeros((6, 4)), "has no pictures"),
    ],
)
def test_a_bad_hdf5_episode_is_named_and_the_rest_are_read(name, key, change, message, capsys):
    case = cases.write(name, Path())
    path = find_episodes(case.path, case.camera)[1][0].path
    with h5py.File(path, "a") as file:
        rows = file.pop(key)[()]
        if change:
            file[key] = change(rows)
    assert_reads(case.path, case.episodes[1:], camera=case.camera)
    said = capsys.readouterr().err
    assert f"skipped {path}" in said and message in said


def test_an_hdf5_file_of_no_known_format_is_refused_with_what_it_holds():
    cases.save_hdf5(Path("e.h5"), {"video": cases.frames(0, 6)})
    with pytest.raises(InputError, match=r"e\.h5: has no groups data/demo_N.*It holds video"):
        read_episode("e.h5")


def test_robomimic_has_the_robots_state_and_no_end_flags():
    want = replace(episode(0, 6), states=cases.states(0, 6, 9))
    parts = zip(("eef_pos", "eef_quat", "gripper_qpos"), np.split(want.states, [3, 7], axis=1), strict=True)
    demo = {f"obs/robot0_{key}": rows for key, rows in parts} | {"obs/agentview_image": want.frames}
    demo |= {"actions": then(want.actions), "rewards": then(want.rewards), "dones": at(-2, 6), "states": np.ones(6)}
    got = read_episode(cases.save_hdf5(Path("e.hdf5"), {f"data/demo_0/{key}": rows for key, rows in demo.items()}))
    assert differences(want, got) == [] and got.terminated is None


def test_minari_dictionaries_give_a_camera_and_joined_actions():
    want = episode(0, 6)
    jpegs = np.array([list(cases.encoded(frame).ljust(900, b"\0")) for frame in want.frames], np.uint8)
    steps = {
        "observations/eye/pixels": jpegs,
        "observations/speed": np.zeros((6, 2), np.uint8),
        "infos/map": want.frames,
    }
    steps |= {"actions/arm": want.actions[:, :2], "actions/hand": want.actions[:, 2], "rewards": want.rewards}
    path = cases.save_hdf5(Path("main_data.hdf5"), {f"episode_0/{key}": rows for key, rows in steps.items()})
    assert_reads(path, [want])
    assert_reads(path, [want], camera="pixels")


def test_an_hdf5_file_that_the_caller_has_open_is_read():
    case = cases.write("minari", Path())
    with h5py.File(case.path / "data/main_data.hdf5"):
        assert_reads(case.path, case.episodes)


def test_alohas_previews_are_no_episodes():
    case = cases.write("aloha", Path())
    for number in range(2):
        (case.path / f"episode_{number}_video.mp4").touch()
        (case.path / f"episode_{number}_qpos.png").touch()
    assert len(find_episodes(case.path, None)[1]) == 2


@pytest.mark.parametrize("seed", forms.seeds(24))
def test_a_written_episode_reads_back_unchanged(seed):
    rng = np.random.default_rng(seed)
    T, H, W = rng.integers(1, 13, 3)
    continuous = rng.normal(size=(T - 1, rng.integers(1, 10))).astype(np.float32)
    optional = [
        [continuous, rng.integers(5, size=(T - 1, 1)), np.eye(3, dtype=np.float32)[rng.integers(3, size=T - 1)]],
        [rng.normal(size=T - 1).astype(np.float32)],
        [rng.random(T - 1) < 0.5],
        [rng.normal(size=(T, rng.integers(1, 10))).astype(np.float32)],
        ["", "  push 左\nthen 🙂 "],
    ]
    given = [rng.integers(0, 256, (T, H, W, 3), np.uint8)]
    given += [[*choices, None][rng.integers(len(choices) + 1)] for choices in optional]
    write_episode("new/e.npz", *given)
    (got,) = read_episodes("new")
    for want, found in zip(given, astuple(got), strict=True):
        np.testing.assert_array_equal(found, want, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"file": "e.h5"}, "must end in .npz"),
        ({"frames": cases.frames(0, 6) / 255}, "must be uint8"),
        ({"actions": cases.actions(0, 6)}, "6 frames have 5 steps"),
        ({"actions": [[1, 2]] * 4 + [[1]]}, "is not an array"),
        ({"rewards": [1, 2, np.nan, 4, 5]}, "NaN"),
        ({"states": np.zeros((5, 2))}, "6 frames need 6 rows"),
        ({"states": np.full((6, 2), np.inf)}, "infinite"),
        ({"instruction": ["push"]}, "must be a str"),
    ],
)
def test_what_would_not_read_back_is_not_written(change, message):
    good = {"file": "e.npz", "frames": cases.frames(0, 6), "actions": cases.actions(0, 5)}
    write_episode(**good)
    with pytest.raises(InputError, match=f"was not written.*{message}"):
        write_episode(**good | change)
    assert os.listdir() == ["e.npz"] and np.array_equal(read_episode("e.npz").actions, good["actions"])
