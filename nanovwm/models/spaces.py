"""What a model knows of its data, and the conversions between the data's units and the model's.

`Metadata` is the content of a model's nanovwm.json. It holds a `DatasetInfo` for each data set that the model was
trained on, which says how the frames were prepared, and has a `Space` for the actions and one for the robot's states.

The transformer has one action layer. Its inputs are the normalised action, and then the normalised state that the
action is taken in. Each data set of a mixture has its own columns of both, because one robot's first axis means
nothing to another robot. The other data sets' columns are zero:

    | actions of set 1 | actions of set 2 | states of set 1 | states of set 2 |
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

FORMAT_VERSION = 4
Decoding = Literal["autoregressive", "maskgit", "one_pass"]  # dynamics.py, masked_dynamics.py and one_pass.py
RESIZED_AT_ONCE = 16  # frames that are held as floats at their original size


@dataclass(frozen=True)
class Space:
    """The units of one data set's actions, or of its states. The statistics are the training data's, by column."""

    size: int = 0  # of a value as the user gives it
    offset: int = 0  # where this data set's columns begin, among those of all the model's data sets
    choices: int = 0  # above 0, each number is an integer below this, and is one-hot encoded
    mean: tuple[float, ...] = ()  # for standardising; if empty, values are used as given
    std: tuple[float, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    change: tuple[float, ...] = ()  # states only: the RMS change in one step
    names: tuple[str, ...] = ()  # of the columns, if the data named them

    @property
    def columns(self) -> slice:
        """This data set's part of the model's inputs."""
        return slice(self.offset, self.offset + self.size * max(self.choices, 1))

    def bounds(self) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest value [size] of the training data, or -1 and 1 if they are unknown."""
        if self.low:
            return torch.tensor(self.low), torch.tensor(self.high)
        ones = torch.ones(self.size)
        if self.choices:
            return 0 * ones, (self.choices - 1) * ones
        return -ones, ones

    def normalise(self, values: Tensor, total: int) -> Tensor:
        """Return `values` [..., size] as the model's inputs [..., total]: one-hot or standardised, in their columns."""
        if self.choices:
            values = F.one_hot(values.long(), self.choices).flatten(-2).float()
        elif self.mean:
            values = (values - values.new_tensor(self.mean)) / values.new_tensor(self.std)
        return F.pad(values, (self.offset, total - self.columns.stop))

    def change_targets(self, states: Tensor, next_states: Tensor, total: int) -> Tensor:
        """Return what the state head should predict [..., total]. It is NaN for a constant column, or another set's.

        The unit is each column's typical change, since a step moves a state far less than its whole range.
        """
        typical = states.new_tensor(self.change)
        targets = ((next_states - states) / typical).where(typical > 0, torch.nan)
        return F.pad(targets, (self.offset, total - self.columns.stop), value=torch.nan)

    def changed(self, states: Tensor, predicted: Tensor) -> Tensor:
        """Return the states [..., size] that follow `states`, given the state head's output [..., total].

        Small errors add up over a long rollout, so no column may leave the training data's range, or go further out.
        """
        change = predicted[..., self.columns].float() * states.new_tensor(self.change)
        low = states.minimum(states.new_tensor(self.low))
        high = states.maximum(states.new_tensor(self.high))
        return (states + change).clamp(low, high)


