"""The config of the task `world`: fill in what the recipe leaves open, and make each stage's own config from it.

The frame size and the stride are chosen from the episodes, and world_sizes.py gives the sizes, batches and steps. All
of them are written to the run's config.json, and a resumed run takes them from there.
"""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...data.cameras import view_count, view_size
from ...data.episodes import Camera
from ...data.frame_arrays import Size, height_and_width, side_or_pair
from ...formats.schema import build, require
from ...messages import InputError, note
from ...models.compressive_vq import CompressiveVQConfig
from ...models.llama import LlamaConfig
from ...training.config import TrainConfig
from ...training.recipe import dotted, read_settings
from .. import files
from ..data.config import DataConfig
from ..data.survey import choose_stride, survey
from . import dynamics, goal, tokenizer
from .validation import ValidationConfig
from .world_sizes import MAX_CHOSEN_FRAME_SIZE, MIN_FRAME_SIZE, nearest_view, patch_side, sizes

# The keys of [train] that the tokenizer and the goal cost take too, unless their own tables set them.
SHARED_KEYS = (
    *("seed", "device", "parallel", "precision", "tf32", "compile", "gradient_checkpointing", "workers"),
    *("micro_batch_size", "log_every", "log_to", "validate_every", "validate_first_step"),
    *("save_every", "save_model", "keep_checkpoints", "max_skipped_steps"),
)


@dataclass(frozen=True)
class StageConfig:
    """The [tokenizer] or [goal] table. Its tables have the keys of that task, and are checked in `stage_configs`."""

    model: dict[str, Any] = field(default_factory=dict)
    loss: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if "out" in self.train:
            raise ValueError("train.out can't be set: each stage has a folder in the run's. Set train.out.")


