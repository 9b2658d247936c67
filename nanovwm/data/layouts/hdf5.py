"""Read the HDF5 files of robomimic, LIBERO, ALOHA, ManiSkill and Minari. The names of a file's groups tell which.

Frames are stored raw, or as one JPEG file in each row.

Shapes: T frames.
"""

import io
import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...formats.pictures import read_picture
from ...messages import InputError, import_extra
from ..episodes import (
    ACTION_KEYS,
    MAX_BYTES,
    MAX_FRAMES,
    REWARD_KEYS,
    Entry,
    Stored,
    check_array,
    choose_camera,
    find_key,
    natural_sort_key,
    parts_of_robots,
)
from ..frame_arrays import as_rgb, is_pictures

SUFFIXES = (".hdf5", ".h5")
JPEG_SIGNATURE = b"\xff\xd8"
ALOHA = "ALOHA HDF5"
ALOHA_IMAGES = "observations/images"
ALOHA_PREVIEWS = ("_video", "_qpos")  # its scripts draw episode_0_video.mp4 and episode_0_qpos.png beside a file
MANISKILL = "ManiSkill HDF5"
MANISKILL_STATE = "agent/qpos"
ROBOT_PARTS = ("eef_pos", "eef_quat", "gripper_qpos")  # robomimic's `states`, beside `obs`, is the simulator's
LIBERO_STATE = ("ee_states", "gripper_states")
Read = Callable[[Any, str, str | None], Stored]  # from a file, the name of an episode in it, and a camera