@dataclass(frozen=True)
class DatasetInfo:
    """One of a model's training data sets. The fields are the keys in nanovwm.json."""

    # How its episodes were read.
    stride: int = 1  # one step of the model is this many of the data's, with their actions joined
    camera: str | tuple[str, ...] | None = None  # several cameras' views are stacked from top to bottom
    camera_name: str | None = None  # the episodes' name for their one camera, to find it in a real environment
    collected_size: tuple[int, ...] = ()  # the (height, width) that `collect` had stretched each camera to, if it had
    alignment: Literal["leads_from", "led_to"] | None = None
    upside_down: bool = False
    center_crop: bool = False
    old_rules: bool = True  # by the readers of an earlier release, as a record without this key was
    # What they held.
    rewards: bool = True
    terminations: bool = False  # whether they said which steps ended the task
    held_out: tuple[str, ...] = ()  # fingerprints of the episodes that were kept out of training
    held_out_hashes: tuple[str, ...] = ()  # hashes of all that those episodes hold; an older model has none
    # The fields of its two spaces. Read them through `actions` and `states`.
    action_size: int | None = None  # None, as for a published model, is all of the action layer's inputs
    action_offset: int = 0
    action_choices: int = 0
    action_mean: tuple[float, ...] = ()
    action_std: tuple[float, ...] = ()
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    action_names: tuple[str, ...] = ()  # of one of the data's actions, before a stride joins them
    state_offset: int = 0
    state_mean: tuple[float, ...] = ()
    state_std: tuple[float, ...] = ()
    state_low: tuple[float, ...] = ()
    state_high: tuple[float, ...] = ()
    state_change: tuple[float, ...] = ()
    state_names: tuple[str, ...] = ()

    @property
    def actions(self) -> Space:
        return Space(size=self.action_size or 0, **self._fields_of("action_", "size"))

    @property
    def states(self) -> Space:
        return Space(size=len(self.state_mean), **self._fields_of("state_"))

    def _fields_of(self, prefix: str, without: str = "") -> dict[str, Any]:
        names = [name.removeprefix(prefix) for name in vars(self) if name.startswith(prefix)]
        return {name: getattr(self, prefix + name) for name in names if name != without}

    def with_spaces(self, actions: Space, states: Space) -> Self:
        """Return this record with other spaces."""
        changes = {f"action_{name}": getattr(actions, name) for name in self._fields_of("action_")}
        changes |= {f"state_{name}": getattr(states, name) for name in self._fields_of("state_")}
        return replace(self, **changes)

    @property
    def discrete(self) -> bool | None:
        """Whether the actions are discrete, or None if the record doesn't say."""
        if self.action_choices:
            return True
        return False if self.action_mean else None

    @property
    def views(self) -> int:
        """The number of cameras in a frame."""
        return len(self.camera) if isinstance(self.camera, tuple) else 1

    def prepare(self, frames: Tensor, frame_size: tuple[int, int]) -> Tensor:
        """Return uint8 `frames` [..., h, w, 3] of any size as training saw them: floats [..., 3, H, W] in 0..1."""
        views = self.views
        H, W = frame_size
        h, w, _ = frames.shape[-3:]
        pictures = frames.reshape(-1, h // views, w, 3)  # each camera's view is prepared by itself
        if self.upside_down:
            pictures = pictures.flip(1)
        if self.center_crop:
            rows, columns = middle_part(h // views, w, shape=(H // views, W))
            pictures = pictures[:, rows, columns]
        pictures = resized(pictures, H // views, W)
        return pictures.reshape(*frames.shape[:-3], H, W, 3).movedim(-1, -3) / 255


@dataclass(frozen=True)
class Metadata:
    """The content of nanovwm.json. A model without that file has these defaults, or those of published.py."""

    format_version: int = FORMAT_VERSION
    horizon: int | None = None  # the number of predicted frames in a training clip
    goal_conditioned: bool = False  # whether the first context frame is the goal
    decoding: Decoding = "autoregressive"
    passes: int = 4  # with maskgit, the forward passes per frame
    confidence_noise: float = 1.0  # with maskgit, the noise on the order in which codes are unmasked
    reward_transform: Literal["none", "symlog"] = "none"  # what was applied to the reward head's targets
    datasets: dict[str, DatasetInfo] = field(default_factory=dict)
    overlap: int = 0  # the frames that a sliding model carries from one window to the next; 0 if it doesn't slide
    # Short hashes, between spaces, of the episodes that it and its ancestors trained on and held out.
    lineage_complete: bool = False  # whether each of them listed its own
    trained_on: str = field(default="", repr=False)
    held_out: str = field(default="", repr=False)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        datasets = {}
        for name, record in content.get("datasets", {}).items():
            values: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}
            datasets[name] = DatasetInfo(**values)
        return replace(cls(**content), datasets=datasets)


def symlog(x: Tensor) -> Tensor:
    """Compress large rewards and leave small ones nearly as they are, as DreamerV3 does."""
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    """The inverse of `symlog`."""
    return x.sign() * x.abs().expm1()


def middle_part(height: int, width: int, shape: tuple[int, int]) -> tuple[slice, slice]:
    """Return the rows and columns of a picture's largest middle part whose height is to its width as in `shape`."""
    rows = min(height, max(width * shape[0] // shape[1], 1))
    columns = min(width, max(height * shape[1] // shape[0], 1))
    top = (height - rows) // 2
    left = (width - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)


def resized(frames: Tensor, height: int, width: int) -> Tensor:
    """Resize uint8 [T, h, w, 3] with antialiasing and without keeping the aspect ratio, as iVideoGPT does."""
    if frames.shape[1:3] == (height, width):
        return frames
    parts = []
    for part in frames.split(RESIZED_AT_ONCE):
        floats = F.interpolate(part.float().movedim(3, 1), (height, width), mode="bilinear", antialias=True)
        parts.append(floats.round().byte())
    return torch.cat(parts).movedim(1, 3)
