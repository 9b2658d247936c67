"""Loading clips, beside opening a compressed .npz for each as iVideoGPT does; and time and memory as the work grows.

Arguments choose some of the parts: `clips`; `containers`, the reading of RLDS and zarr; and for large sets of videos
`first-step`, `cores` (decoding on two against one, which needs an idle machine) and `adding` an episode.
"""

import contextlib
import io
import json
import multiprocessing
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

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
from nanovwm.training.trainer import Trainer
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.tasks.batches import Examples

EPISODES, FRAMES, CLIPS, BATCH = 50, 100, 256, 16
CONTAINER_EPISODES, CONTAINER_FRAMES = 30, 30
VIDEOS, VIDEO_SIZE, FPS, EPISODES_A_FILE, DECODED = 2000, "128x96", 25, 500, 1000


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
    train = ["train", "--config", "demo", f"model.tokenizer={DEMO_MODEL}", "model.check_tokenizer=false", *data]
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


def write_videos(folder):
    """VIDEOS different episodes, as a file each and as LeRobot's long files. They are encoded once, and then cut."""
    import imageio_ffmpeg

    ffmpeg = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-v", "error"]
    folder.mkdir(exist_ok=True)
    source = ["-f", "lavfi", "-i", f"testsrc2=size={VIDEO_SIZE}:rate={FPS}", "-frames:v", str(VIDEOS * FRAMES)]
    subprocess.run([*ffmpeg, *source, "-preset", "ultrafast", "-g", "10", folder / "all.mp4"], check=True)
    for name, episodes in (("short", 1), ("long", EPISODES_A_FILE)):
        cut = ["-f", "segment", "-segment_time", str(episodes * FRAMES / FPS), "-reset_timestamps", "1"]
        subprocess.run([*ffmpeg, "-i", folder / "all.mp4", "-c", "copy", *cut, folder / f"{name}%d.mp4"], check=True)


def write_mp4s(folder, videos, numbers):
    """Beyond VIDEOS episodes the videos repeat, as links. Their actions don't."""
    folder.mkdir(exist_ok=True)
    for number in numbers:
        os.link(videos / f"short{number % VIDEOS}.mp4", folder / f"{number}.mp4")
        actions = np.random.default_rng(number).normal(size=(FRAMES, 2))
        np.savetxt(folder / f"{number}.csv", actions, "%.4f", ",", header="action_x,action_y", comments="")


def write_lerobot(folder, videos, count):
    """In version 3.0. A later call with a larger `count` adds files, as a recording that is resumed does."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    camera = "observation.images.front"
    records = []
    for file, first in enumerate(range(0, count, EPISODES_A_FILE)):
        numbers = np.arange(first, min(first + EPISODES_A_FILE, count))
        for place, number in enumerate(numbers):
            video = {"chunk_index": 0, "file_index": file}
            video |= {"from_timestamp": place * FRAMES / FPS, "to_timestamp": (place + 1) * FRAMES / FPS}
            record = {"episode_index": number, "data/chunk_index": 0, "data/file_index": file}
            records.append(record | {f"videos/{camera}/{key}": value for key, value in video.items()})
        if not (folder / f"{file}.mp4").exists():
            steps = np.tile(np.arange(FRAMES), len(numbers))
            table = {"episode_index": numbers.repeat(FRAMES), "frame_index": steps, "timestamp": steps / FPS}
            for key in ("action", "observation.state"):
                values = np.random.default_rng([file, len(key)]).normal(size=6 * len(steps)).astype(np.float32)
                table[key] = pa.FixedSizeListArray.from_arrays(values, 6)
            pq.write_table(pa.table(table), field_cases.made(folder / f"{file}.parquet"))
            os.link(videos / f"long{first % VIDEOS // EPISODES_A_FILE}.mp4", folder / f"{file}.mp4")
    pq.write_table(pa.Table.from_pylist(records), field_cases.made(folder / "meta/episodes/chunk-000/file-000.parquet"))
    features = {camera: {"dtype": "video"}, "action": {"dtype": "float32"}, "observation.state": {"dtype": "float32"}}
    info = {"codebase_version": "v3.0", "total_episodes": count, "features": features}
    paths = {"data_path": "{file_index}.parquet", "video_path": "{file_index}.mp4"}
    (folder / "meta/info.json").write_text(json.dumps(info | paths))


class SteppedError(BaseException):
    """Ends a run after its first step."""


def gigabytes_with_children():
    """A page that several of the processes share counts once."""
    own = Path(f"/proc/{os.getpid()}")
    children = [Path("/proc", child) for child in (own / f"task/{own.name}/children").read_text().split()]
    sizes = [re.search(r"Pss_Anon:\s*(\d+)", (process / "smaps_rollup").read_text()) for process in (own, *children)]
    return sum(int(size[1]) for size in sizes if size) * 1024 / 1e9


def first_step(*argv):
    """The time at which a run's first step ends, and the memory that it and its workers have then."""
    step = Trainer.step

    def last_step(trainer, batches):
        step(trainer, batches)
        raise SteppedError(time.time(), gigabytes_with_children())

    with mock.patch.object(Trainer, "step", last_step):
        try:
            command("train", *argv)
        except SteppedError as stepped:
            return stepped.args


