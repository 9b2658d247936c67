"""Data sets of four episodes that only their format's rules read right, and that older rules read in another way.

Each function writes into `folder`, and returns the right episodes.
"""

import json
from dataclasses import replace

import numpy as np
import zarr
from PIL import Image

import field_cases as cases
from field_cases import after, at, episode, joined, states, then

T = 6
PLAIN = [episode(e, T) for e in range(4)]
ONLY_AT_THE_END = 1.0 * at(-1, T - 1)
WRITERS = {}


def writer(write):
    WRITERS[write.__name__] = write
    return write


def save_minari(folder, observations):
    arrays = {}
    for e, (want, seen) in enumerate(zip(PLAIN, observations, strict=True)):
        steps = {"observations": seen, "actions": want.actions, "rewards": want.rewards}
        arrays |= {f"episode_{e}/{key}": rows for key, rows in steps.items()}
    cases.save_hdf5(folder / "main_data.hdf5", arrays)


def grey_stacks(folder, depth):
    greys = [want.frames[..., 1] + e for e, want in enumerate(PLAIN)]
    times = (np.arange(T)[:, None] + np.arange(1 - depth, 1)).clip(min=0)
    save_minari(folder, [grey[times] for grey in greys])
    return [replace(want, frames=np.stack([grey] * 3, axis=3)) for want, grey in zip(PLAIN, greys, strict=True)]


@writer
def three_grey_frames(folder):
    return grey_stacks(folder, 3)


@writer
def powderworld(folder):
    pending = np.zeros_like(PLAIN[0].frames)
    pending[1::3] = 200
    rows = [
        {"observations": np.concatenate([w.frames, pending], 3), "actions": then(w.actions), "terminals": at(-1, T)}
        for w in PLAIN
    ]
    np.savez(cases.made(folder / "play.npz"), **joined(rows))
    return [replace(want, rewards=None) for want in PLAIN]


@writer
def ogbench_masks(folder):
    wanted = [replace(want, terminated=at(-1, T - 1, e == 1)) for e, want in enumerate(PLAIN)]
    rows = [
        {"observations": w.frames[:-1], "next_observations": w.frames[1:], "actions": w.actions, "rewards": w.rewards}
        | {"terminals": at(-1, T - 1), "masks": 1.0 - w.terminated}
        for w in wanted
    ]
    np.savez(cases.made(folder / "task.npz"), **joined(rows))
    return wanted


@writer
def rlds_steps_that_begin_at_rest(folder):
    """Alone, all but the second file would be DreamerV2's."""
    wanted = [replace(w, actions=w.actions * ~at(0, T - 1, e != 1)[:, None]) for e, w in enumerate(PLAIN)]
    for e, want in enumerate(wanted):
        flags = {"is_first": at(0, T), "is_last": at(-1, T), "is_terminal": at(-1, T)}
        rows = {"image": want.frames, "action": then(want.actions), "reward": then(want.rewards)}
        np.savez(cases.made(folder / f"{e}.npz"), **rows, **flags)
    return wanted


@writer
def gripper_in_a_table(folder):
    for e, want in enumerate(PLAIN):
        for t, frame in enumerate(want.frames):
            Image.fromarray(frame).save(cases.made(folder / f"run{e}/{t}.png"))
        lines = ["action_x,action_y,Gripper,reward,done,truncated"]
        for t, action in enumerate(then(want.actions)):
            is_last = t == T - 1
            lines.append(",".join(map(str, [*action, int(is_last), is_last, is_last and e == 0])))
        (folder / f"run{e}.csv").write_text("\n".join(lines))
    return [replace(w, rewards=ONLY_AT_THE_END, terminated=at(-1, T - 1, e > 0)) for e, w in enumerate(PLAIN)]


