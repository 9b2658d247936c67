"""What a format's rules decide, where one array's shape or one file's values would mislead."""

import json
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from PIL import Image
from rule_cases import PLAIN, WRITERS, T, grey_stacks, save_minari

import field_cases as cases
import forms
from field_cases import at, differences, then
from nanovwm import read_episode, read_episodes, write_episode
from nanovwm.data.find import find_episodes
from nanovwm.formats.pictures import write_pictures
from nanovwm.messages import InputError, SetupError
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.loading import training_sources
from nanovwm.world.data.survey import survey

SET = Path("set")


def assert_reads(wanted, path=SET):
    for want, got in zip(wanted, read_episodes(path), strict=True):
        assert differences(want, got) == []
        assert want.instruction in (None, got.instruction)


@pytest.mark.parametrize("name", WRITERS)
def test_a_data_set_reads_by_its_formats_rules(name):
    assert_reads(WRITERS[name](SET))


# Pictures


def test_a_stack_of_two_grey_frames_is_a_camera():
    assert_reads(grey_stacks(SET, 2))


def test_a_stack_on_an_axis_of_its_own_is_read_and_a_batch_of_episodes_is_not():
    times = (np.arange(T)[:, None] + [-1, 0]).clip(min=0)
    save_minari(SET, [want.frames[times] for want in PLAIN])
    assert_reads(PLAIN)
    np.savez("batch.npz", frames=np.stack([want.frames for want in PLAIN]))
    with pytest.raises(InputError, match="no frame stack"):
        read_episode("batch.npz")


@pytest.mark.parametrize("side", [7, 19])
def test_minigrids_symbols_are_no_pictures(side):
    grid = np.tile(np.uint8([1, 0, 0]), (T, side, side, 1))
    grid[:, 0] = (2, 5, 0)  # a grey wall
    save_minari(SET, [grid] * 4)
    with pytest.raises(InputError, match="symbols"):
        read_episode(SET, episode=0)


def test_asking_to_turn_libero_over_turns_it_only_once():
    wanted = WRITERS["libero_upside_down"](SET)
    assert np.array_equal(read_episode(SET, episode=0, upside_down=True).frames, wanted[0].frames)


def test_jpegs_as_strings_of_one_length():
    want = replace(PLAIN[0], rewards=None)
    jpegs = np.array([cases.encoded(frame[..., ::-1]) for frame in want.frames])
    cases.save_hdf5(SET / "episode_0.hdf5", {"observations/images/top": jpegs, "action": then(want.actions)})
    assert_reads([want])


def test_a_compression_filter_names_its_package(monkeypatch):
    frames = PLAIN[0].frames
    with h5py.File("demo.hdf5", "w") as file:
        options = {"chunks": frames.shape, "compression": 32015, "allow_unknown_filter": True}
        array = file.create_dataset("data/demo_0/obs/image", frames.shape, np.uint8, **options)
        array.id.write_direct_chunk((0, 0, 0, 0), pa.compress(frames.tobytes(), "zstd", asbytes=True))
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    monkeypatch.setattr(h5py.h5z, "filter_avail", lambda number: False)
    with pytest.raises(SetupError, match=r"32015.*pip install hdf5plugin"):
        read_episode("demo.hdf5")


@pytest.mark.parametrize("prefix", ["", "/home/someone/recorded/", "../"])
def test_lerobot_pictures_that_are_only_named(prefix):
    wanted = WRITERS["lerobot_last_row"](SET)
    names = [f"images/{cases.TOP}/episode_{e:06d}/frame_{t:06d}.png" for e in range(4) for t in range(T)]
    for name, frame in zip(names, np.concatenate([want.frames for want in wanted]), strict=True):
        Image.fromarray(frame).save(cases.made(SET / name))
    data = SET / "data/chunk-000/file-000.parquet"
    cells = pa.array([{"bytes": None, "path": prefix + name} for name in names])
    pq.write_table(pq.read_table(data).append_column(cases.TOP, cells), data)
    info = json.loads((SET / "meta/info.json").read_text())
    info["features"][cases.TOP]["dtype"] = "image"
    cases.save_json(SET / "meta/info.json", info)
    if prefix == "../":
        with pytest.raises(InputError, match="outside the data set"):
            read_episode(SET, episode=0)
        return
    assert_reads(wanted)
    assert SET / names[0] in find_episodes(SET, None)[1][0].files  # so the cache notices an edit