def decode(folder, cache):
    with contextlib.redirect_stderr(io.StringIO()):
        Mixture(DataConfig(str(folder), cache=str(cache), on_demand=False), (48, 64))


def decoding_seconds(folder, cache, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    torch.set_num_threads(cores)
    began = time.perf_counter()
    decode(folder, cache)
    return time.perf_counter() - began


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def first_steps(videos, scratch):
    """A run checks that its whole cache would fit, so this needs 25 GB of free disk, and uses little of it."""
    for count in (VIDEOS, 10 * VIDEOS):
        write_mp4s(scratch / f"mp4-{count}", videos, range(count))
        write_lerobot(scratch / f"lerobot-{count}", videos, count)

    print(f"\nFrom the command to the end of its first step, with nothing cached. Episodes are {FRAMES} frames of")
    print(f"{VIDEO_SIZE}. Targets: 60 s, and under 20% more memory.\n")
    print(f"| Recipe | Episodes | {VIDEOS:,} | {10 * VIDEOS:,} | Memory |\n|---|---|---|---|---|")
    for recipe, kind in (("world", "mp4"), ("finetune", "mp4"), ("lerobot", "lerobot")):
        cells = []
        memory = []
        for count in (VIDEOS, 10 * VIDEOS):
            out = scratch / "runs" / f"{recipe}-{count}"
            keys = [f"data.path={scratch}/{kind}-{count}", f"data.cache={out}-cache", f"train.out={out}"]
            keys += [f"model.pretrained={DEMO_MODEL}", "model.check_tokenizer=false"] * (recipe == "finetune")
            began = time.time()
            ended, gigabytes = in_new_process(first_step, "--config", recipe, *keys)
            cells.append(f"{ended - began:.1f} s, {gigabytes:.2f} GB")
            memory.append(gigabytes)
        print(f"| {recipe} | {kind} | {' | '.join(cells)} | {memory[1] / memory[0] - 1:+.0%} |")


def on_two_cores(videos, scratch):
    if len(os.sched_getaffinity(0)) < 2:
        print("\nDecoding on two cores is not timed, as there is only one")
        return
    write_mp4s(scratch / "mp4", videos, range(DECODED))
    one, two = (in_new_process(decoding_seconds, scratch / "mp4", scratch / f"cache-{n}", n) for n in (1, 2))
    print(f"\nDecoding {DECODED:,}: {one:.1f} s on one core, {two:.1f} s on two, {one / two:.2f}x (target: 1.7x)")


def adding_one(videos, scratch):
    """The whole set is decoded first. On demand, not even the new episode would be until a batch needs it."""
    cache = scratch / "cache"

    def cached():  # with each file's inode, since decoding again may replace one under the same name
        return {(file, file.stat().st_ino) for file in cache.glob("episodes/*/*")}

    count = EPISODES_A_FILE
    write_mp4s(scratch / "mp4", videos, range(count))
    write_lerobot(scratch / "lerobot", videos, count)
    print()
    for kind, add in (
        ("mp4", partial(write_mp4s, scratch / "mp4", videos, [count])),
        ("lerobot", partial(write_lerobot, scratch / "lerobot", videos, count + 1)),
    ):
        decode(scratch / kind, cache)
        before = cached()
        add()
        decode(scratch / kind, cache)
        print(f"One episode added to {count}, {kind}: {len(cached() - before)} decoded (target: 1)")


WITH_VIDEOS = {"first-step": first_steps, "cores": on_two_cores, "adding": adding_one}


def measure(parts):
    if "clips" in parts:
        clips_and_memory()
    if "containers" in parts:
        containers()
    with tempfile.TemporaryDirectory() as name:
        videos = Path(name, "videos")
        for part in filter(parts.__contains__, WITH_VIDEOS):
            if not videos.exists():
                write_videos(videos)
            with tempfile.TemporaryDirectory(dir=name) as scratch:
                WITH_VIDEOS[part](videos, Path(scratch))


if __name__ == "__main__":
    known = ["clips", "containers", *WITH_VIDEOS]
    if not set(sys.argv[1:]) <= set(known):
        sys.exit(f"the parts are {', '.join(known)}")
    measure(sys.argv[1:] or known)
