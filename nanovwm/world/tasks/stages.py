"""The task `world`: train a tokenizer, a transformer, a goal cost and a policy, one after another, as one run.

    config.json          the recipe, with all that was chosen from the episodes
    stages/tokenizer/    an ordinary run of each task, with its own logs, samples and checkpoints
    stages/dynamics/
    stages/goal/
    stages/policy/
    model/               a copy of the last stage's

The run keeps no count of its stages. It resumes each in turn, and a finished one has no step left.

`choose` takes the frame size and the stride from the episodes, and sizes.py gives the sizes, batches and steps that
follow. A resumed run takes them all from its config.json.
"""

import math
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import ranks
from ...data.cameras import view_count, view_size
from ...data.episodes import Camera
from ...data.frame_arrays import Size, height_and_width, side_or_pair
from ...devices import checked_device
from ...fast.layers import bfloat16_available
from ...formats.runs import checkpoints_of, exported_step, step_of
from ...formats.schema import build, require
from ...formats.weights import check_sizes, read_json, write_json
from ...messages import InputError, note
from ...models.compressive_vq import CompressiveVQConfig
from ...models.dynamics import Dynamics, TokenLayout
from ...models.goal_cost import GoalCost, GoalCostConfig
from ...models.llama import LlamaConfig
from ...training import checkpoints, exports, run_folder, upgrade
from ...training.config import TrainConfig
from ...training.logs import check_extras
from ...training.loop import Stage, Stopped
from ...training.optim import make_optimizers
from ...training.recipe import as_json, dotted, read_settings
from .. import files
from ..data.config import DataConfig
from ..data.dataset import Mixture
from ..data.states import state_size
from ..data.survey import choose_stride, survey
from ..model import WorldModel
from . import dynamics, goal, policy, tokenizer
from .sizes import MAX_CHOSEN_FRAME_SIZE, MINUTES, check_frame_size, nearest_view, sizes
from .validation import ValidationConfig, load_scoring
from .video import OtherEpisodes

# api.train_task: from a task's name, its config, what to resume, an earlier `Task.history` and the stages that follow,
# to a late signal.
TrainTask = Callable[[str, Any, str | None, dict[str, Any] | None, list[Stage]], int]
# The tables that a stage's checkpoints depend on, besides [data].
TABLES = {"tokenizer": ["tokenizer"], "dynamics": ["model", "loss", "train"], "goal": ["goal"], "policy": ["policy"]}
TRANSFORMER_RECORD = ".transformer.json"  # in a later stage's folder: the transformer's checkpoint that it builds on
ADDITIONS = ("goal", "policy")  # the stages that add a network to the finished transformer
# The keys of [train] that the other stages take too, unless their own tables set them.
SHARED_KEYS = (
    *("seed", "device", "parallel", "precision", "tf32", "compile", "gradient_checkpointing", "workers"),
    *("micro_batch_size", "log_every", "log_to", "validate_every", "validate_first_step"),
    *("save_every", "save_model", "keep_checkpoints", "max_skipped_steps"),
)

# The time that a stage takes over one clip, roughly, as measured on a CPU at the default sizes.
CLIP_COSTS = {"tokenizer": 1.5, "dynamics": 1.0, "goal": 0.075}
ONE_PASS_CLIP_COSTS = {"tokenizer": 10.0, "dynamics": 1.0, "goal": 0.5, "policy": 4.0}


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