@pytest.mark.parametrize("own", ["any name.gif", "any name.MP4"])
def test_our_own_animations_are_no_episodes_unless_they_are_named(own):
    WRITERS["validation_folder"](SET)
    write_pictures(SET / own, {"model": torch.rand(1, 3, 3, 8, 8)}, context=1)
    pages = [Image.fromarray(frame) for frame in PLAIN[0].frames]
    for name in ("report/plan-goal.gif", "someone's.gif"):
        pages[0].save(cases.made(SET / name), save_all=True, append_images=pages[1:])
    cases.save_json(SET / "report/plan.json", {})
    assert [entry.path.name for entry in find_episodes(SET, None)[1] if entry.layout == "video"] == ["someone's.gif"]
    assert len(read_episode(SET / own).frames) == 3


def test_a_preview_that_training_skips_is_not_surveyed():
    WRITERS["validation_folder"](SET)
    pages = [Image.new("RGB", (320, 120), (20 * t, 0, 0)) for t in range(T)]
    pages[0].save(SET / "preview.gif", save_all=True, append_images=pages[1:])
    assert [found.size for found in survey(DataConfig("set"), 64)] == [(32, 32)] * 4


# Rows


def test_a_file_is_aligned_as_its_data_set_is_even_by_itself_or_in_a_split():
    wanted = WRITERS["rlds_steps_that_begin_at_rest"](SET)
    assert differences(wanted[0], read_episode(SET / "0.npz")) == []
    for e, split in enumerate(["train", "train", "val", "val"]):
        (SET / f"{e}.npz").rename(cases.made(SET / split / f"{e}.npz"))
    assert_reads(wanted)

    # Another data set, in which every file begins with zeros, is DreamerV2's.
    shutil.copytree(SET / "val", SET / "x")
    assert np.array_equal(read_episode(SET, episode=4).actions, then(wanted[2].actions)[1:])


@pytest.mark.parametrize(
    ("rewards", "ends", "want"),
    [
        ([0, 0, 1], [0, 0, 0], [0, 1]),
        ([0, 1, 1], [0, 1, 1], [0, 1]),  # it only goes on
        ([2, 3, 4], [0, 0, 0], [2, 3]),
        ([-1, -1, 10], [0, 0, 1], [-1, 9]),
        ([0, 0, np.nan], [0, 0, np.nan], [0, 0]),
    ],
)
def test_the_outcome_of_a_last_row_goes_to_the_step_before(rewards, ends, want):
    forms.write_pictures(Path("e"), PLAIN[0].frames[:3])
    np.savez("e.npz", action=np.ones((3, 2)), reward=rewards, terminated=ends)
    got = read_episode("e")
    assert (len(got.frames), got.rewards.tolist(), got.terminated.tolist()) == (3, want, [False, 1 in ends])


def test_an_end_that_may_be_a_time_limit_is_no_ending(capsys):
    WRITERS["powderworld"](SET)
    cases.write("lerobot_groot", Path("."))
    forms.write_pictures(Path("e"), PLAIN[0].frames[:3])
    Path("e.csv").write_text("action_x,done\n0.5,0\n0.25,1\n")
    assert [read_episode(path, episode=0).terminated for path in (SET, "lerobot_groot", "e")] == [None] * 3
    assert "done is left out" in capsys.readouterr().err
    Path("e.csv").write_text("action_x,terminated\n0.5,FALSCH\n0.25,WAHR\n")
    assert read_episode("e").terminated is None and "terminated is left out" in capsys.readouterr().err


def test_the_summary_counts_no_frame_that_pads_an_ending(capsys):
    WRITERS["rlds_last_row"](SET)
    train, _, _ = training_sources(DataConfig("set", clip_frames=9, pad_endings=True), 32, past_endings=7)
    assert train[0].length == T + 7 and f"4 episodes, {4 * T} frames" in capsys.readouterr().err


def test_a_table_of_two_episodes_is_refused():
    forms.write_pictures(Path("e"), PLAIN[0].frames[:3])
    Path("e.csv").write_text("action_x,Done\n0.5,TRUE\n0.25,FALSE\n")
    with pytest.raises(InputError, match="goes on after done is true in row 0"):
        read_episode("e")


