"""Cut episodes into clips: sliding windows of frames, with the actions and rewards between them.

Shapes: B clips, T frames per clip, C context frames, A action size, D state size, k stride.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats.pictures import as_floats
from ...messages import InputError
from .columns import are_misplaced
from .sources import Source

OWN_CONTEXT = 0.25  # the fraction of clips whose context is their own first frames, as in a rollout's first window
MAX_DISTINCT = 0.5  # of the frames. With more, as from any real camera, exact copies say little about what is rare


def span(frames: int, stride: int, goal: bool = False) -> int:
    """Return how many consecutive frames of an episode one clip covers."""
    if goal:
        frames -= 1  # the goal is a copy of the last frame
    return (frames - 1) * stride + 1


def describe_steps(source: Source) -> str:
    """Return what an episode's steps hold, such as "actions of size 4 and no rewards"."""
    actions = f"actions of size {source.action_size}" if source.action_size else "no actions"
    rewards = "rewards" if source.has_rewards else "no rewards"
    return f"{actions} and {rewards}"


def check_same_steps(sources: Sequence[Source]) -> None:
    """Refuse episodes that differ in their action size, in having rewards, or in the order of their action columns."""
    first = sources[0]
    for source in sources:
        if describe_steps(source) != describe_steps(first):
            raise InputError(
                f"{source.name} has {describe_steps(source)}, but {first.name} has {describe_steps(first)}."
                " Keep them apart, as data sets of a mixture."
            )

    episode_by_header = {source.action_names: source.name for source in sources if source.action_names}
    pairs = itertools.combinations([header.split() for header in episode_by_header], 2)
    if any(are_misplaced(names, others) for names, others in pairs):
        found = "; ".join(f"{name} has {header}" for header, name in episode_by_header.items())
        raise InputError(f"the action tables have their columns in different orders: {found:.400}")


class Clips:
    """Every window of `frames` frames, `stride` steps apart, in some episodes. Clips are numbered episode by episode.

    At stride k, a step's action is its k actions concatenated, and its reward is the sum of its k rewards. With
    `goal`, a copy of a clip's last frame is put first, and counts among its `frames`. With `start_before`, only the
    windows that start before that frame are used, and with `start_every`, only those that start at a multiple of it.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        frames: int,
        stride: int = 1,
        start_before: int | None = None,
        goal: bool = False,
        start_every: int = 1,
    ) -> None:
        check_same_steps(sources)
        self.sources = list(sources)
        self.frames = frames
        self.stride = stride
        self.goal = goal
        self.start_before = start_before
        self.start_every = start_every
        self.span = span(frames, stride, goal)
        self.action_size = sources[0].action_size * stride
        self.has_rewards = sources[0].has_rewards
        self.has_endings = any(source.terminated is not None for source in sources)

        lengths = np.array([source.length for source in sources])
        self.possible_starts = np.clip(lengths - self.span + 1, 0, start_before)  # how many each episode has
        self.starts: np.ndarray | None = None  # each clip's first frame, if `keep_starts` has chosen them
        clips_per_episode = (self.possible_starts + start_every - 1) // start_every
        if not clips_per_episode.any():
            longest = sources[int(lengths.argmax())]
            raise InputError(
                f"{longest.name} is too short: it has {longest.length} frames, and a clip of"
                f" {frames} at stride {stride} needs {self.span}. Ask for fewer frames, or give longer episodes."
            )
        # The index of each episode's first clip, followed by the number of clips.
        self.offsets = np.concatenate([[0], clips_per_episode.cumsum()])

    def of(self, sources: Sequence[Source], seed: int) -> "Clips":
        """Return such clips of other episodes. `seed` keeps their random choices apart from those of these clips."""
        return Clips(sources, self.frames, self.stride, self.start_before, self.goal, self.start_every)

    def keep_starts(self, starts: Sequence[np.ndarray]) -> None:
        """Use the clips at these `starts` of each episode, in place of those at even intervals."""
        self.starts = np.concatenate(starts)
        self.offsets = np.cumsum([0, *(len(own) for own in starts)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def locate(self, indices: Sequence[int]) -> list[tuple[Source, int]]:
        """Return the episode of each clip, and the frame at which the clip starts."""
        episodes = self.offsets.searchsorted(indices, side="right") - 1
        located = []
        for index, episode in zip(indices, episodes, strict=True):
            if self.starts is None:
                start = int(index - self.offsets[episode]) * self.start_every
            else:
                start = int(self.starts[index])
            located.append((self.sources[episode], start))
        return located

    def stored(self, indices: Sequence[int]) -> Tensor:
        """Return the clips' frames as uint8 [B, T, H, W, 3]."""
        return self._at_frames(indices, "frames")

    def pixels(self, indices: Sequence[int]) -> Tensor:
        """Return the clips' frames as floats [B, T, 3, H, W] in 0..1."""
        return as_floats(self.stored(indices))

    def steps(self, indices: Sequence[int]) -> tuple[Tensor | None, Tensor | None]:
        """Return the actions [B, T - 1, k * A] and the rewards [B, T - 1]. Either is None if the episodes lack it."""
        windows = []
        for source, start in self.locate(indices):
            windows.append(source.steps(slice(start, start + self.span - 1)).copy())  # a view keeps its file open
        rows = np.stack(windows)  # [B, span - 1, columns]: the action, then any reward
        if self.goal:  # the step from the goal to the first real frame has zero action and zero reward
            rows = np.pad(rows, ((0, 0), (self.stride, 0), (0, 0)))
        steps = torch.from_numpy(rows).unflatten(1, (self.frames - 1, self.stride))  # [B, T - 1, k, columns]

        actions = None
        if self.action_size:
            A = self.action_size // self.stride
            actions = steps[..., :A].flatten(2)
        rewards = None
        if self.has_rewards:
            rewards = steps[..., -1].sum(dim=2)
        return actions, rewards

    def states(self, indices: Sequence[int]) -> Tensor:
        """Return the robot's states [B, T, D] at the clips' frames. Every episode must have them; see states.py."""
        return self._at_frames(indices, "states")

    def _at_frames(self, indices: Sequence[int], array: str) -> Tensor:
        """Return the rows [B, T, ...] of the episodes' `array`, which has one for each frame."""
        windows = []
        for source, start in self.locate(indices):
            windows.append(getattr(source, array)(slice(start, start + self.span, self.stride)).copy())
        rows = np.stack(windows)
        if self.goal:
            rows = np.concatenate([rows[:, -1:], rows], axis=1)
        return torch.from_numpy(rows)

    def endings(self, indices: Sequence[int]) -> Tensor:
        """Return [B, T - 1]: 1 at the step that ended the task, 0 before it, and NaN after it or if unknown."""
        endings = torch.full((len(indices), self.frames - 1), torch.nan)
        for row, (source, start) in enumerate(self.locate(indices)):
            if source.terminated is None:
                continue
            terminated = torch.tensor(source.terminated(slice(start, start + self.span - 1)))
            labels = terminated.view(-1, self.stride).any(dim=1).float()
            if labels.any():
                labels[labels.argmax() + 1 :] = torch.nan
            endings[row, endings.shape[1] - len(labels) :] = labels  # the step from a goal has none
        return endings


