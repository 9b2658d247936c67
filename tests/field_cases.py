"""Tiny files in the forms that people have, each with what a right reader gives. docs/data.md has the rules.

    python tests/field_cases.py FOLDER    # writes every case into FOLDER/NAME

A case is a function that writes into an empty folder and returns a `Case`. Frame t of episode e is one flat colour:
red tells e, green t and blue the camera. Actions, rewards and states tell e and t too, so a slip of one step shows.
"""

import io
import json
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import h5py
import imageio_ffmpeg
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

TOLERANCE = 6  # of a pixel's value, for JPEG and video. Neighbouring frames are 16 apart


@dataclass(frozen=True)
class Episode:
    frames: np.ndarray  # uint8 [T, H, W, 3]
    actions: np.ndarray | None  # [T - 1, A]. Row t leads from frame t. None: the reader must give None
    rewards: np.ndarray | None  # [T - 1], likewise
    terminated: np.ndarray | None = None  # bool [T - 1]: this step ended the task. None: not checked
    states: np.ndarray | None = None  # [T, S], the robot's own, at frame t. None: not checked
    instruction: str | None = None  # what the file says the task is


@dataclass(frozen=True)
class Refusal:
    cause: str  # a regular expression that the message must hold, in any letter case, outside the file's path


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str
    media: tuple[np.ndarray, ...] = ()  # each uint8 [frames, H, W, 3]; a picture is one frame
    trained: bool = True


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    system: str | None = None


@dataclass(frozen=True)
class Case:
    path: Path  # what the user gives
    episodes: list[Episode | Refusal] = field(default_factory=list)  # in order. A Refusal is named and skipped
    camera: str | None = None
    held_out: list[int] | None = None  # the episodes that the data set itself keeps for validation
    together: list[list[int]] = field(default_factory=list)  # episodes that must be on one side of any split
    conversations: list[Conversation] = field(default_factory=list)
    captions: list[tuple[np.ndarray, str]] = field(default_factory=list)
    refusal: Refusal | None = None  # of the whole


CASES: dict[str, Callable[[Path], Case]] = {}


def case(write: Callable[[Path], Case]) -> Callable[[Path], Case]:
    CASES[write.__name__] = write
    return write


def same_pictures(want: np.ndarray, got: np.ndarray) -> bool:
    return want.shape == np.shape(got) and np.abs(want.astype(int) - got).max() <= TOLERANCE


def differences(want: Episode, got: object) -> list[str]:
    """What is wrong with an episode that a reader gave."""
    wrong = [] if same_pictures(want.frames, got.frames) else ["frames"]
    for name in ("actions", "rewards", "terminated", "states"):
        wanted, found = getattr(want, name), getattr(got, name, None)
        if wanted is None:
            wrong += [f"{name} invented"] * (found is not None and name in ("actions", "rewards"))
        elif found is None:
            wrong.append(f"no {name}")
        elif wanted.shape != np.shape(found) or not np.allclose(wanted, found, atol=1e-5):
            wrong.append(name)
    return wrong


# What goes into the files


def frames(e: int, count: int, view: int = 0, size: tuple[int, int] = (32, 32)) -> np.ndarray:
    colours = np.array([(20 + 18 * e, 20 + 16 * t, 230 - 50 * view) for t in range(count)], np.uint8)
    return np.tile(colours[:, None, None], (1, *size, 1))


def actions(e: int, count: int, width: int = 3) -> np.ndarray:
    return (e + np.arange(count)[:, None] / 16 + np.arange(1, width + 1) / 512).astype(np.float32)


def rewards(e: int, count: int) -> np.ndarray:
    return (10 * e + 1 + np.arange(count)).astype(np.float32)


def states(e: int, count: int, width: int = 4) -> np.ndarray:
    return -1 - actions(e, count, width)


def at(index: int, count: int, value: bool = True) -> np.ndarray:
    """`count` flags, all false but the one at `index`, which is `value`."""
    return (np.arange(count) == index % count) & value


def episode(e: int, count: int, width: int = 3, view: int = 0, size: tuple[int, int] = (32, 32)) -> Episode:
    return Episode(frames(e, count, view, size), actions(e, count - 1, width), rewards(e, count - 1))


def then(rows: np.ndarray, filler: float = 99) -> np.ndarray:
    """With a last row that belongs to no step."""
    return np.concatenate([rows, np.full_like(rows[:1], filler)])


def after(filler: float, rows: np.ndarray) -> np.ndarray:
    """With a first row that belongs to no step."""
    return np.concatenate([np.full_like(rows[:1], filler), rows])


def joined(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


# Writers


def made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_json(path: Path, value: object) -> Path:
    """A .jsonl gets a line for each item."""
    lines = value if path.suffix == ".jsonl" else [value]
    made(path).write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), "utf-8")
    return path


def encoded(picture: np.ndarray, kind: str = "JPEG") -> bytes:
    Image.fromarray(np.ascontiguousarray(picture)).save(buffer := io.BytesIO(), kind, quality=95)
    return buffer.getvalue()


def save_picture(path: Path, e: int) -> np.ndarray:
    made(path).write_bytes(encoded(frames(e, 1)[0], "PNG" if path.suffix == ".png" else "JPEG"))
    return frames(e, 1)


def save_video(path: Path, pictures: np.ndarray, fps: float = 10) -> None:
    options = {"fps": fps, "quality": None, "macro_block_size": 2, "output_params": ["-crf", "8", "-threads", "1"]}
    writer = imageio_ffmpeg.write_frames(str(made(path)), pictures.shape[2:0:-1], **options)
    writer.send(None)
    for picture in pictures:
        writer.send(np.ascontiguousarray(picture))
    writer.close()


