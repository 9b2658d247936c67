"""From a path to clips: find the episodes, hold some out, and cut windows of frames from them.

Shapes: B clips, T frames a clip, A action size, k stride.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.schema import require
from ..messages import InputError, progress
from .episodes import Episode, read_episode
from .pushing import pushing_episodes

PUSHING = "pushing"  # the path that means the built-in world
PUSHING_EPISODES = 4000


@dataclass(frozen=True)
class DataConfig:
    path: str
    clip_frames: int = 16  # context included
    stride: int = 1
    camera: str | None = None
    holdout: float = 0.1  # the share of each folder's episodes kept for validation
    max_episodes: int | None = None  # to train on
    start_before: int | None = None  # clips start in the first so many steps of an episode
    val_clips: int = 64
    cache: str = "runs/cache"
    cache_tokens: bool = True  # if the run sees each clip more than once

    def __post_init__(self) -> None:
        require(self, 2, "clip_frames", maximum=1024)
        require(self, 1, "stride", "max_episodes", "start_before", "val_clips", maximum=1_000_000)
        require(self, 0, "holdout", maximum=0.9)


class Source(NamedTuple):
    name: str
    episode: Episode  # its frames have the model's size
    fingerprint: str | None = None  # of the episode as read; None for a generated one


def resize(frames: np.ndarray, size: int) -> np.ndarray:
    """Squash uint8 [T, H, W, 3] to a square with antialiasing, as iVideoGPT does."""
    if frames.shape[1:3] == (size, size):
        return frames
    parts = torch.from_numpy(frames).permute(0, 3, 1, 2).split(64)
    small = [
        F.interpolate(part.float(), (size, size), mode="bilinear", antialias=True).round().byte() for part in parts
    ]
    return torch.cat(small).permute(0, 2, 3, 1).contiguous().numpy()


def episode_files(path: str | Path) -> list[Path]:
    """The .npz files at or under `path`, with 2.npz before 10.npz."""
    root = Path(path).expanduser()
    if not root.exists():
        raise InputError(f"{root}: no such file or folder. Give .npz episodes, or {PUSHING!r} for the built-in world.")
    if root.is_file():
        return [root]
    files = [
        file
        for file in root.glob("**/*")
        if file.suffix.lower() == ".npz" and not any(part.startswith(".") for part in file.relative_to(root).parts)
    ]
    if not files:
        raise InputError(f"{root} holds no .npz episodes")
    return sorted(files, key=lambda f: [int(s) if i % 2 else s for i, s in enumerate(re.split(r"(\d+)", str(f)))])


def read_sources(files: Sequence[Path], camera: str | None, size: int) -> list[Source]:
    sources = []
    for file in progress(files, "reading", "episode"):
        episode = read_episode(file, camera)
        sources.append(Source(str(file), replace(episode, frames=resize(episode.frames, size)), episode.fingerprint()))
    return sources


def pushing_sources(count: int, frames: int, size: int, held_out: bool, first: int = 0) -> list[Source]:
    episodes = pushing_episodes(count, frames, size, held_out, first)
    return [Source(f"{PUSHING} episode {first + i}", episode) for i, episode in enumerate(episodes)]


def span(frames: int, stride: int) -> int:
    """The frames of an episode that one clip covers."""
    return (frames - 1) * stride + 1


def evenly(count: int, most: int) -> list[int]:
    """At most `most` of the indices below `count`, spread over all of them."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def columns(episode: Episode) -> str:
    actions = "no actions" if episode.actions is None else f"actions of size {episode.actions.shape[1]}"
    return f"{actions} and {'no ' * (episode.rewards is None)}rewards"


