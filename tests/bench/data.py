"""Loading clips, beside opening a compressed .npz for each as iVideoGPT does; and memory as the work grows."""

import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import torch

from bench.timing import header, peak_gigabytes, race, row
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.cli.main import main
from nanovwm.data import pushing
from nanovwm.training.batches import StepDataset
from nanovwm.training.config import TrainConfig
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.datasets import Mixture
from nanovwm.world.ivideogpt import DatasetInfo
from nanovwm.world.tasks.dynamics import Examples

EPISODES, FRAMES, CLIPS, BATCH = 50, 100, 256, 16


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
    shares = StepDataset(Examples(mixture, {folder.name: DatasetInfo()}, 1, 2), TrainConfig(batch_size=BATCH))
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


if __name__ == "__main__":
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