class SlidingClips(Clips):
    """The same `clips` for a sliding model: each has a context from anywhere in its episode in front of it.

    A long rollout keeps its first context however much time has passed. So in training the context may be earlier or
    later than the clip, and all of the clip's own frames become dynamics codes. Its first C frames are given, and carry
    no loss. A clip always gets the same context, so that its tokens can be cached.
    """

    def __init__(self, clips: Clips, context: int, seed: int = 0) -> None:
        vars(self).update(vars(clips))
        self.plain = clips
        self.context = context
        self.frames = context + clips.frames
        self.seed = seed

    def of(self, sources: Sequence[Source], seed: int) -> Clips:
        return SlidingClips(self.plain.of(sources, seed), self.context, seed)

    def stored(self, indices: Sequence[int]) -> Tensor:
        """Return uint8 [B, C + T, H, W, 3]."""
        context_span = span(self.context, self.stride)
        contexts = []
        for index, (source, start) in zip(indices, self.locate(indices), strict=True):
            rng = np.random.default_rng(self.seed + index)
            if rng.random() >= OWN_CONTEXT:
                start = int(rng.integers(source.length - context_span + 1))
            contexts.append(source.frames(slice(start, start + context_span, self.stride)))
        return torch.cat([torch.from_numpy(np.stack(contexts)), self.plain.stored(indices)], dim=1)

    def steps(self, indices: Sequence[int]) -> tuple[Tensor | None, Tensor | None]:
        """Return the actions and rewards of C + T - 1 steps. The first C don't exist, and are zero."""
        actions, rewards = self.plain.steps(indices)
        if actions is not None:
            actions = F.pad(actions, (0, 0, self.context, 0))
        if rewards is not None:
            rewards = F.pad(rewards, (self.context, 0))
        return actions, rewards

    def states(self, indices: Sequence[int]) -> Tensor:
        return F.pad(self.plain.states(indices), (0, 0, self.context, 0))

    def endings(self, indices: Sequence[int]) -> Tensor:
        return F.pad(self.plain.endings(indices), (self.context, 0), value=torch.nan)


def rare_starts(clips: Clips) -> list[np.ndarray] | None:
    """Return the starts of about len(clips) clips, by episode, or None if few frames repeat.

    This is for a world whose frames repeat exactly, such as a grid world. Random exploration spends nearly all of its
    steps in a few places. Clips at even intervals then show the far side of a door only a handful of times, and that is
    where a policy has to go. So a rare frame gets every clip that holds it, and a common one gets few.
    """
    if clips.possible_starts.sum() == len(clips):  # there is nothing to choose
        return None
    hashes = [source.frame_hashes(slice(None)) for source in clips.sources if source.frame_hashes]
    _, which, counts = np.unique(np.concatenate(hashes), return_inverse=True, return_counts=True)
    if len(counts) > MAX_DISTINCT * len(which):
        return None
    rarities = np.split(1 / counts[which], np.cumsum([len(frames) for frames in hashes])[:-1])  # by episode, [T]

    # A clip's weight is the total rarity of its frames.
    weights = []
    for rarity, count in zip(rarities, clips.possible_starts, strict=True):
        times = np.arange(count)[:, None] + np.arange(0, clips.span, clips.stride)  # [starts, frames of a clip]
        weights.append(rarity[times].sum(axis=1))
    chances = inclusion_chances(np.concatenate(weights), len(clips))

    # Systematic sampling: take a clip wherever the running total of the chances passes a whole number.
    is_taken = np.diff(np.floor(chances.cumsum() + 0.5), prepend=0) > 0
    return [np.flatnonzero(part) for part in np.split(is_taken, clips.possible_starts.cumsum()[:-1])]


def inclusion_chances(weights: np.ndarray, total: int) -> np.ndarray:
    """Return probabilities that sum to `total`, and are in proportion to `weights` except where they reach 1."""
    descending = np.sort(weights)[::-1]
    # If the i largest are certain, the others share total - i. The true scale is the largest that any i gives.
    remaining = descending[::-1].cumsum()[::-1][:total]
    scale = ((total - np.arange(total)) / remaining).max()
    return np.minimum(scale * weights, 1)