class Clips:
    """Every window of `frames` frames, `stride` steps apart. A step's k actions are joined and its rewards summed."""

    def __init__(self, sources: Sequence[Source], frames: int, stride: int = 1, start_before: int | None = None):
        self.sources, self.frames, self.stride, self.span = sources, frames, stride, span(frames, stride)
        first = sources[0]
        for name, episode, _ in sources:
            if columns(episode) != columns(first.episode):
                raise InputError(
                    f"{name} has {columns(episode)}, but {first.name} has {columns(first.episode)}. Keep them apart."
                )
        lengths = np.array([len(source.episode.frames) for source in sources])
        counts = np.clip(lengths - self.span + 1, 0, start_before)
        if not counts.any():
            longest = sources[int(lengths.argmax())]
            raise InputError(
                f"{longest.name} is too short: it has {lengths.max()} frames, and a clip of {frames}"
                f" at stride {stride} needs {self.span}. Ask for fewer frames, or give longer episodes."
            )
        self.too_short = [source.name for source, count in zip(sources, counts, strict=True) if not count]
        self.offsets = np.concatenate([[0], counts.cumsum()])
        self.action_size = 0 if first.episode.actions is None else first.episode.actions.shape[1] * stride
        self.has_rewards = first.episode.rewards is not None

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def locate(self, indices: Sequence[int]) -> list[tuple[Episode, int]]:
        """The episode and first frame of each clip."""
        numbers = np.searchsorted(self.offsets, indices, side="right") - 1
        return [(self.sources[n].episode, int(i - self.offsets[n])) for n, i in zip(numbers, indices, strict=True)]

    def pixels(self, indices: Sequence[int]) -> Tensor:
        clips = [episode.frames[start : start + self.span : self.stride] for episode, start in self.locate(indices)]
        return torch.from_numpy(np.stack(clips)).permute(0, 1, 4, 2, 3) / 255

    def steps(self, indices: Sequence[int]) -> tuple[Tensor | None, Tensor | None]:
        """The clips' actions and rewards."""
        found = self.locate(indices)

        def gather(column: str) -> Tensor:
            rows = np.stack([getattr(episode, column)[start : start + self.span - 1] for episode, start in found])
            return torch.from_numpy(rows).reshape(len(found), self.frames - 1, -1)

        return gather("actions") if self.action_size else None, gather("rewards").sum(2) if self.has_rewards else None

    def action_statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and standard deviation of a step's action. A constant column is left unscaled."""
        if not self.action_size:
            return (), ()
        rows = np.concatenate([s.episode.actions for s in self.sources if s.episode.actions is not None], dtype=float)
        std = np.where(rows.std(0) > 1e-8, rows.std(0), 1)
        return tuple(rows.mean(0).tolist() * self.stride), tuple(std.tolist() * self.stride)


def hold_out(files: Sequence[Path], share: float) -> set[Path]:
    """The last `share` of each folder's files, and at least one; but a folder's only file is kept to train on."""
    folders = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    groups = [group for group in folders.values() if len(group) > 1] or [list(files)]
    counts = [min(max(round(share * len(group)), int(share > 0)), len(group) - 1) for group in groups]
    return {file for group, count in zip(groups, counts, strict=True) for file in group[len(group) - count :]}


def train_and_validation(config: DataConfig, size: int) -> tuple[Clips, Clips | None]:
    """The clips of `config` at `size` pixels. There is no validation set if no episode can be spared."""
    if config.path == PUSHING:
        frames = span(config.clip_frames, config.stride)  # one clip an episode: overlapping clips teach less
        train = pushing_sources(config.max_episodes or PUSHING_EPISODES, frames, size, held_out=False)
        held = pushing_sources(config.val_clips, frames, size, held_out=True)
    else:
        files = episode_files(config.path)
        spared = hold_out(files, config.holdout)
        kept = [file for file in files if file not in spared]
        train = read_sources(
            [kept[i] for i in evenly(len(kept), config.max_episodes or len(kept))], config.camera, size
        )
        held = read_sources([file for file in files if file in spared], config.camera, size)
    shape = config.clip_frames, config.stride, config.start_before
    Clips(train + held, *shape)  # the two sets must agree with each other too
    return Clips(train, *shape), Clips(held, *shape) if held else None