def run(config: Config, settings: dict[str, Any], resume: str | None, train_task: TrainTask) -> None:
    """Train every stage that is left. `settings` are the recipe's keys that `config` was built from."""
    out = Path(config.train.out)
    if resume not in (None, run_folder.LATEST) and Path(resume).expanduser().resolve() != out.resolve():
        raise InputError(f"a world run goes on only from its own newest checkpoints, not {resume}. Use --resume alone.")

    with ExitStack() as cleanup:
        config = ranks.on_rank0(lambda: _begin(config, settings, resume, cleanup))
        stages = stage_configs(config)

        def train_stage(stage: str, number: int, previous: str | None) -> None:
            note(f"stage {number} of 4: {stage}")
            history = ranks.on_rank0(lambda: _split_of(config, previous))
            has_begun = ranks.on_rank0(lambda: run_folder.is_used(stage_folder(config, stage)))
            costs = ONE_PASS_CLIP_COSTS if stages["dynamics"].model.decoding == "one_pass" else CLIP_COSTS
            later = [Stage(stages[name].train, costs[name] / costs[stage]) for name in list(costs)[number:]]
            try:
                late_signal = train_task(stage, stages[stage], run_folder.LATEST if has_begun else None, history, later)
            except OtherEpisodes as error:
                # Episodes may be removed between stages, so no one set of them need suit every stage.
                is_finished = ranks.on_rank0(lambda: _is_finished(config, stage, stages[stage].train))
                if is_finished and (stage in ADDITIONS or not error.has_new):
                    note(f"the {stage} stage is finished, and stays as it is, though its episodes have changed")
                    return
                if stage not in ADDITIONS:
                    raise
                note(f"the {stage} stage began on other episodes, so it begins again")
                ranks.on_rank0(lambda: _drop_if_outdated(config, stage, always=True))
                late_signal = train_task(stage, stages[stage], None, history, later)
            if late_signal:
                note(f"stopped after the {stage} stage. To go on, run the same command with --resume.")
                raise Stopped(128 + late_signal)

        # Once the transformer has learned the codes, the tokenizer must stay as it is.
        if config.model.get("tokenizer") or ranks.on_rank0(lambda: _newest(config, "dynamics")):
            note(f"stage 1 of 4: the tokenizer in {stages['dynamics'].model.tokenizer} stays as it is")
        else:
            if stages["dynamics"].model.states:
                _check_states(stages["tokenizer"])
            train_stage("tokenizer", 1, previous=None)

        train_stage("dynamics", 2, previous="tokenizer")
        model = stage_folder(config, "dynamics") / "model"

        if any(dataset.action_size for dataset in files.load_metadata(model).datasets.values()):
            ranks.on_rank0(lambda: _drop_if_outdated(config, "goal"))
            train_stage("goal", 3, previous="dynamics")
            model = stage_folder(config, "goal") / "model"
        else:
            note("stage 3 of 4: no goal cost is trained, as there are no actions to plan")

        fault = _no_policy(model)
        if fault is None:
            ranks.on_rank0(lambda: _drop_if_outdated(config, "policy"))
            train_stage("policy", 4, previous="dynamics")
            model = stage_folder(config, "policy") / "model"
        else:
            note(f"stage 4 of 4: no policy is trained, as {fault}")

        def export(folder: Path) -> None:
            shutil.copytree(model, folder / "model")

        ranks.on_rank0(lambda: exports.publish(out, export))


def _no_policy(model: Path) -> str | None:
    """Return why the transformer's `model` gets no policy, if it doesn't."""
    fault = policy.cannot_have_policy(files.load_metadata(model))
    if fault is None and not WorldModel.from_pretrained(model).predicts_rewards:
        return "it has no reward head"
    return fault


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
    chosen: dict[str, Any] = {"frame_size": side_or_pair(view), "data.stride": stride}
    if config.model.get("context_frames") and not config.model.get("tokenizer"):
        chosen["tokenizer.model.vq.context_length"] = config.model["context_frames"]
    one_pass = decoding == "one_pass" or (decoding is None and has_keypoints)
    is_on_cpu = checked_device(config.train.device).type == "cpu"
    if one_pass and is_on_cpu and config.train.precision is None and bfloat16_available():
        # It is about three times as fast for the transformer's products, and no faster for the other stages.
        chosen |= {"train.precision": "bf16"} | {
            f"{stage}.train.precision": "fp32" for stage in ("tokenizer", *ADDITIONS)
        }
    return chosen | sizes(view, view_count(camera), config.scale, config.train.steps, config.minutes, one_pass)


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


def _check_states(tokenizer_config: Any) -> None:
    """Refuse episodes without usable states now, and not after the tokenizer's stage. It reuses what this decodes."""
    size = tokenizer_config.model.vq["resolution"]
    for dataset in Mixture(tokenizer_config.data, size).datasets:
        state_size(dataset.sources)


def _begin(config: Config, settings: dict[str, Any], resume: str | None, cleanup: ExitStack) -> Config:
    """Check that the run can start, lock its folder until `cleanup` ends, and return and record the complete config."""
    out = Path(config.train.out)
    recorded = _recorded(config, resume)
    if recorded is None:
        config = completed(config, settings, choose(config, settings))
    else:
        config = completed(config, settings, chosen_before(recorded))
        _check_same_run(config, recorded)
    check_stages(config)

    cleanup.enter_context(run_folder.locked(out))
    if _recorded(config, resume) != recorded:
        raise InputError(f"another run has just written to {out}. Try again, or set train.out.")
    newest = _newest(config, "dynamics")
    step = checkpoints.read_state(newest)["progress"]["step"] if newest else 0
    run_folder.record(out, as_json("world", config), step)
    return config


