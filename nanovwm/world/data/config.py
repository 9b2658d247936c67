"""The `[data]` table of the video tasks. docs/configs.md explains each key."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from ...data.episodes import Alignment
from ...data.pushing import PUSHING
from ...formats.schema import require


@dataclass(frozen=True)
class Ingredient:
    """One `[[data.mixture]]`. What it leaves unset is as in `[data]`."""

    name: str
    path: str | None = None  # its name, if unset
    weight: float = 1.0
    stride: int | None = None
    camera: str | None = None
    alignment: Alignment | None = None
    upside_down: bool | None = None
    center_crop: bool | None = None
    discrete: bool | None = None
    max_episodes: int | None = None

    def __post_init__(self) -> None:
        require(self, 0, "weight")
        require(self, 1, "stride", "max_episodes", maximum=10**7)


@dataclass(frozen=True)
class DataConfig:
    path: str | None = None
    mixture: tuple[Ingredient, ...] = ()  # in place of path
    root: str | None = None  # the folder that a mixture's paths are under
    clip_frames: int = 16  # context and goal included
    stride: int = 1
    goal: bool = False
    augment: Literal["none", "weak", "strong"] = "none"

    camera: str | None = None
    alignment: Alignment | None = None
    upside_down: bool = False
    center_crop: bool = False
    discrete: bool | None = None

    holdout: float = 0.1  # the share of the episodes kept for validation
    split: Literal["hashed", "last"] = "hashed"
    max_episodes: int | None = None  # to train on
    start_before: int | None = None  # clips start in the first so many steps of an episode
    val_examples: int = 64
    cache: str = "runs/cache"
    cache_tokens: bool = True  # if the run sees each clip more than once

    def __post_init__(self) -> None:
        require(self, 2, "clip_frames", maximum=1024)
        require(self, 1, "stride", "max_episodes", "start_before", "val_examples", maximum=10**7)
        require(self, 0, "holdout", maximum=0.9)
        if not self.path and not self.mixture:
            raise ValueError("path is missing. Give it, or a data.mixture.")
        if self.path and self.mixture:
            raise ValueError("path and data.mixture are both set. Keep one; data.root is the folder of a mixture.")
        if self.root and not self.mixture:
            raise ValueError("root is the folder of a data.mixture, and there is none. Put it in data.path.")
        names = [part.name for part in self.mixture]
        if len(set(names)) < len(names) or (names and not any(part.weight for part in self.mixture)):
            raise ValueError("mixture needs a different name for each data set, and a weight above 0 for some")

    def parts(self) -> dict[str, tuple[float, "DataConfig"]]:
        """By name, each data set's share of the clips drawn, and a config for it alone."""
        if self.path:
            return {PUSHING if self.path == PUSHING else Path(self.path).resolve().name: (1.0, self)}
        parts, total = {}, sum(part.weight for part in self.mixture)
        for part in (part for part in self.mixture if part.weight):
            own = {key: value for key, value in asdict(part).items() if value is not None}
            name, weight, path = own.pop("name"), own.pop("weight"), part.path or part.name
            own["path"] = str(Path(self.root, path)) if self.root and path != PUSHING else path
            parts[name] = weight / total, replace(self, mixture=(), root=None, **own)
        return parts