@writer
def lerobot_last_row(folder):
    """All are done in their last row, but the first by its time limit. Only each row's task_index names the task."""
    wanted = [
        replace(w, rewards=ONLY_AT_THE_END * (e > 0), terminated=at(-1, T - 1, e > 0), states=states(e, T))
        for e, w in enumerate(PLAIN)
    ]
    tables = [
        cases.lerobot_rows(e, want)
        | {"next.reward": 1.0 * at(-1, T, e > 0), "next.success": at(-1, T, e > 0), "next.done": at(-1, T)}
        for e, want in enumerate(wanted)
    ]
    cases.save_lerobot_v3(folder, tables, [want.frames for want in wanted], files=(0,) * 4)
    listing = folder / "meta/episodes/chunk-000/file-000.parquet"
    cases.pq.write_table(cases.pq.read_table(listing).drop_columns("tasks"), listing)
    return [replace(want, instruction="stack") for want in wanted]


@writer
def rlds_last_row(folder):
    wanted = [
        replace(w, rewards=ONLY_AT_THE_END, terminated=at(-1, T - 1), states=states(e, T)) for e, w in enumerate(PLAIN)
    ]
    cases.save_rlds(folder, {"train": [cases.rlds_steps(want) | {"reward": 1.0 * at(-1, T)} for want in wanted]})
    return wanted


@writer
def robomimic_of_two_arms_with_next_obs(folder):
    wanted = [
        replace(w, rewards=ONLY_AT_THE_END, terminated=at(-1, T - 1), states=states(e, T, 18))
        for e, w in enumerate(PLAIN)
    ]
    names = [f"robot{robot}_{part}" for robot in (0, 1) for part in ("eef_pos", "eef_quat", "gripper_qpos")]
    arrays = {}
    for e, want in enumerate(wanted):
        seen = dict(zip(names, np.split(want.states, [3, 7, 9, 12, 16], axis=1), strict=True)) | {"image": want.frames}
        demo = {f"obs/{key}": rows[:-1] for key, rows in seen.items()}
        demo |= {f"next_obs/{key}": rows[1:] for key, rows in seen.items()}
        demo |= {"actions": want.actions, "rewards": want.rewards, "dones": want.terminated.astype(int)}
        arrays |= {f"data/demo_{e}/{key}": rows for key, rows in demo.items()}
    cases.save_hdf5(folder / "image.hdf5", arrays)
    return wanted


@writer
def libero_upside_down(folder):
    wanted = [replace(w, rewards=ONLY_AT_THE_END, frames=w.frames.copy()) for w in PLAIN]
    arrays = {}
    for e, want in enumerate(wanted):
        want.frames[:, :8] = 255  # the ceiling
        demo = {"obs/agentview_rgb": want.frames[:, ::-1], "actions": after(9, want.actions), "rewards": at(-1, T)}
        arrays |= {f"data/demo_{e}/{key}": rows for key, rows in demo.items()}
    attributes = {"problem_info": json.dumps({}), "macros_image_convention": "opengl"}
    cases.save_hdf5(folder / "demo.hdf5", arrays, {"data": attributes})
    return wanted


@writer
def umi_of_two_arms_and_an_idle_chunk(folder):
    wanted = [
        replace(w, actions=w.actions * (e != 2), rewards=None, states=states(e, T, 14)) for e, w in enumerate(PLAIN)
    ]
    names = [f"robot{robot}_{part}" for robot in (0, 1) for part in ("eef_pos", "eef_rot_axis_angle", "gripper_width")]
    rows = [
        dict(zip(names, np.split(w.states, [3, 6, 7, 10, 13], axis=1), strict=True))
        | {"camera0_rgb": w.frames, "action": then(w.actions, 0)}
        for w in wanted
    ]
    arrays = {f"data/{key}": array for key, array in joined(rows).items()} | {"meta/episode_ends": T * np.arange(1, 5)}
    for name, array in arrays.items():
        zarr.create_array(folder / "umi.zarr", name=name, data=array, chunks=(T, *array.shape[1:]))
    assert not (folder / "umi.zarr/data/action/c/2").exists()
    return wanted


@writer
def validation_folder(folder):
    for e, want in enumerate(PLAIN):
        path = cases.made(folder / ("train" if e < 2 else "val") / f"{e}.npz")
        np.savez(path, image=want.frames, action=want.actions, reward=want.rewards)
    return PLAIN