@dataclass(frozen=True)
class Config:
    """A whole recipe. `model`, `loss`, `train` and `validation` are the transformer's."""

    data: DataConfig
    model: dict[str, Any] = field(default_factory=dict)
    loss: dynamics.LossConfig = field(default_factory=dynamics.LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    tokenizer: StageConfig = field(default_factory=StageConfig)
    goal: StageConfig = field(default_factory=StageConfig)
    scale: int = 1
    frame_size: Size | None = None  # of each camera's view: a side, or the height and the width

    def __post_init__(self) -> None:
        require(self, 1, "scale", maximum=16)
        if self.frame_size is not None:
            _check_frame_size(self.frame_size)
        if self.model.get("pretrained"):
            raise ValueError("model.pretrained is set, but this task trains from nothing. Use the recipe finetune.")
        if "pretrained" in self.goal.model:
            raise ValueError("goal.model.pretrained can't be set: it is the model that this run trains")
        if self.data.goal:
            raise ValueError("data.goal is set, but this task learns a goal cost instead. Use the task dynamics.")


def _check_frame_size(size: Size) -> None:
    if not isinstance(size, int) and len(size) != 2:
        raise ValueError(f"frame_size must be one side, or a height and a width, not {list(size)}")
    view = height_and_width(size)
    if min(view) < MIN_FRAME_SIZE or max(view) > 1024:
        raise ValueError(f"frame_size must be from {MIN_FRAME_SIZE} to 1024, not {size}")
    if patch_side(view) is None:
        raise ValueError(
            f"frame_size {size} can't be cut into 8 to 64 square patches of an even side."
            " For a square, use a multiple of 8. Otherwise try 48,64 or 36,60, or a multiple of those."
        )


def _most_cameras(data: DataConfig) -> Camera:
    """Return the cameras of the data set that has most. The others' frames are stretched to its shape."""
    return max((part.camera for _, part in data.parts().values()), key=view_count)


def choose(config: Config, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a new run's defaults, by their dotted keys. `settings` are the keys that were set to make `config`."""
    camera = _most_cameras(config.data)
    view = None if config.frame_size is None else height_and_width(config.frame_size)
    if config.model.get("tokenizer"):
        given = files.load_tokenizer(files.find(str(config.model["tokenizer"]))).config
        own_view = view_size(given.frame_size, camera)
        if view not in (None, own_view):
            own = side_or_pair(own_view)
            raise InputError(f"frame_size is {config.frame_size}, but model.tokenizer has {own}. Remove one.")
        view = own_view
        try:
            _check_frame_size(view)
        except ValueError as error:
            raise InputError(f"model.tokenizer doesn't suit this recipe: {error}") from error
    has_stride = "stride" in settings["data"]
    surveys = []
    if view is None or not has_stride:
        surveys = survey(config.data, MAX_CHOSEN_FRAME_SIZE)

    if view is None:
        view = nearest_view(max((episode.size for episode in surveys), key=math.prod))
        shown = view[0] if view[0] == view[1] else f"{view[0]},{view[1]}"
        note(f"frame_size={shown}: the nearest to the episodes' own, up to {MAX_CHOSEN_FRAME_SIZE}")
    stride = config.data.stride
    if not has_stride:
        stride, reason = choose_stride(surveys, config.data.clip_frames)
        note(f"data.stride={stride}: {reason}")
    chosen = {"frame_size": side_or_pair(view), "data.stride": stride}
    return chosen | sizes(view, view_count(camera), config.scale, config.train.steps)


def chosen_before(recorded: dict[str, Any]) -> dict[str, Any]:
    """Return a resumed run's defaults, from its config.json. Neither new episodes nor a new release changes them."""
    prefixes = ("model.", "tokenizer.", "goal.")
    keys = {
        "data.stride",
        "train.epochs",
        "frame_size",
        *sizes((MIN_FRAME_SIZE, MIN_FRAME_SIZE), views=1, scale=1, steps=None),
    }
    return {key: value for key, value in dotted(recorded) if key in keys or key.startswith(prefixes)}


def completed(config: Config, settings: dict[str, Any], defaults: dict[str, Any]) -> Config:
    """Return `config` with `defaults` for the keys that `settings`, which it was made from, leaves open."""
    overrides = [(key, value) for key, value in dotted(settings) if value is not None or key not in defaults]
    overrides.append(("train.out", config.train.out))
    table = read_settings(defaults, overrides)
    del table["task"]
    return build(Config, table)


def stage_folder(config: Config, stage: str) -> Path:
    return Path(config.train.out, "stages", stage)


def stage_configs(config: Config) -> dict[str, Any]:
    """Return each stage's `Config` by the name of its task. All are checked now, so that none fails after hours."""
    data = asdict(config.data)
    shared = {key: getattr(config.train, key) for key in SHARED_KEYS}

    def tables_of(stage: str, own: StageConfig, model: dict[str, Any]) -> dict[str, Any]:
        train = shared | own.train | {"out": str(stage_folder(config, stage))}
        # `read_settings` lets text be a list, as in tokenizer.train.betas=0.9,0.95.
        return {"data": data} | read_settings({"model": own.model | model, "loss": own.loss, "train": train}, [])

    tokenizer_config = build(tokenizer.Config, tables_of("tokenizer", config.tokenizer, {}), "tokenizer")
    vq = build(CompressiveVQConfig, tokenizer_config.model.vq, "tokenizer.model.vq")
    if config.frame_size and view_size(vq.frame_size, _most_cameras(config.data)) != height_and_width(
        config.frame_size
    ):
        raise InputError(f"tokenizer.model.vq.resolution is {vq.resolution}. Remove the key, and set frame_size.")

    model = config.model | {"tokenizer": str(config.model.get("tokenizer") or stage_folder(config, "tokenizer"))}
    train = asdict(config.train) | {"out": str(stage_folder(config, "dynamics"))}
    tables = {"data": data, "model": model, "loss": asdict(config.loss), "train": train}
    dynamics_config = build(dynamics.Config, tables | {"validation": asdict(config.validation)})
    build(LlamaConfig, dynamics_config.model.llama | {"vocab_size": 1}, "model.llama")

    goal_tables = tables_of("goal", config.goal, {"pretrained": str(stage_folder(config, "dynamics"))})
    goal_config = build(goal.Config, goal_tables, "goal")
    return {"tokenizer": tokenizer_config, "dynamics": dynamics_config, "goal": goal_config}
