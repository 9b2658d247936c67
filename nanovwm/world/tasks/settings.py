"""The recipe of the task `world`: its keys, the defaults that suit the episodes, and each stage's own config.

`choose` takes the frame size, the stride and the decoding from the episodes, and sizes.py gives the sizes, batches and
steps that follow. A resumed run takes them all from its config.json.
"""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...data.cameras import view_count, view_size
from ...data.episodes import Camera
from ...data.frame_arrays import Size, height_and_width, side_or_pair
from ...devices import checked_device
from ...fast.layers import bfloat16_available
from ...formats.schema import build, convert, require
from ...formats.weights import check_sizes
from ...messages import InputError, note
from ...models.compressive_vq import CompressiveVQConfig
from ...models.dynamics import Dynamics, TokenLayout
from ...models.goal_cost import GoalCost, GoalCostConfig
from ...models.llama import LlamaConfig
from ...training.config import TrainConfig
from ...training.logs import check_extras
from ...training.optim import make_optimizers
from ...training.recipe import dotted, read_settings
from .. import files
from ..data.config import DataConfig
from ..data.survey import choose_stride, count_outcomes, survey
from . import dynamics, goal, policy, tokenizer
from .sizes import MAX_CHOSEN_FRAME_SIZE, MINUTES, check_frame_size, nearest_view, sizes
from .validation import ValidationConfig, load_scoring

ADDITIONS = ("goal", "policy")  # the stages that add a network to the finished transformer
# The keys of [train] that the other stages take too, unless their own tables set them.
SHARED_KEYS = (
    *("seed", "device", "parallel", "precision", "tf32", "compile", "gradient_checkpointing", "workers"),
    *("micro_batch_size", "log_every", "log_to", "validate_every", "validate_first_step"),
    *("save_every", "save_model", "keep_checkpoints", "max_skipped_steps"),
)


@dataclass(frozen=True)
class StageConfig:
    """The [tokenizer], [goal] or [policy] table. It has that task's tables, which `stage_configs` checks."""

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
    policy: StageConfig = field(default_factory=StageConfig)
    minutes: float = MINUTES  # about how long it trains on 2 cores, unless train.steps is set
    scale: int = 1
    frame_size: Size | None = None  # of each camera's view: a side, or the height and the width

    def __post_init__(self) -> None:
        require(self, 1, "scale", maximum=16)
        require(self, 0, "minutes", maximum=10**6)
        if self.frame_size is not None:
            check_frame_size(self.frame_size)
        if self.model.get("pretrained"):
            raise ValueError("model.pretrained is set, but this task trains from nothing. Use the recipe finetune.")
        for stage in ADDITIONS:
            if "pretrained" in getattr(self, stage).model:
                raise ValueError(f"{stage}.model.pretrained can't be set: it is the model that this run trains")
        if self.data.goal:
            raise ValueError("data.goal is set, but this task learns a goal cost instead. Use the task dynamics.")


def stage_folder(config: Config, stage: str) -> Path:
    return Path(config.train.out, "stages", stage)


def stage_configs(config: Config) -> dict[str, Any]:
    """Return each stage's `Config` by the name of its task."""
    data = asdict(config.data)
    shared = {key: getattr(config.train, key) for key in SHARED_KEYS}

    def tables_of(stage: str, own: StageConfig, model: dict[str, Any]) -> dict[str, Any]:
        train = shared | own.train | {"out": str(stage_folder(config, stage))}
        # `read_settings` lets text be a list, as in tokenizer.train.betas=0.9,0.95.
        return {"data": data} | read_settings({"model": own.model | model, "loss": own.loss, "train": train}, [])

    tokenizer_config = build(tokenizer.Config, tables_of("tokenizer", config.tokenizer, {}), "tokenizer")
    vq = build(CompressiveVQConfig, tokenizer_config.model.vq, "tokenizer.model.vq")
    view = view_size(vq.frame_size, _most_cameras(config.data))
    if config.frame_size and view != height_and_width(config.frame_size):
        raise InputError(f"tokenizer.model.vq.resolution is {vq.resolution}. Remove the key, and set frame_size.")

    model = config.model | {"tokenizer": str(config.model.get("tokenizer") or stage_folder(config, "tokenizer"))}
    train = asdict(config.train) | {"out": str(stage_folder(config, "dynamics"))}
    tables = {"data": data, "model": model, "loss": asdict(config.loss), "train": train}
    dynamics_config = build(dynamics.Config, tables | {"validation": asdict(config.validation)})

    goal_tables = tables_of("goal", config.goal, {"pretrained": str(stage_folder(config, "dynamics"))})
    goal_config = build(goal.Config, goal_tables, "goal")
    policy_tables = tables_of("policy", config.policy, {"pretrained": str(stage_folder(config, "goal"))})
    policy_config = build(policy.Config, policy_tables, "policy")
    return {"tokenizer": tokenizer_config, "dynamics": dynamics_config, "goal": goal_config, "policy": policy_config}