def _recorded(config: Config, resume: str | None) -> dict[str, Any] | None:
    """Return the recipe of the run to resume, or None to begin one. Raises if that would overwrite other work."""
    out = Path(config.train.out)
    if not run_folder.is_used(out):
        return None
    recorded = read_json(out / "config.json") if (out / "config.json").is_file() else {}
    if recorded.get("task") != "world" or "origin" not in recorded:
        raise InputError(f"{out} already exists, and is no run of the task world. Set train.out=FOLDER.")
    if not (out / "model").exists() and not any(out.glob("stages/*/config.json")):
        return None  # it failed before its first step, as on a mistake in [data], so there is nothing to keep
    if resume is None:
        raise run_folder.already_exists(out)
    recorded = upgrade.upgraded_world(recorded)
    if (out / "model").exists() and not _newest(config, "dynamics"):
        raise InputError(f"{out} has no checkpoint to resume. Set train.out=FOLDER for a new run.")

    transformer_recipe = stage_folder(config, "dynamics") / "config.json"
    if transformer_recipe.is_file():  # it has the length that was last accepted, and not merely asked for
        accepted = read_json(transformer_recipe)["train"]
        recorded["train"] |= {"steps": accepted["steps"], "epochs": accepted["epochs"]}
    return recorded


def _check_same_run(config: Config, recorded: dict[str, Any]) -> None:
    """Raise if `config` changes what a stage has already trained with. A stage that hasn't begun may change freely."""
    out = Path(config.train.out)
    recipe = as_json("world", config)
    names = ["scale", "frame_size", "data"]
    for stage, tables in TABLES.items():
        if run_folder.is_used(stage_folder(config, stage)):
            names += tables
    if config.minutes != recorded.get("minutes", config.minutes):
        raise InputError(f"{out} began with minutes={recorded['minutes']:g}. To train it for longer, set train.steps.")
    run_folder.changes({name: recorded.get(name) for name in names}, {name: recipe[name] for name in names}, out)

    if _newest(config, "dynamics"):
        for key in ("steps", "epochs"):
            if recorded["tokenizer"]["train"].get(key) != config.tokenizer.train.get(key):
                raise InputError(
                    f"tokenizer.train.{key} can't change, as the transformer in {out} has learned this tokenizer's"
                    " codes. Remove the key, or set a new train.out."
                )


def _newest(config: Config, stage: str) -> Path | None:
    """Return a stage's newest checkpoint, if it has any."""
    found = checkpoints_of(stage_folder(config, stage))
    return found[-1] if found else None


def _is_finished(config: Config, stage: str, train: TrainConfig) -> bool:
    """Return whether a stage has exported its last step, and `train` asks for no more."""
    newest = _newest(config, stage)
    if newest is None or not (stage_folder(config, stage) / "model").is_dir():
        return False
    saved = checkpoints.read_state(newest)["recipe"]["train"]
    is_as_long = (saved["steps"], saved["epochs"]) == (train.steps, train.epochs)
    return is_as_long and exported_step(stage_folder(config, stage)) >= step_of(newest)


def _split_of(config: Config, stage: str | None) -> dict[str, Any] | None:
    """Return which episodes a stage trained on and held out, for the next one to keep to."""
    newest = _newest(config, stage) if stage else None
    if newest is None:
        return None
    return {"splits": checkpoints.read_state(newest)["history"]["splits"]}


def _drop_if_outdated(config: Config, stage: str, always: bool = False) -> None:
    """Delete one of ADDITIONS if the transformer has trained further since it began, so that it is trained again."""
    folder = stage_folder(config, stage)
    record = folder / TRANSFORMER_RECORD
    newest = _newest(config, "dynamics")
    assert newest is not None
    current = {"checkpoint": newest.name, "checksums": checkpoints.read_state(newest)["checksums"]}
    if record.is_file() and read_json(record) == current and not always:
        return
    if folder.exists():
        shutil.rmtree(folder)
    write_json(record, current)