@pytest.mark.parametrize(
    ("header", "actions"),
    [
        ("grip,action_x,state_x", [1, 2]),
        ("action_x,left_gripper,right_gripper", [1, 2, 3]),
        ("action_x,yaw_cmd,prev_action", [1, 2]),
        ("gripper,action_x,action_gripper", [2, 3]),
        ("action_x,gripper_pos,gripper_action", [1, 3]),
    ],
)
def test_commands_beside_named_actions_are_actions(header, actions):
    forms.write_pictures(Path("e"), PLAIN[0].frames[:2])
    Path("e.csv").write_text(f"{header}\n1,2,3\n")
    assert read_episode("e").actions.tolist() == [actions]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_blank_stretch_of_zarr_is_read_and_a_lost_chunk_is_not(zarr_format, capsys):
    frames = np.concatenate([want.frames for want in PLAIN])
    actions, states = cases.actions(0, 4 * T), cases.states(0, 4 * T)
    actions[1:7] = states[2:8] = 0  # each is a whole chunk, and runs on into a written one
    for name, array in {"img": frames, "action": actions, "state": states}.items():
        chunks = (3, *array.shape[1:])
        zarr.create_array("b.zarr", name=f"data/{name}", data=array, chunks=chunks, zarr_format=zarr_format)
    zarr.create_array("b.zarr", name="meta/episode_ends", data=T * np.arange(1, 5), zarr_format=zarr_format)
    for name in ("state/4.0", "img/7.0.0.0") if zarr_format == 2 else ("state/c/4/0", "img/c/7/0/0/0"):
        Path("b.zarr/data", name).unlink()

    first, second, third = read_episodes("b.zarr")
    assert np.array_equal(first.actions, actions[: T - 1]) and np.array_equal(first.states, states[:T])
    assert second.states is not None and third.states is None
    said = capsys.readouterr().err
    assert "a chunk of data/state is missing" in said and "skipped b.zarr episode 3" in said


def test_a_zarr_chunk_that_is_overwritten_in_place_is_read_again():
    WRITERS["umi_of_two_arms_and_an_idle_chunk"](SET)
    config = DataConfig("set", clip_frames=2, holdout=0)
    training_sources(config, 32)
    chunks = SET / "umi.zarr/data/camera0_rgb/c"
    shutil.copyfile(chunks / "1/0/0/0", chunks / "0/0/0/0")
    assert np.array_equal(training_sources(config, 32)[0][0].frames(slice(None)), PLAIN[1].frames)


# The split


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        ("play-v0.npz play-v0-val.npz", [0, 1]),
        ("a_train.npz a_valid.npz", [0, 1]),
        ("train.npz val.npz", [0, 1]),
        ("0.npz Validation/task/0.npz", [0, 1]),
        ("push/0.npz push_test/0.npz", [0, 1]),
        ("grasp_test.npz lift.npz interval.npz interval/values.npz", [0, 0, 0, 0]),
    ],
)
def test_a_name_can_hold_episodes_out(names, held_out):
    root = Path("test")  # its own name doesn't count
    for name in names.split():
        write_episode(root / name, PLAIN[0].frames, None)
    found = {entry.path: bool(entry.held_out) for entry in find_episodes(root, None)[1]}
    assert [found[root / name] for name in names.split()] == held_out


def test_lerobots_split_folders_are_its_split():
    WRITERS["lerobot_last_row"](SET / "train")
    cases.write("lerobot_v3", SET).path.rename(SET / "val")
    _, held, _ = training_sources(DataConfig("set", clip_frames=2, group_copies=False), 32)
    assert [source.name for source in held] == [f"set/val episode {e}" for e in range(3)]


# Limits


def test_a_small_file_of_millions_of_episodes_is_refused():
    rows = 3_000_000
    with zipfile.ZipFile("flat.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("observations.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (rows, 8, 8)})
        with archive.open("terminals.npy", "w") as file:
            np.save(file, np.ones(rows, bool))
    with pytest.raises(InputError, match="over the limit of 200,000 episodes"):
        read_episode("flat.npz", episode=0)


def test_actions_states_and_the_stride_have_limits():
    for key in ("action", "state"):
        np.savez("e.npz", image=PLAIN[0].frames, **{key: np.zeros((T, 4097))})
        with pytest.raises(InputError, match=f"{key} has 4,097 numbers, which is over the limit"):
            read_episode("e.npz")
    with pytest.raises(ValueError, match="stride"):
        DataConfig("set", stride=1025)


def test_groots_only_reward_is_kept(real_field):
    got = read_episode(real_field / "groot")
    assert np.array_equal(got.rewards, at(-1, len(got.frames) - 1))