def choose(config: Config, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a new run's defaults, by their dotted keys. `settings` are the keys that were set to make `config`."""
    camera = _most_cameras(config.data)
    view = None if config.frame_size is None else height_and_width(config.frame_size)
    decoding = config.model.get("decoding")
    vq = config.tokenizer.model.get("vq", {})
    has_keypoints = bool(vq.get("fsq_levels") and vq.get("subtract_background") and config.data.sliding)  # by default
    if config.model.get("tokenizer"):
        given = files.load_tokenizer(files.find(str(config.model["tokenizer"]))).config
        has_keypoints = bool(given.keypoints)
        own_view = view_size(given.frame_size, camera)
        if view not in (None, own_view):
            own = side_or_pair(own_view)
            raise InputError(f"frame_size is {config.frame_size}, but model.tokenizer has {own}. Remove one.")
        view = own_view
        try:
            check_frame_size(view)
        except ValueError as error:
            raise InputError(f"model.tokenizer doesn't suit this recipe: {error}") from error
    has_stride = "stride" in settings["data"]
    may_be_random = decoding is None and has_keypoints and not config.model.get("tokenizer")
    surveys = []
    if view is None or not has_stride or may_be_random:
        surveys = survey(config.data, MAX_CHOSEN_FRAME_SIZE)

    if view is None:
        view = nearest_view(max((episode.size for episode in surveys), key=math.prod))
        shown = view[0] if view[0] == view[1] else f"{view[0]},{view[1]}"
        note(f"frame_size={shown}: the nearest to the episodes' own, up to {MAX_CHOSEN_FRAME_SIZE}")
    stride = config.data.stride
    if not has_stride:
        stride, reason = choose_stride(surveys, config.data.clip_frames)
        note(f"data.stride={stride}: {reason}")
    chosen: dict[str, Any] = {"frame_size": side_or_pair(view), "data.stride": stride}
    if config.model.get("context_frames") and not config.model.get("tokenizer"):
        chosen["tokenizer.model.vq.context_length"] = config.model["context_frames"]
    one_pass = decoding == "one_pass" or (decoding is None and has_keypoints)
    outcomes = count_outcomes(surveys, stride) if may_be_random else 1
    modes = convert(int, config.model.get("modes", dynamics.ModelConfig.modes), "model.modes")
    if outcomes > modes + 0.5:
        note(f"model.decoding=autoregressive: a step has about {outcomes:.0f} outcomes, and one pass can give {modes}")
        one_pass = False
    is_on_cpu = checked_device(config.train.device).type == "cpu"
    if one_pass and is_on_cpu and config.train.precision is None and bfloat16_available():
        # It is about three times as fast for the transformer's products and for Muon, and no faster for convolutions.
        chosen |= {"train.precision": "bf16"} | {f"{stage}.train.precision": "fp32" for stage in ("tokenizer", "goal")}
    finer = one_pass and not {"block_out_channels", "stem_stride"} & vq.keys()  # each of those depends on the other
    return chosen | sizes(view, view_count(camera), config.scale, config.train.steps, config.minutes, one_pass, finer)


def chosen_before(recorded: dict[str, Any]) -> dict[str, Any]:
    """Return a resumed run's defaults, from its config.json. Neither new episodes nor a new release changes them."""
    prefixes = ("model.", "loss.", "tokenizer.", "goal.", "policy.")
    keys: tuple[str, ...] = ("frame_size", "minutes", "data.stride", "data.old_rules")
    keys += tuple(f"train.{key}" for key in ("steps", "epochs", "batch_size", "lr", "precision"))
    return {key: value for key, value in dotted(recorded) if key in keys or key.startswith(prefixes)}


def completed(config: Config, settings: dict[str, Any], defaults: dict[str, Any]) -> Config:
    """Return `config` with `defaults` for the keys that `settings`, which it was made from, leaves open."""
    overrides = [(key, value) for key, value in dotted(settings) if value is not None or key not in defaults]
    overrides.append(("train.out", config.train.out))
    table = read_settings(defaults, overrides)
    del table["task"]
    return build(Config, table)


def _most_cameras(data: DataConfig) -> Camera:
    """Return the cameras of the data set that has most. The others' frames are stretched to its shape."""
    return max((part.camera for _, part in data.parts().values()), key=view_count)


def check_stages(config: Config) -> None:
    """Refuse now all that a stage would refuse as it begins, whatever its episodes, so that none fails after hours."""
    stages = stage_configs(config)
    for stage in stages.values():
        check_extras(stage.train.log_to)
        checked_device(stage.train.device)
        make_optimizers(nn.Linear(1, 1), stage.train)  # 8-bit AdamW is an extra

    model = stages["dynamics"].model
    vq = build(CompressiveVQConfig, stages["tokenizer"].model.vq, "tokenizer.model.vq")
    if config.model.get("tokenizer"):
        vq = files.load_tokenizer(files.find(model.tokenizer)).config
    elif (model.context_frames or 0) > vq.context_length:
        raise InputError(
            f"model.context_frames is {model.context_frames}, but the tokenizer's context_length is"
            f" {vq.context_length}. Remove one, or set a new train.out if that stage has begun."
        )
    load_scoring(config.validation, config.data.clip_frames, vq.frame_size, torch.device("cpu"))
    dynamics.decoding_for(vq, model.decoding)
    layout = TokenLayout.of(vq)
    llama = build(LlamaConfig, model.llama | {"vocab_size": layout.vocab_size}, "model.llama")
    check_sizes(lambda: Dynamics(llama, layout), "model.llama")
    cost = stages["goal"].model
    cost_sizes = (layout.frame_tokens, layout.dynamics_codes, vq.code_size, cost.hidden_size, cost.output_size)
    check_sizes(lambda: GoalCost(GoalCostConfig(*cost_sizes)), "goal.model")
