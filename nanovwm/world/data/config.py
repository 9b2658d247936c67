"""The `[data]` table of a world model's training config. docs/configs.md explains each key."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from ...data.cameras import checked_camera
from ...data.episodes import Alignment, Camera
from ...data.pushing import PUSHING
from ...formats.schema import require

MAX_STRIDE = 1024  # a step of the model takes that many actions at once


@dataclass(frozen=True)
class MixtureEntry:
    """One `[[data.mixture]]` table: a data set and its sampling weight. Unset options are taken from `[data]`."""

    name: str
    path: str | None = None  # defaults to the name
    weight: float = 1.0
    stride: int | None = None
    camera: Camera = None
    alignment: Alignment | None = None
    upside_down: bool | None = None
    center_crop: bool | None = None
    discrete: bool | None = None
    max_episodes: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "camera", checked_camera(self.camera))  # the dataclass is frozen
        require(self, 0, "weight")
        require(self, 1, "stride", maximum=MAX_STRIDE)
        require(self, 1, "max_episodes", maximum=10**7)


@dataclass(frozen=True)
class DataConfig:
    path: str | None = None
    mixture: tuple[MixtureEntry, ...] = ()  # several data sets, in place of path
    root: str | None = None  # the folder that a mixture's paths are relative to
    clip_frames: int = 16  # including the context frames and the goal
    stride: int = 1
    goal: bool = False
    augment: Literal["none", "weak", "strong"] = "none"

    # How to read the episodes. These are the fields of `Reading`.
    camera: Camera = None
    alignment: Alignment | None = None
    upside_down: bool = False
    center_crop: bool = False
    discrete: bool | None = None
    old_rules: bool = False  # set when a run of an earlier release resumes

    holdout: float = 0.1  # the fraction of the episodes kept for validation
    split: Literal["hashed", "last"] = "hashed"
    max_episodes: int | None = None  # to train on
    start_before: int | None = None  # clips start only before this frame of an episode
    val_examples: int = 64
    cache: str = "runs/cache"
    cache_tokens: bool = True  # applies only if the run sees each clip more than once
    group_copies: bool = True  # whether copies and views of one episode are kept on one side of the split
    sliding: bool | None = None  # a clip's context is anywhere in its episode. Default: as the pretrained model's was
    lerobot_split: bool = True  # whether a LeRobot data set's own validation split is used
    pad_endings: bool = False  # whether an episode that terminated in less than a clip is continued to fill one
    add_episodes: bool = False  # whether a resumed run takes in the episodes that were added since its checkpoint
    start_every: int = 1  # training clips start only at multiples of this frame, so there are fewer to tokenize
    prefer_rare: bool = False  # if most frames repeat exactly, take that many clips where the frames are rarest
    on_demand: bool | None = None  # whether most episodes are decoded only as batches need them. Default: if many

    def __post_init__(self) -> None:
        object.__setattr__(self, "camera", checked_camera(self.camera))
        require(self, 2, "clip_frames", maximum=1024)
        require(self, 1, "stride", maximum=MAX_STRIDE)
        require(self, 1, "max_episodes", "start_before", "start_every", "val_examples", maximum=10**7)
        require(self, 0, "holdout", maximum=0.9)
        if self.sliding and self.goal:
            raise ValueError("sliding and data.goal are both set, but a goal is a clip's end. Set data.sliding=false.")
        if not self.path and not self.mixture:
            raise ValueError("path is missing. Give it, or a data.mixture.")
        if self.path and self.mixture:
            raise ValueError("path and data.mixture are both set. Keep one; data.root is the folder of a mixture.")
        if self.root and not self.mixture:
            raise ValueError("root is the folder of a data.mixture, and there is none. Put it in data.path.")
        if self.add_episodes and (self.max_episodes or any(entry.max_episodes for entry in self.mixture)):
            raise ValueError("add_episodes takes in every episode, but max_episodes is set. Remove one.")
        if self.mixture:
            names = {entry.name for entry in self.mixture}
            all_weights_zero = all(entry.weight == 0 for entry in self.mixture)
            if len(names) < len(self.mixture) or all_weights_zero:
                raise ValueError("mixture needs a different name for each data set, and a weight above 0 for some")

    def parts(self) -> dict[str, tuple[float, "DataConfig"]]:
        """Return {name: (sampling probability, config)} for each data set. Each config has a path and no mixture."""
        if self.path == PUSHING:
            return {PUSHING: (1.0, self)}
        if self.path:
            name = Path(self.path).resolve().name
            return {name: (1.0, self)}

        total_weight = sum(entry.weight for entry in self.mixture)
        parts = {}
        for entry in self.mixture:
            if entry.weight > 0:
                parts[entry.name] = (entry.weight / total_weight, self._config_for(entry))
        return parts

    def _config_for(self, entry: MixtureEntry) -> "DataConfig":
        path = entry.path or entry.name
        if self.root and path != PUSHING:
            path = str(Path(self.root, path))
        overrides = {}
        for key, value in asdict(entry).items():
            if value is not None and key not in ("name", "path", "weight"):
                overrides[key] = value
        return replace(self, path=path, mixture=(), root=None, **overrides)
