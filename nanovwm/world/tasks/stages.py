"""The task `world`: train a tokenizer, a transformer, a goal cost and a policy, one after another, as one run.

    config.json          the recipe, with all that was chosen from the episodes
    stages/tokenizer/    an ordinary run of each task, with its own logs, samples and checkpoints
    stages/dynamics/
    stages/goal/
    stages/policy/
    model/               a copy of the last stage's

The run keeps no count of its stages. It resumes each in turn, and a finished one has no step left.

settings.py has the recipe's keys, and chooses those that it leaves open.
"""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ... import ranks
from ...formats.runs import checkpoints_of, exported_step, step_of
from ...formats.weights import read_json, write_json
from ...messages import InputError, note
from ...training import checkpoints, exports, run_folder, upgrade
from ...training.config import TrainConfig
from ...training.loop import Stage, Stopped
from ...training.recipe import as_json
from .. import files
from ..data.dataset import Mixture
from ..data.states import state_size
from ..model import WorldModel
from . import policy
from .settings import ADDITIONS, Config, check_stages, choose, chosen_before, completed, stage_configs, stage_folder
from .video import OtherEpisodes

# api.train_task: from a task's name, its config, what to resume, an earlier `Task.history` and the stages that follow,
# to a late signal.
TrainTask = Callable[[str, Any, str | None, dict[str, Any] | None, list[Stage]], int]
# The tables that a stage's checkpoints depend on, besides [data].
TABLES = {"tokenizer": ["tokenizer"], "dynamics": ["model", "loss", "train"], "goal": ["goal"], "policy": ["policy"]}
TRANSFORMER_RECORD = ".transformer.json"  # in a later stage's folder: the transformer's checkpoint that it builds on


# The time that a stage takes over one clip, roughly, as measured on a CPU at the default sizes.
CLIP_COSTS = {"tokenizer": 1.5, "dynamics": 1.0, "goal": 0.075}
ONE_PASS_CLIP_COSTS = {"tokenizer": 10.0, "dynamics": 1.0, "goal": 0.5, "policy": 5.0}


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
            has_rewards = ranks.on_rank0(lambda: _may_learn_rewards(config))
            to_come = [name for name in list(costs)[number:] if name != "policy" or has_rewards]
            later = [Stage(stages[name].train, costs[name] / costs[stage]) for name in to_come]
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


def _may_learn_rewards(config: Config) -> bool:
    """For the time left. Only a finished tokenizer's record says whether the episodes have rewards."""
    model = stage_folder(config, "tokenizer") / "model"
    has_rewards = not model.exists() or any(info.rewards for info in files.load_metadata(model).datasets.values())
    return has_rewards and config.loss.reward > 0


def _no_policy(model: Path) -> str | None:
    """Return why the transformer's `model` gets no policy, if it doesn't."""
    fault = policy.cannot_have_policy(files.load_metadata(model))
    if fault is None and not WorldModel.from_pretrained(model).predicts_rewards:
        return "it has no reward head"
    return fault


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