def save_hdf5(path: Path, arrays: dict[str, np.ndarray], attrs: dict[str, dict] | None = None) -> Path:
    with h5py.File(made(path), "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, dtype=h5py.vlen_dtype(np.uint8) if array.dtype == object else None)
        for group, values in (attrs or {}).items():
            file[group].attrs.update(values)
    return path


def save_tensor(path: Path, array: np.ndarray) -> None:
    """As `torch.save` writes one tensor: a zip of its bytes, and of a pickle that gives their type and shape."""

    def text(value: str) -> bytes:
        return pickle.BINUNICODE + struct.pack("<I", len(value)) + value.encode()

    def whole(value: int) -> bytes:
        return pickle.BININT + struct.pack("<i", value)

    def group(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    kind = {"float32": b"Float", "int64": b"Long", "uint8": b"Byte"}[array.dtype.name]
    storage = group(text("storage"), b"ctorch\n%bStorage\n" % kind, text("0"), text("cpu"), whole(array.size))
    strides = [int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
    layout = whole(0), group(*map(whole, array.shape)), group(*map(whole, strides))
    arguments = group(storage + pickle.BINPERSID, *layout, pickle.NEWFALSE, b"ccollections\nOrderedDict\n)R")
    with zipfile.ZipFile(made(path), "w") as archive:
        archive.writestr("tensor/data.pkl", b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n" + arguments + b"R.")
        archive.writestr("tensor/data/0", array.tobytes())
        archive.writestr("tensor/version", "3\n")


# .npz files


@case
def dreamer_v2(folder: Path) -> Case:
    """One episode a file. Row t of action and reward led to frame t, and row 0 is zeros."""
    want = replace(episode(0, 6), terminated=at(-1, 5))
    steps = {"action": after(0, want.actions), "reward": after(0, want.rewards), "discount": 1.0 - at(-1, 6)}
    flags = {"is_first": at(0, 6), "is_last": at(-1, 6), "is_terminal": at(-1, 6)}
    np.savez(folder / "episode-5.npz", image=want.frames, **steps, **flags)
    return Case(folder, [want])


def dreamer_v3_rows(want: Episode) -> dict[str, np.ndarray]:
    count = len(want.frames)
    rows = {"image": want.frames, "action": then(want.actions, 0), "reward": after(0, want.rewards)}
    return rows | {"is_first": at(0, count), "is_last": at(-1, count), "is_terminal": after(False, want.terminated)}


def chunk_name(second: int, own: int, successor: int, length: int) -> str:
    return f"20240101T0000{second:02d}F000000-{own:022d}-{successor:022d}-{length}.npz"


@case
def dreamer_v3_chunks(folder: Path) -> Case:
    """Action t leads from frame t, but reward t led to it. Chunks cut episodes, and each names its successor."""
    wanted = [replace(episode(e, n), terminated=at(-1, n - 1, e != 1)) for e, n in enumerate((5, 7, 4))]
    stream = joined([dreamer_v3_rows(want) for want in wanted])
    stream["dyn/stoch"] = np.zeros((16, 32, 64), np.float32)  # the agent's latent, which is no camera
    for number, successor in ((1, 2), (2, 0)):
        chunk = {key: rows[8 * number - 8 : 8 * number] for key, rows in stream.items()}
        ids = np.array([list(number.to_bytes(16, "big") + row.to_bytes(4, "big")) for row in range(8)], np.uint8)
        np.savez_compressed(folder / chunk_name(number, number, successor, 8), stepid=ids, **chunk)
    return Case(folder, wanted)


@case
def dreamer_v3_of_2023(folder: Path) -> Case:
    """It has `id` in place of `stepid`. Rows past the length in the file's name were never filled."""
    want = replace(episode(0, 5), terminated=at(-1, 4))
    rows = dreamer_v3_rows(want) | {"reset": at(-1, 5), "id": np.arange(80, dtype=np.uint8).reshape(5, 16)}
    np.savez_compressed(folder / chunk_name(1, 1, 0, 5), **{k: then(then(v, 0), 0) for k, v in rows.items()})
    return Case(folder, [want])


@case
def rlds_steps_in_npz(folder: Path) -> Case:
    """It has DreamerV2's keys, but row t leads from frame t. So its first action is no row of zeros."""
    want = replace(episode(0, 6), terminated=at(-1, 5), states=states(0, 6))
    steps = {"action": then(want.actions, 0), "reward": then(want.rewards, 0), "discount": np.ones(6)}
    flags = {"is_first": at(0, 6), "is_last": at(-1, 6), "is_terminal": at(-1, 6)}
    np.savez(folder / "episode_0.npz", image=want.frames, state=want.states, **steps, **flags)
    return Case(folder, [want])


@case
def flat_npz(folder: Path) -> Case:
    """Episodes end to end, as OGBench has them. `terminals` marks each one's last row, whose action has no result."""
    wanted = [replace(episode(e, n), rewards=None, states=states(e, n)) for e, n in enumerate((5, 7, 4))]
    rows = [{"observations": w.frames, "actions": then(w.actions), "qpos": w.states} for w in wanted]
    np.savez(folder / "play.npz", **joined(rows), terminals=np.concatenate([at(-1, len(w.frames)) for w in wanted]))
    return Case(folder / "play.npz", wanted)


@case
def flat_npz_of_transitions(folder: Path) -> Case:
    """A row is a step, as in D4RL. `next_observations` gives the last frame. A time-out ends no task."""
    wanted = [replace(episode(e, n), terminated=at(-1, n - 1, e != 1)) for e, n in enumerate((5, 7, 4))]
    rows = [
        {"observations": w.frames[:-1], "next_observations": w.frames[1:], "actions": w.actions, "rewards": w.rewards}
        | {"terminals": w.terminated, "timeouts": at(-1, len(w.actions), not w.terminated.any())}
        for w in wanted
    ]
    np.savez(folder / "buffer.npz", **joined(rows))
    return Case(folder / "buffer.npz", wanted)


@case
def stacked_channels_last(folder: Path) -> Case:
    """[T, 48, 48, 6] is two stacked frames, the newest last, and not 16 frames that are 6 pixels wide."""
    want = episode(0, 6, size=(48, 48))
    stacked = np.concatenate([want.frames[[0, 0, 1, 2, 3, 4]], want.frames], axis=3)
    np.savez(folder / "episode.npz", obs=stacked, action=want.actions, reward=want.rewards)
    return Case(folder, [want])


@case
def duplicate_episodes(folder: Path) -> Case:
    """A copy under another name must not be scored while its original is trained on."""
    wanted = [episode(e, 5) for e in range(4)] * 2
    for number, want in enumerate(wanted):
        path = made(folder / ("first", "second")[number // 4] / f"{number % 4}.npz")
        np.savez(path, image=want.frames, action=want.actions, reward=want.rewards)
    return Case(folder, wanted, together=[[e, e + 4] for e in range(4)])


@case
def calvin(folder: Path) -> Case:
    """A file is one step. `ep_start_end_ids.npy` has each episode's first and last, and the rest belong to none."""
    wanted = [replace(episode(e, n, 7), rewards=None, states=states(e, n, 15)) for e, n in enumerate((5, 4, 4))]
    for want, split, start in zip(wanted, ("training", "training", "validation"), (100, 105, 0), strict=True):
        for t, action in enumerate(then(want.actions)):
            views = {"rgb_static": want.frames[t], "rgb_gripper": frames(0, 1, 1, (16, 16))[0]}
            step = {"rel_actions": action, "actions": action + 50, "robot_obs": want.states[t]}
            scene = {"scene_obs": np.zeros(24), "depth_static": np.ones((32, 32), np.float32)}
            np.savez_compressed(made(folder / split / f"episode_{start + t:07d}.npz"), **views, **step, **scene)
    (folder / "training/episode_0000109.npz").write_bytes((folder / "validation/episode_0000000.npz").read_bytes())
    np.save(folder / "training/ep_start_end_ids.npy", [[100, 104], [105, 108]])
    np.save(folder / "validation/ep_start_end_ids.npy", [[0, 3]])
    return Case(folder, wanted, "rgb_static", held_out=[2])


# HDF5 files


def libero_demos(wanted: list[Episode], pad: Callable[[np.ndarray], np.ndarray]) -> dict[str, np.ndarray]:
    arrays = {}
    for e, want in enumerate(wanted):
        last = at(-1, len(want.frames)).astype(np.uint8)
        demo = {"obs/agentview_rgb": want.frames, "obs/eye_in_hand_rgb": frames(e, len(last), 1)}
        demo |= {"obs/ee_states": want.states[:, :6], "obs/gripper_states": want.states[:, 6:]}
        demo |= {"actions": pad(want.actions), "rewards": last, "dones": last, "states": np.zeros((len(last), 20))}
        arrays |= {f"data/demo_{e}/{key}": array for key, array in demo.items()}
    return arrays


@case
def libero(folder: Path) -> Case:
    """Each frame was recorded after its row's action, so row t led to frame t. The last row has the one reward."""
    wanted = [
        Episode(frames(e, n), actions(e, n - 1, 7), 1.0 * at(-1, n - 1), at(-1, n - 1), states(e, n, 8), "lift the cup")
        for e, n in enumerate((6, 5))
    ]
    attrs = {"bddl_file_name": "lift.bddl", "problem_info": json.dumps({"language_instruction": "lift the cup"})}
    arrays = libero_demos(wanted, lambda rows: after(99, rows))
    return Case(save_hdf5(folder / "lift_demo.hdf5", arrays, {"data": attrs}), wanted, "agentview_rgb")


@case
def libero_replayed(folder: Path) -> Case:
    """OpenVLA's replay has LIBERO's keys but not its attributes, and records each frame before its action."""
    wanted = [Episode(frames(0, 6), actions(0, 5, 7), np.zeros(5), states=states(0, 6, 8))]
    return Case(save_hdf5(folder / "lift_demo.hdf5", libero_demos(wanted, then)), wanted, "agentview_rgb")


@case
def aloha(folder: Path) -> Case:
    """One episode a file, with the cameras under `observations/images`. Row t leads from frame t."""
    wanted = [replace(episode(e, n, 14), rewards=None, states=states(e, n, 14)) for e, n in enumerate((6, 5))]
    for e, want in enumerate(wanted):
        seen = {"images/top": want.frames, "qpos": want.states, "qvel": 0 * want.states}
        arrays = {f"observations/{key}": array for key, array in seen.items()} | {"action": then(want.actions)}
        save_hdf5(folder / f"episode_{e}.hdf5", arrays, {"/": {"sim": True}})
    return Case(folder, wanted)


@case
def aloha_compressed(folder: Path) -> Case:
    """A row is a JPEG padded with zeros, in which red and blue have changed places. `base_action` joins `action`."""
    want = replace(episode(0, 6, 16), rewards=None, states=states(0, 6, 14))
    jpegs = [encoded(frame[..., ::-1]) for frame in want.frames]
    rows = np.array([list(jpeg.ljust(900, b"\0")) for jpeg in jpegs], np.uint8)
    arrays = {"observations/images/cam_high": rows, "observations/qpos": want.states}
    arrays |= {"action": then(want.actions[:, :14]), "base_action": then(want.actions[:, 14:])}
    arrays["compress_len"] = np.array([[len(jpeg) for jpeg in jpegs]], np.float32)
    return Case(save_hdf5(folder / "episode_0.hdf5", arrays, {"/": {"sim": False, "compress": True}}), [want])


def save_maniskill(folder: Path, mode: str, demos: list[dict[str, np.ndarray]]) -> None:
    stem = f"trajectory.{mode}.pd_joint_pos.physx_cpu"
    save_hdf5(folder / f"{stem}.h5", {f"traj_{e}/{k}": v for e, demo in enumerate(demos) for k, v in demo.items()})
    listed = [{"episode_id": e, "elapsed_steps": len(demo["actions"])} for e, demo in enumerate(demos)]
    save_json(folder / f"{stem}.json", {"env_info": {"env_id": "Lift-v1"}, "episodes": listed})
    save_video(folder / "sample.mp4", frames(9, 8, 2))


@case
def maniskill(folder: Path) -> Case:
    """`traj_N` has one more observation than it has actions. The video beside the file is only a preview."""
    wanted = [replace(episode(e, n), terminated=at(-1, n - 1), states=states(e, n, 9)) for e, n in enumerate((6, 5))]
    demos = [
        {"obs/sensor_data/base_camera/rgb": w.frames, "obs/agent/qpos": w.states, "obs/agent/qvel": 0 * w.states}
        | {"actions": w.actions, "rewards": w.rewards, "terminated": w.terminated, "truncated": w.terminated & False}
        for w in wanted
    ]
    save_maniskill(folder, "rgb", demos)
    return Case(folder, wanted)


@case
def maniskill_without_pictures(folder: Path) -> Case:
    """As downloaded, it holds only the simulator's states. The preview must not be trained on in its place."""
    demo = {"actions": actions(0, 5), "terminated": at(-1, 5), "truncated": at(-1, 5, False)}
    save_maniskill(folder, "none", [demo | {"env_states/actors/cube": states(0, 6, 13)}])
    return Case(folder, refusal=Refusal("replay|render"))


def jpeg_rows(pictures: np.ndarray) -> np.ndarray:
    """Rows of unequal length."""
    rows = np.empty(len(pictures), object)
    for t, picture in enumerate(pictures):
        rows[t] = np.frombuffer(encoded(picture) + b"\0" * t, np.uint8)
    return rows


@case
def minari(folder: Path) -> Case:
    """`episode_N` has one more observation than it has actions. Pictures are JPEG rows, in plain RGB."""
    wanted = [replace(episode(e, n), terminated=at(-1, n - 1, e == 0)) for e, n in enumerate((6, 5))]
    arrays = {}
    for e, want in enumerate(wanted):
        steps = {"observations": jpeg_rows(want.frames), "actions": want.actions, "rewards": want.rewards}
        steps |= {"terminations": want.terminated, "truncations": at(-1, len(want.actions), e != 0)}
        arrays |= {f"episode_{e}/{key}": array for key, array in steps.items()}
    save_hdf5(folder / "data/main_data.hdf5", arrays)
    save_json(folder / "data/metadata.json", {"total_episodes": 2, "data_format": "hdf5", "jpeg_encoding": True})
    return Case(folder, wanted)


# LeRobot

FPS, TOP = 10, "observation.images.top"


def lerobot_rows(e: int, want: Episode) -> dict[str, np.ndarray]:
    steps = np.arange(len(want.frames))
    rows = {"action": then(want.actions), "next.reward": then(want.rewards), "observation.state": want.states}
    rows |= {"timestamp": (steps / FPS).astype(np.float32), "frame_index": steps}
    return rows | {"episode_index": 0 * steps + e, "task_index": 0 * steps}


def lerobot_episodes() -> tuple[list[Episode], list[dict[str, np.ndarray]]]:
    wanted = [replace(episode(e, n), states=states(e, n), instruction="stack") for e, n in enumerate((6, 7, 5))]
    return wanted, [lerobot_rows(e, want) for e, want in enumerate(wanted)]


def save_parquet(path: Path, columns: dict[str, np.ndarray]) -> None:
    pq.write_table(pa.table({key: list(rows) if rows.ndim > 1 else rows for key, rows in columns.items()}), made(path))


def features_of(rows: dict[str, np.ndarray], cameras: list[str], size: tuple[int, ...] = (32, 32, 3)) -> dict:
    features = {key: {"dtype": array.dtype.name, "shape": array.shape[1:] or [1]} for key, array in rows.items()}
    return {camera: {"dtype": "video", "shape": size} for camera in cameras} | features


def save_lerobot_v3(
    folder: Path,
    tables: list[dict[str, np.ndarray]],
    videos: list[np.ndarray],
    video_fps: float = FPS,
    files: tuple[int, ...] = (0, 0, 0),
    listed_files: tuple[int, ...] | None = None,
    camera: str = TOP,
    more_views: dict[str, list[np.ndarray]] | None = None,
) -> None:
    """Episode e's rows go into the data file `files[e]`, and the metadata says `listed_files[e]`."""
    starts = np.cumsum([0] + [len(table["timestamp"]) for table in tables])
    times = np.cumsum([0] + [len(video) for video in videos]) / video_fps
    tables = [table | {"index": np.arange(*starts[e : e + 2])} for e, table in enumerate(tables)]
    for file in set(files):
        rows = joined([table for table, own in zip(tables, files, strict=True) if own == file])
        save_parquet(folder / f"data/chunk-000/file-{file:03d}.parquet", rows)
    views = {camera: videos} | (more_views or {})
    for name, view in views.items():
        save_video(folder / f"videos/{name}/chunk-000/file-000.mp4", np.concatenate(view), video_fps)
    zeros = np.zeros(len(tables), int)
    meta = {"episode_index": np.arange(len(tables)), "length": np.diff(starts), "tasks": np.array([["stack"]])[zeros]}
    meta |= {"data/chunk_index": zeros, "data/file_index": np.array(listed_files or files)}
    meta |= {"dataset_from_index": starts[:-1], "dataset_to_index": starts[1:]}
    video = {"chunk_index": zeros, "file_index": zeros, "from_timestamp": times[:-1], "to_timestamp": times[1:]}
    meta |= {f"videos/{name}/{key}": column for name in views for key, column in video.items()}
    save_parquet(folder / "meta/episodes/chunk-000/file-000.parquet", meta)
    save_parquet(folder / "meta/tasks.parquet", {"task_index": zeros[:1], "task": np.array(["stack"])})
    info = {"codebase_version": "v3.0", "fps": FPS, "chunks_size": 1000, "total_episodes": len(tables)}
    info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    save_json(folder / "meta/info.json", info | {"features": features_of(tables[0], list(views), videos[0].shape[1:])})


@case
def lerobot_v3(folder: Path) -> Case:
    """A sound one, of which the next five are variations."""
    wanted, tables = lerobot_episodes()
    save_lerobot_v3(folder, tables, [want.frames for want in wanted])
    return Case(folder, wanted)


@case
def lerobot_dropped_frames(folder: Path) -> Case:
    """Episode 0 has 6 rows and 4 frames. The frames after `to_timestamp` are the next episode's."""
    wanted, tables = lerobot_episodes()
    save_lerobot_v3(folder, tables, [wanted[0].frames[[0, 1, 3, 5]], wanted[1].frames, wanted[2].frames])
    return Case(folder, [Refusal("frames"), *wanted[1:]])


@case
def lerobot_wall_clock(folder: Path) -> Case:
    """The recorder ran slow and wrote the true times. The video still has one frame for each row."""
    wanted, tables = lerobot_episodes()
    slow = [table | {"timestamp": table["timestamp"] * np.float32(1.3)} for table in tables]
    save_lerobot_v3(folder, slow, [want.frames for want in wanted])
    return Case(folder, wanted)


@case
def lerobot_faster_video(folder: Path) -> Case:
    """The video has three frames for each row. A row's frame is the one at its time, by the video's own clock."""
    wanted, tables = lerobot_episodes()
    videos = [want.frames.repeat(3, axis=0) for want in wanted]
    for video in videos:
        video[np.arange(len(video)) % 3 > 0, ..., 2] = 130
    save_lerobot_v3(folder, tables, videos, video_fps=3 * FPS)
    return Case(folder, wanted)


@case
def lerobot_stale_file_index(folder: Path) -> Case:
    """The first episode of a data file is listed under the file before. Its rows are found by `episode_index`."""
    wanted, tables = lerobot_episodes()
    save_lerobot_v3(folder, tables, [want.frames for want in wanted], files=(0, 1, 1), listed_files=(0, 0, 1))
    return Case(folder, wanted)


@case
def lerobot_split_actions(folder: Path) -> Case:
    """With no `action`, the `action.*` features are joined in the order of `info.json`."""
    wanted, tables = lerobot_episodes()
    for table in tables:
        whole = table.pop("action")
        table |= {"action.right": whole[:, :2], "action.left": whole[:, 2]}
    save_lerobot_v3(folder, tables, [want.frames for want in wanted])
    return Case(folder, wanted)


@case
def lerobot_groot(folder: Path) -> Case:
    """GR00T's v2.0 has no `frame_index`, and may list a camera that has no files."""
    wanted, tables = lerobot_episodes()
    start = 0
    for e, (want, table) in enumerate(zip(wanted, tables, strict=True)):
        steps = table.pop("frame_index")
        table |= {"index": start + steps, "next.done": at(-1, len(steps))}
        table |= {"timestamp": steps / FPS, "annotation.human.action.task_description": 0 * steps}
        save_parquet(folder / f"data/chunk-000/episode_{e:06d}.parquet", table)
        save_video(folder / f"videos/chunk-000/{TOP}/episode_{e:06d}.mp4", want.frames)
        start += len(steps)
    listed = [{"episode_index": e, "tasks": ["stack"], "length": len(w.frames)} for e, w in enumerate(wanted)]
    save_json(folder / "meta/episodes.jsonl", listed)
    save_json(folder / "meta/tasks.jsonl", [{"task_index": 0, "task": "stack"}])
    save_json(folder / "meta/modality.json", {"video": {"top": {"original_key": TOP}}})
    info = {"codebase_version": "v2.0", "fps": float(FPS), "chunks_size": 1000, "total_episodes": 3}
    info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    save_json(folder / "meta/info.json", info | {"features": features_of(tables[0], ["observation.images.full", TOP])})
    return Case(folder, wanted)


# Videos with their actions in another file


@case
def video_beside_npz(folder: Path) -> Case:
    """An .npz without pictures is the action table of the video with its name."""
    wanted = [episode(e, n) for e, n in enumerate((6, 5))]
    for e, want in enumerate(wanted):
        save_video(folder / f"run{e}.mp4", want.frames)
        np.savez(folder / f"run{e}.npz", actions=want.actions, rewards=want.rewards)
    return Case(folder, wanted)


@case
def blank_row_in_actions(folder: Path) -> Case:
    """6 frames fit this table with its blank row and without. Dropping it would move the later actions up by one."""
    save_video(folder / "run.mp4", frames(0, 6))
    lines = ["action_0,action_1,action_2", *(",".join(map(str, row)) for row in actions(0, 6))]
    lines[3] = ",,"
    (folder / "actions.csv").write_text("\n".join(lines) + "\n")
    return Case(folder, refusal=Refusal(r"line 4\b"))


def padded(arrays: list[np.ndarray], length: int) -> np.ndarray:
    return np.stack([np.pad(array, ((0, length - len(array)), (0, 0))) for array in arrays])


@case
def dino_wm_videos(folder: Path) -> Case:
    """PushT: one padded tensor holds all the actions. The videos give the lengths, so the pickle isn't needed."""
    wanted = [replace(episode(e, n, 2), rewards=None) for e, n in enumerate((6, 4, 5))]
    for e, want in enumerate(wanted):
        save_video(folder / f"obses/episode_{e:03d}.mp4", want.frames)
    moves = padded([then(want.actions) for want in wanted], 6)
    save_tensor(folder / "rel_actions.pth", moves)
    save_tensor(folder / "abs_actions.pth", moves + 50)
    save_tensor(folder / "states.pth", padded([states(e, len(w.frames), 5) for e, w in enumerate(wanted)], 6))
    (folder / "seq_lengths.pkl").write_bytes(pickle.dumps([len(want.frames) for want in wanted]))
    return Case(folder, wanted)


@case
def dino_wm_tensors(folder: Path) -> Case:
    """PointMaze: the frames are tensors too, and `seq_lengths.pth` says how many of them count."""
    wanted = [replace(episode(e, n, 2), rewards=None, states=states(e, n)) for e, n in enumerate((6, 4))]
    for e in range(2):
        save_tensor(folder / f"obses/episode_{e:03d}.pth", frames(e, 6))
    save_tensor(folder / "actions.pth", padded([then(want.actions) for want in wanted], 6))
    save_tensor(folder / "states.pth", padded([want.states for want in wanted], 6))
    save_tensor(folder / "seq_lengths.pth", np.array([6, 4], np.int64))
    return Case(folder, wanted)


@case
def ctrl_world(folder: Path) -> Case:
    """An annotation is one episode, and its videos are cameras. A step's action is the pose that it reaches."""
    wanted = []
    for e, (split, count) in enumerate((("train", 6), ("train", 4), ("val", 5))):
        poses, videos = states(e, count, 7), [f"videos/{split}/{e}/{view}.mp4" for view in range(3)]
        for view, video in enumerate(videos):
            save_video(folder / video, frames(e, count, view), fps=5)
        note = {"texts": ["wipe"], "episode_id": e, "success": 1, "video_length": count, "states": poses.tolist()}
        note["action.cartesian_position"] = actions(e, 3 * count - 2, 6).tolist()  # at three times the video's rate
        save_json(folder / f"annotation/{split}/{e}.json", note | {"videos": [{"video_path": v} for v in videos]})
        wanted.append(Episode(frames(e, count, 1), poses[1:], None, states=poses, instruction="wipe"))
    return Case(folder, wanted, "1", held_out=[2])


# RLDS


def varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def proto_field(number: int, content: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(content)) + content


def example(features: dict[str, np.ndarray | list[bytes]]) -> bytes:
    """A `tf.train.Example`: a map from names to flat lists of bytes (field 1), floats (2) or integers (3)."""
    entries = b""
    for name, values in features.items():
        if isinstance(values, list):
            feature = proto_field(1, b"".join(proto_field(1, value) for value in values))
        elif values.dtype.kind == "f":
            feature = proto_field(2, proto_field(1, values.astype("<f4").tobytes()))
        else:
            feature = proto_field(3, proto_field(1, b"".join(varint(int(value)) for value in values.ravel())))
        entries += proto_field(1, proto_field(1, name.encode()) + proto_field(2, feature))
    return proto_field(1, entries)


def masked_crc(content: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def tfds_feature(value: dict | np.ndarray | list[bytes]) -> dict:
    """The entry in `features.json` of a field of the steps."""
    if isinstance(value, dict):
        kind, body = "features_dict.FeaturesDict", {"featuresDict": {"features": {}}}
        body["featuresDict"]["features"] = {key: tfds_feature(item) for key, item in value.items()}
    elif isinstance(value, np.ndarray):
        shape = {"dimensions": list(map(str, value.shape[1:]))} if value.ndim > 1 else {}
        kind, body = (
            "tensor_feature.Tensor",
            {"tensor": {"shape": shape, "dtype": value.dtype.name, "encoding": "none"}},
        )
    elif value[0].startswith(b"\x89PNG"):
        shape = {"dimensions": ["32", "32", "3"]}
        kind, body = "image_feature.Image", {"image": {"shape": shape, "dtype": "uint8", "encodingFormat": "png"}}
    else:
        kind, body = "text_feature.Text", {"text": {}}
    return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", **body}


def flattened(tree: dict, prefix: str) -> dict:
    flat = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}/{key}") if isinstance(value, dict) else {f"{prefix}/{key}": value}
    return flat


def save_rlds(folder: Path, splits: dict[str, list[dict]]) -> None:
    """One shard a split, and one record an episode."""
    for split, episodes in splits.items():
        with made(folder / f"toy-{split}.tfrecord-00000-of-00001").open("wb") as file:
            for record in (example(flattened(steps, "steps")) for steps in episodes):
                length = struct.pack("<Q", len(record))
                file.write(length + masked_crc(length) + record + masked_crc(record))
    features = tfds_feature({})
    features["featuresDict"]["features"]["steps"] = {
        "pythonClassName": "tensorflow_datasets.core.features.dataset_feature.Dataset",
        "sequence": {"feature": tfds_feature(splits["train"][0]), "length": "-1"},
    }
    save_json(folder / "features.json", features)
    listed = [{"name": split, "shardLengths": [str(len(episodes))]} for split, episodes in splits.items()]
    info = {"name": "toy", "version": "1.0.0", "fileFormat": "tfrecord", "splits": listed}
    save_json(folder / "dataset_info.json", info)


def rlds_steps(want: Episode) -> dict:
    count = len(want.frames)
    steps = {"observation": {"image": [encoded(frame, "PNG") for frame in want.frames], "state": want.states}}
    steps |= {"action": then(want.actions), "reward": then(want.rewards), "language_instruction": [b"sort"] * count}
    return steps | {"is_first": at(0, count), "is_last": at(-1, count), "is_terminal": after(False, want.terminated)}


@case
def rlds(folder: Path) -> Case:
    """A record is an episode, with each field's steps in one flat list. The last step has only its observation."""
    wanted = [
        replace(episode(e, n), terminated=at(-1, n - 1, e != 1), states=states(e, n), instruction="sort")
        for e, n in enumerate((6, 4, 5))
    ]
    steps = [rlds_steps(want) for want in wanted]
    save_rlds(folder / "toy/1.0.0", {"train": steps[:2], "val": steps[2:]})
    return Case(folder, wanted, held_out=[2])


@case
def rlds_action_in_parts(folder: Path) -> Case:
    """RT-1's action is a dictionary. Its parts are joined in the order of their names, but for `terminate_episode`."""
    want = replace(episode(0, 6, 4), terminated=at(-1, 5), states=states(0, 6), instruction="sort")
    whole, stop = then(want.actions), np.ones((6, 3), np.int32)
    parts = {"world_vector": whole[:, 1:], "terminate_episode": stop, "gripper_closedness_action": whole[:, :1]}
    save_rlds(folder, {"train": [rlds_steps(want) | {"action": parts}]})
    return Case(folder, [want])


# Zarr


def blosc_lz4(chunk: np.ndarray) -> bytes:
    """A Blosc frame of one unshuffled block: a header, the block's offset, its size, and the block."""
    raw = chunk.tobytes()
    block = min(raw, pa.compress(raw, "lz4_raw", asbytes=True), key=len)
    header = struct.pack("<4B3I", 2, 1, 0x30, chunk.itemsize, len(raw), len(raw), 24 + len(block))
    return header + struct.pack("<2I", 20, len(block)) + block


def zarr_files(arrays: dict[str, np.ndarray], rows: int, compressor: dict, pack: Callable) -> dict[str, bytes]:
    """Zarr version 2, in chunks of so many rows. The last chunk is padded."""
    files = {f"{group}.zgroup": b'{"zarr_format": 2}' for group in ("", "data/", "meta/")}
    for name, array in arrays.items():
        header = {"zarr_format": 2, "shape": array.shape, "chunks": (rows, *array.shape[1:]), "dtype": array.dtype.str}
        header |= {"compressor": compressor, "fill_value": 0, "filters": None, "order": "C"}
        files[f"{name}/.zarray"] = json.dumps(header).encode()
        array = np.concatenate([array, np.zeros((-len(array) % rows, *array.shape[1:]), array.dtype)])
        for number, chunk in enumerate(np.split(array, len(array) // rows)):
            files[f"{name}/{number}" + ".0" * (array.ndim - 1)] = pack(chunk)
    return files


LZ4 = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0, "blocksize": 0}


@case
def diffusion_policy_zarr(folder: Path) -> Case:
    """Episodes end to end, and `meta/episode_ends` has the row after each. PushT's pixels are floats in 0..255."""
    wanted = [replace(episode(e, n, 2), rewards=None, states=states(e, n, 5)) for e, n in enumerate((6, 4, 5))]
    rows = [{"data/img": w.frames.astype("f4"), "data/action": then(w.actions), "data/state": w.states} for w in wanted]
    arrays = joined(rows) | {"data/keypoint": np.ones((15, 9, 2), "f4"), "meta/episode_ends": np.array([6, 10, 15])}
    for name, content in zarr_files(arrays, 4, LZ4, blosc_lz4).items():
        made(folder / "replay.zarr" / name).write_bytes(content)
    return Case(folder / "replay.zarr", wanted)


@case
def umi_zarr_zip(folder: Path) -> Case:
    """UMI zips the same layout, and has poses but no `action`. Its real frames are JPEG XL, which these are not."""
    wanted = [Episode(frames(e, n), None, None, states=states(e, n, 7)) for e, n in enumerate((6, 4))]
    parts = {"eef_pos": slice(3), "eef_rot_axis_angle": slice(3, 6), "gripper_width": slice(6, 7)}
    rows = [
        {"data/camera0_rgb": w.frames} | {f"data/robot0_{k}": w.states[:, c] for k, c in parts.items()} for w in wanted
    ]
    with zipfile.ZipFile(folder / "dataset.zarr.zip", "w") as archive:
        for item in zarr_files(joined(rows) | {"meta/episode_ends": np.array([6, 10])}, 4, LZ4, blosc_lz4).items():
            archive.writestr(*item)
    return Case(folder / "dataset.zarr.zip", wanted)


# Chat files


def messages(*texts: str) -> list[dict]:
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def spoken(*texts: str) -> list[dict]:
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


@case
def chat_videos_key(folder: Path) -> Case:
    """`videos` lists video files, and `<video>` marks each one's turn."""
    save_video(folder / "clip.mp4", frames(0, 4))
    record = {"messages": messages("<video>What changes?", "The green."), "videos": ["clip.mp4"]}
    want = Conversation([Turn("What changes?", "The green.", (frames(0, 4),))])
    return Case(save_json(folder / "chat.jsonl", [record]), conversations=[want])


@case
def chat_mark_without_picture(folder: Path) -> Case:
    """The picture is under a key that no reader knows. Training on would teach the model to answer blind."""
    save_picture(folder / "0.png", 0)
    record = {"messages": messages("<image>\nWhich colour?", "Blue."), "photo": "0.png"}
    return Case(save_json(folder / "chat.jsonl", [record]), refusal=Refusal("line 1.*(picture|image)"))


@case
def chat_mark_in_an_answer(folder: Path) -> Case:
    """In an answer a mark is only text."""
    texts = "Which tag plays a film?", "Use <video>, and in SVG <image> for a still."
    path = save_json(folder / "chat.jsonl", [{"messages": messages(*texts)}])
    return Case(path, conversations=[Conversation([Turn(*texts)])])


@case
def chat_weight_zero(folder: Path) -> Case:
    """An answer with `"weight": 0` is context. It carries no loss."""
    said = messages("Two and two?", "Five.", "Try again.", "Four.")
    said[1]["weight"], said[3]["weight"] = 0, 1
    want = Conversation([Turn("Two and two?", "Five.", trained=False), Turn("Try again.", "Four.")])
    return Case(save_json(folder / "chat.jsonl", [{"messages": said}]), conversations=[want])


@case
def sharegpt(folder: Path) -> Case:
    """One JSON list. The turns are under `conversations`, with `from` and `value`."""
    said = [{"from": "system", "value": "Be brief."}, *spoken("Up?", "Down.", "Left?", "Right.")]
    want = Conversation([Turn("Up?", "Down."), Turn("Left?", "Right.")], "Be brief.")
    return Case(save_json(folder / "chat.json", [{"id": "a", "conversations": said}]), conversations=[want])


@case
def llava(folder: Path) -> Case:
    """ShareGPT with an `image`, marked before or after the question. Some records have none."""
    pictures = [save_picture(folder / f"pictures/{e}.png", e) for e in range(2)]
    records = [
        {"id": 0, "image": "pictures/0.png", "conversations": spoken("<image>\nColour?", "Blue.", "Sure?", "Yes.")},
        {"id": 1, "image": "pictures/1.png", "conversations": spoken("Shape?\n<image>", "Square.")},
        {"id": 2, "conversations": spoken("Ready?", "Yes.")},
    ]
    turns = (
        [Turn("Colour?", "Blue.", (pictures[0],)), Turn("Sure?", "Yes.")],
        [Turn("Shape?", "Square.", (pictures[1],))],
    )
    wanted = [*map(Conversation, turns), Conversation([Turn("Ready?", "Yes.")])]
    return Case(save_json(folder / "chat.json", records), conversations=wanted)


@case
def alpaca(folder: Path) -> Case:
    """The question is `instruction`, then `input` on a new line if there is one. `history` has earlier turns."""
    records = [
        {"instruction": "Add them.", "input": "2, 3", "output": "5"},
        {"instruction": "Next?", "input": "", "output": "2", "system": "Count.", "history": [["First?", "1"]]},
    ]
    wanted = [
        Conversation([Turn("Add them.\n2, 3", "5")]),
        Conversation([Turn("First?", "1"), Turn("Next?", "2")], "Count."),
    ]
    return Case(save_json(folder / "chat.json", records), conversations=wanted)


# Captioned pictures


@case
def captions_in_text_files(folder: Path) -> Case:
    """NAME.txt is the caption of NAME.png. The file's name is then no prompt."""
    texts = ["a blue tile", "a paler tile, seen from above"]
    for e, text in enumerate(texts):
        (folder / f"{e:04d}.txt").write_text(text + "\n")
    return Case(folder, captions=[(save_picture(folder / f"{e:04d}.png", e)[0], text) for e, text in enumerate(texts)])


def captions_table(folder: Path, separator: str, texts: list[str]) -> Case:
    rows = [("file_name", "text"), *((f"{e}.png", text) for e, text in enumerate(texts))]
    (folder / "metadata.csv").write_text("".join(separator.join(row) + "\n" for row in rows))
    return Case(folder, captions=[(save_picture(folder / f"{e}.png", e)[0], text) for e, text in enumerate(texts)])


@case
def captions_parted_by_semicolons(folder: Path) -> Case:
    """The header shows the separator. The commas are the captions' own."""
    return captions_table(folder, ";", ["a tile, blue", "a tile, paler, flat", "a tile, violet"])


@case
def captions_holding_semicolons(folder: Path) -> Case:
    """The header shows the separator. The semicolons are the captions' own."""
    return captions_table(folder, ",", ["tile; blue", "tile; paler", "tile; violet"])


def write(name: str, root: Path) -> Case:
    (root / name).mkdir(parents=True)
    return CASES[name](root / name)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: python tests/field_cases.py FOLDER")
    for name in CASES:
        print(f"{write(name, Path(sys.argv[1])).path}: {CASES[name].__doc__}")


if __name__ == "__main__":
    main()
