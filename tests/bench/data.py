"""Loading clips, beside opening a compressed .npz for each as iVideoGPT does; and time and memory as the work grows.

With the argument `containers`, only the reading of RLDS and zarr is measured.
"""

import contextlib
import io
import multiprocessing
import struct
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

import field_cases
from bench.timing import header, measured, peak_gigabytes, race, row
from nanovwm import read_episodes
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.cli.main import main
from nanovwm.data import pushing
from nanovwm.data.layouts.tfrecord import masked_crc
from nanovwm.models.spaces import DatasetInfo
from nanovwm.training.batches import StepDataset
from nanovwm.training.config import TrainConfig
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.tasks.dynamics import Examples

EPISODES, FRAMES, CLIPS, BATCH = 50, 100, 256, 16
CONTAINER_EPISODES, CONTAINER_FRAMES = 30, 30


def write_episodes(folder, count):
    """Of 100 frames at 64 px, as Meta-World's are. A little noise makes them compress as a camera's do, to a half."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number, path in enumerate(pushing.trajectories(count, FRAMES)):
        image = path.frames(64) + rng.integers(0, 4, (FRAMES, 64, 64, 3), np.uint8)
        np.savez_compressed(folder / f"{number}.npz", image=image, action=path.steps[:, :2])
    return folder


def loader(folder, augment):
    """What one worker does for a run of the dynamics task."""
    with contextlib.redirect_stderr(io.StringIO()):
        mixture = Mixture(DataConfig(str(folder), augment=augment, cache=str(folder.parent / "cache")), 64)
    shares = StepDataset(Examples(mixture, {folder.name: DatasetInfo(action_size=2)}, 1), TrainConfig(batch_size=BATCH))
    return lambda: [len(shares[step]) for step in range(1, CLIPS // BATCH + 1)]


def open_each(folder):
    """Like ours, it hands over bytes."""
    files, rng = sorted(folder.iterdir()), np.random.default_rng(0)

    def clip():
        with np.load(files[rng.integers(len(files))]) as episode:
            start = rng.integers(FRAMES - 16)
            frames, actions = episode["image"][start : start + 16], episode["action"][start : start + 15]
        return torch.from_numpy(frames), torch.from_numpy(actions)

    return [len(torch.utils.data.default_collate([clip() for _ in range(BATCH)])) for _ in range(CLIPS // BATCH)]


def command(*argv):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        assert main(argv=[str(word) for word in argv]) == 0, said.getvalue()


def private_memory(folder, samples):
    """Of training and of scoring. The first starts with nothing decoded."""
    cache, out = folder.with_suffix(".cache"), folder.with_suffix(".run")
    data = [
        f"data.path={folder}",
        f"data.cache={cache}",
        f"train.out={out}",
        "train.steps=200",
        "data.cache_tokens=false",
    ]
    train = ["train", "--config", "demo", f"model.tokenizer={DEMO_MODEL}", *data]
    score = ["eval", "--data", folder, "--cache", cache, "--samples", samples, "--examples", 32, "--out", out / "eval"]
    return [
        peak_gigabytes(command, *argv, private=True) for argv in (train, [*score, "--lpips", "off", "--fvd", "off"])
    ]


def container_episode():
    """Frames of 64 px with a little noise, actions and states, each with one row per frame."""
    path = pushing.trajectories(1, CONTAINER_FRAMES)[0]
    frames = path.frames(64) + np.random.default_rng(0).integers(0, 4, (CONTAINER_FRAMES, 64, 64, 3), np.uint8)
    return frames, field_cases.actions(0, CONTAINER_FRAMES, 7), field_cases.states(0, CONTAINER_FRAMES, 7)


def write_rlds(folder, count):
    """All in one shard, so that a reader that rescans it for each episode would show."""
    frames, actions, states = container_episode()
    steps = {"observation": {"image": [field_cases.encoded(frame, "PNG") for frame in frames], "state": states}}
    steps["action"] = actions
    folder.mkdir()
    sequence = {"sequence": {"feature": field_cases.tfds_feature(steps)}}
    field_cases.save_json(folder / "features.json", {"featuresDict": {"features": {"steps": sequence}}})
    content = field_cases.example(field_cases.flattened(steps, "steps"))
    length = struct.pack("<Q", len(content))
    record = length + struct.pack("<I", masked_crc(length)) + content + struct.pack("<I", masked_crc(content))
    (folder / "bench-train.tfrecord-00000-of-00001").write_bytes(record * count)
    return folder


def write_zarr(folder, count):
    """Frames in chunks that straddle the episodes. Each other array is one chunk, which must be decoded only once."""
    import numcodecs
    import zarr

    arrays = {"meta/episode_ends": CONTAINER_FRAMES * np.arange(1, count + 1)}
    for name, rows in zip(("img", "action", "state"), container_episode(), strict=True):
        arrays[f"data/{name}"] = np.concatenate([rows] * count)
    for name, array in arrays.items():
        chunks = (16, 64, 64, 3) if name == "data/img" else array.shape
        blosc = numcodecs.Blosc("lz4", shuffle=numcodecs.Blosc.NOSHUFFLE)
        zarr.create_array(folder, name=name, data=array, chunks=chunks, compressors=blosc, zarr_format=2)
    return folder


def read_all(folder, count):
    assert sum(1 for _ in read_episodes(folder)) == count


def containers():
    few, many = CONTAINER_EPISODES, 10 * CONTAINER_EPISODES
    print(f"\nread_episodes on {few} and {many} episodes of {CONTAINER_FRAMES} frames at 64 px:")
    for name, write in (("RLDS", write_rlds), ("zarr", write_zarr)):
        with tempfile.TemporaryDirectory() as scratch:
            jobs = [(write(Path(scratch, str(count)), count), count) for count in (few, many)]
            read_all(*jobs[0])  # the imports
            short, long = race(few=partial(read_all, *jobs[0]), many=partial(read_all, *jobs[1]), rounds=3).values()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # one process, the few first
                small, large = (pool.submit(measured, read_all, *job).result() for job in jobs)
        print(f"{name}: {short:.3f} s, {long:.3f} s, {long / short:.1f}x (target: at most 12x)", end="; ")
        print(f"peak memory {small:.3f} GB, {large:.3f} GB, {large / small - 1:+.1%} (target: under 5%)")


def clips_and_memory():
    with tempfile.TemporaryDirectory() as scratch:
        few, many = (write_episodes(Path(scratch, str(count)), count) for count in (EPISODES, 10 * EPISODES))
        torch.set_num_threads(1)  # as in a loader worker
        times = race(**{level: loader(few, level) for level in ("none", "weak", "strong")}, peer=lambda: open_each(few))
        header()
        row(f"{CLIPS} clips of 16 frames at 64 px", times["none"], "a compressed .npz a clip", times["peer"], 10)
        print("\nClips a second: " + ", ".join(f"{name} {CLIPS / seconds:.0f}" for name, seconds in times.items()))
        print(f"\nPeak private memory at {EPISODES} episodes and 10 samples a clip, and at ten times both:")
        for name, small, large in zip(
            ("train.py", "eval.py"), private_memory(few, 10), private_memory(many, 100), strict=True
        ):
            print(f"{name}: {small:.3f} GB, {large:.3f} GB, {large / small - 1:+.0%} (target: under 20%)\n", end="")


if __name__ == "__main__":
    if sys.argv[1:] != ["containers"]:
        clips_and_memory()
    containers()