def list_episodes(path: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each episode of an HDF5 file."""

    def entry(layout: str, read: Read, name: str, held_out: bool | None = None) -> Entry:
        return Entry(path, layout, (path,), partial(_open_episode, path, read, name, camera), name, held_out)

    with open_file(path) as file:
        data = _find_member(file, "data")
        demos = [name for name in data if _is_group(data.get(name))] if _is_group(data) else []
        if demos:
            layout = "LIBERO HDF5" if _is_libero(data) else "robomimic HDF5"
            held_out = _robomimic_split(file, len(demos))
            return [entry(layout, _read_robomimic, name, held_out.get(name)) for name in demos]
        if _is_group(file.get(ALOHA_IMAGES)):
            return [entry(ALOHA, _read_aloha, name="")]
        for prefix, layout, read in (("traj", MANISKILL, _read_maniskill), ("episode", "Minari HDF5", _read_minari)):
            names = [name for name in file if re.fullmatch(rf"{prefix}_\d+", name)]
            if names:
                return [entry(layout, read, name) for name in names]
        known = "data/demo_N (robomimic), observations/images (ALOHA), traj_N (ManiSkill) or episode_N (Minari)"
        raise InputError(f"has no groups {known}. It holds {', '.join(file) or 'nothing':.200}.")


def _open_episode(path: Path, read: Read, name: str, camera: str | None) -> Stored:
    with open_file(path) as file:
        return read(file, name, camera)


def _read_robomimic(file: Any, name: str, camera: str | None) -> Stored:
    """Read a demo of robomimic or LIBERO.

    data/demo_N/obs/CAMERA    frames, and beside them the parts of the robot's state
    data/demo_N/next_obs      optional: the same after each action, so its last row ends the last step
    data/demo_N/actions       one row per frame, as in rewards and dones

    robomimic records each frame before its row's action, and LIBERO after it. Copies of LIBERO that were replayed with
    OpenVLA's script have its keys and robomimic's order. So only the attributes of `data` tell the two apart.
    """
    data = _find_member(file, "data")
    demo = data[name]
    observations = _find_member(demo, "obs", "observation", "observations") or {}
    arrays = {key: array for key, array in observations.items() if hasattr(array, "shape")}
    cameras = [key for key, array in arrays.items() if _is_camera(array)]
    if not cameras:
        raise InputError("has no pictures under obs/. If it holds only states, render them first.")
    camera = choose_camera(cameras, camera)

    actions = _load_optional(demo, *ACTION_KEYS)
    rewards = _load_optional(demo, *REWARD_KEYS)
    stored = Stored(_load_frames(arrays[camera]), actions, rewards, camera, upside_down=_is_upside_down(data))

    state_keys = parts_of_robots(arrays, ROBOT_PARTS)
    first_robot = [f"robot0_{part}" for part in ROBOT_PARTS]
    if all(key in arrays for key in LIBERO_STATE):
        state_keys = first_robot = list(LIBERO_STATE)
    formerly = {}
    if all(key in arrays for key in first_robot):
        states = _load_joined({key: arrays[key] for key in state_keys})
        stored = stored._replace(states=states, state_names=" ".join(state_keys))
        formerly["states"] = _load_joined({key: arrays[key] for key in first_robot})
    if not _is_libero(data):
        stored = stored._replace(terminated=_successes(demo, rewards), formerly=formerly | {"terminated": None})
        return _with_last_step(stored, _arrays_under(_find_member(demo, "next_obs")), len(arrays[camera]))

    instruction = json.loads(data.attrs.get("problem_info", "{}")).get("language_instruction")
    if instruction is not None:
        instruction = "".join(instruction).strip('"')  # some files have it in quotes, or as a list of pieces
    terminated = _load_optional(demo, "dones")
    return stored._replace(alignment="led_to", terminated=terminated, instruction=instruction, formerly=formerly)


def _successes(demo: Any, rewards: np.ndarray | None) -> np.ndarray | None:
    """Return where a demo's task is done, if it ever is. `dones` may only mark the last row, but success pays 1."""
    dones = _load_optional(demo, "dones")
    if dones is None or rewards is None or dones.shape != rewards.shape:
        return None
    successes = (dones != 0) & (rewards == 1)
    return successes if successes.any() else None


def _with_last_step(stored: Stored, next_obs: dict[str, Any], rows: int) -> Stored:
    """Return a demo of so many `rows` with the frame and the state after its last action, if `next_obs` has them."""
    assert stored.camera
    keys = stored.state_names.split()
    has_all = all(key in next_obs and len(next_obs[key]) == rows for key in (stored.camera, *keys))
    if not has_all or stored.actions is None or len(stored.actions) != rows:
        return stored
    last_frames = np.concatenate(list(_load_frames(next_obs[stored.camera], slice(-2, None))))  # two show a stack
    stored = stored._replace(final_frame=as_rgb(last_frames)[-1:])
    if stored.states is None:
        return stored
    next_states = _load_joined({key: next_obs[key] for key in keys})
    return stored._replace(states=np.concatenate([stored.states, next_states[-1:]]))


def _is_upside_down(data: Any) -> bool:
    """Return whether robosuite kept OpenGL's order of rows, which is from the bottom up."""
    return data.attrs.get("macros_image_convention") in ("opengl", b"opengl")


def _is_libero(data: Any) -> bool:
    return "bddl_file_name" in data.attrs or "problem_info" in data.attrs


def _robomimic_split(file: Any, demos: int) -> dict[str, bool]:
    """Return whether each demo is held out, for those that the optional mask/train and mask/valid name."""
    held_out = {}
    for split in ("train", "valid"):
        mask = _find_member(_find_member(file, "mask"), split)
        if mask is not None and len(mask) > 0:
            for name in mask.asstr()[:demos]:  # the slice bounds what a damaged file can make us load
                held_out[name] = split == "valid"
    return held_out


def _read_aloha(file: Any, name: str, camera: str | None) -> Stored:
    """Read a file of ALOHA or ACT, which is one episode and so has no `name`.

    observations/images/CAMERA    frames
    observations/qpos             the state
    action, base_action           one row per frame; only the mobile robot has a base
    """
    cameras = {key: array for key, array in _arrays_under(file[ALOHA_IMAGES]).items() if _is_camera(array)}
    if not cameras:
        raise InputError(f"has no pictures under {ALOHA_IMAGES}")
    camera = choose_camera(list(cameras), camera)
    frames = _load_frames(cameras[camera])
    notes: tuple[str, ...] = ()
    if _is_jpeg_rows(cameras[camera]):
        frames = (frame[..., ::-1] for frame in frames)  # OpenCV encoded RGB as if it were BGR
        if not file.attrs.get("compress"):
            notes = ("red and blue are swapped as in ALOHA's JPEGs, though the attribute compress isn't set",)

    if "action" not in file:
        raise InputError("has no action, which ALOHA always stores")
    parts = {key: file[key] for key in ("action", "base_action") if key in file}
    return Stored(
        frames,
        _load_joined(parts),
        camera=camera,
        action_names=" ".join(parts),
        states=_load_optional(file["observations"], "qpos"),
        state_names="qpos",
        notes=notes,
    )


def _read_maniskill(file: Any, name: str, camera: str | None) -> Stored:
    """Read a demo of ManiSkill. It may go on after `terminated` turns true, and is not cut there.

    traj_N/obs/sensor_data/CAMERA/rgb         T frames
    traj_N/obs/agent/qpos                     T states
    traj_N/actions, rewards, terminated       T - 1 rows
    """
    observations = _arrays_under(file[name].get("obs"))
    cameras = {key.split("/")[-2]: array for key, array in observations.items() if key.endswith("/rgb")}
    if not cameras:
        raise InputError(
            "has no pictures, as is usual for a download. Replay it with"
            " `python -m mani_skill.trajectory.replay_trajectory --obs-mode rgb --save-traj`."
        )
    stored = _read_steps(file[name], cameras, camera, "terminated")
    if MANISKILL_STATE not in observations:
        return stored
    return stored._replace(states=load_array(observations[MANISKILL_STATE]), state_names=MANISKILL_STATE)


def _read_minari(file: Any, name: str, camera: str | None) -> Stored:
    """Read an episode of Minari's data/main_data.hdf5. A dictionary or tuple of spaces is a group of arrays.

    episode_N/observations                        T rows
    episode_N/actions, rewards, terminations      T - 1 rows
    """
    observations = _arrays_under(file[name].get("observations"))
    cameras = {key.replace("/", "."): array for key, array in observations.items() if _is_camera(array)}
    if not cameras:
        raise InputError("has no pictures among its observations. If it holds only states, render them first.")
    return _read_steps(file[name], cameras, camera, "terminations")


def _read_steps(episode: Any, cameras: dict[str, Any], camera: str | None, terminated_key: str) -> Stored:
    """Read one of the `cameras`, and the rest of an episode whose format has exactly one row per step."""
    camera = choose_camera(list(cameras), camera)
    T = len(cameras[camera])
    parts = _arrays_under(_find_member(episode, "actions"))
    if not parts:
        raise InputError("has no actions, which its format always stores")
    actions = _load_joined(parts)
    if len(actions) != T - 1:
        raise InputError(f"has {len(actions)} rows of actions, but {T} frames need {T - 1}")
    return Stored(
        _load_frames(cameras[camera]),
        actions,
        _load_optional(episode, "rewards"),
        camera,
        action_names=" ".join(parts) if len(parts) > 1 else "",
        terminated=_load_optional(episode, terminated_key),
    )


# Finding and loading arrays


def open_file(path: Path) -> Any:
    h5py = import_extra("h5py", "h5py", f"reading {path}")
    try:
        return h5py.File(path, "r", locking=False)  # network file systems may have no locks
    except OSError as error:
        if "locking" not in str(error):
            raise
    return h5py.File(path, "r")  # this process has the file open already, and HDF5 insists on the same setting


def _is_group(member: Any) -> bool:
    return hasattr(member, "keys")


def _find_member(group: Any, *names: str) -> Any:
    """Return the member of an HDF5 group that has one of `names`. Return None if it has none, or is not a group."""
    if not _is_group(group):
        return None
    key = find_key(group, names)
    if key is None:
        return None
    return group[key]


def load_array(array: Any, rows: Any = ()) -> np.ndarray:
    """Check an HDF5 dataset's type and size, then load all of it, or a slice of its `rows`."""
    check_array(array.name, array.shape, array.dtype)
    return read_rows(array, rows)


def read_rows(array: Any, rows: Any) -> Any:
    """Return `array[rows]`. Filters such as Zstandard and Blosc are in hdf5plugin, which registers them on import."""
    h5py = import_extra("h5py", "h5py", "reading HDF5")
    creation = array.id.get_create_plist()
    for index in range(creation.get_nfilters()):
        number = creation.get_filter(index)[0]
        if not h5py.h5z.filter_avail(number):
            import_extra("hdf5plugin", "hdf5plugin", f"the compression filter {number} of {array.name}")
    return array[rows]


def _load_optional(group: Any, *names: str) -> np.ndarray | None:
    """Load the member that has one of `names`, if there is one."""
    member = _find_member(group, *names)
    if member is None:
        return None
    return load_array(member)


def _arrays_under(member: Any) -> dict[str, Any]:
    """Return the arrays at any depth of a group, by their paths in it. An array itself is returned under its name."""
    if member is None:
        return {}
    if not _is_group(member):
        return {member.name.rpartition("/")[2]: member}
    paths: list[str] = []
    member.visit(paths.append)
    paths.sort(key=natural_sort_key)
    return {path: member[path] for path in paths if not _is_group(member[path])}


def _load_joined(arrays: dict[str, Any]) -> np.ndarray:
    """Load arrays of shape [T] or [T, columns], and return them side by side."""
    loaded = [load_array(array) for array in arrays.values()]
    if any(array.ndim not in (1, 2) or len(array) != len(loaded[0]) for array in loaded):
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise InputError(f"needs one row per step in each of {shapes:.200}")
    return np.column_stack(loaded)


def _is_jpeg_rows(array: Any) -> bool:
    """Return whether each row is one JPEG file: uint8 [T, L] padded with zeros, or [T] strings or varying rows."""
    is_padded = array.ndim == 2 and array.dtype == np.uint8
    is_varying = array.ndim == 1 and (array.dtype.kind == "S" or (array.dtype.metadata or {}).get("vlen") == np.uint8)
    if not (is_padded or is_varying) or array.size == 0:
        return False
    start = read_rows(array, (0, slice(2)) if is_padded else 0)[:2]
    return bytes(start) == JPEG_SIGNATURE


def _is_camera(array: Any) -> bool:
    return array.shape is not None and (is_pictures(array.shape, array.dtype) or _is_jpeg_rows(array))


def _load_frames(array: Any, rows: slice = slice(None)) -> Iterable[np.ndarray]:
    """Return a camera's frames in chunks. JPEG rows are decoded as they are iterated over."""
    if not _is_jpeg_rows(array):
        return [load_array(array, rows)]
    if len(array) > MAX_FRAMES or array.nbytes > MAX_BYTES:
        raise InputError(f"{array.name} is over the limit of {MAX_FRAMES:,} frames or {MAX_BYTES >> 30} GiB")
    return (read_picture(io.BytesIO(bytes(row)))[None] for row in read_rows(array, rows))
