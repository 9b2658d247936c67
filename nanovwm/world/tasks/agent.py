"""The task `agent`: collect episodes, train a world model on them and a policy inside it, and go round again.

    episodes/round-01/ ...   what each round collected: at random until there is a policy, and then with the last one
    rounds/01/tokenizer/     an ordinary run of each task, on all episodes so far, from the last round's weights
    rounds/01/dynamics/
    rounds/01/policy/
    model/                   a copy of the last round's

With demonstrations, the first round replays their actions, and trains nothing.
The run keeps no count of its progress. It goes through every round, and skips what its folders already hold.
"""

import math
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ... import ranks
from ...data.collect import collect
from ...data.demonstrations import copy_demonstrations
from ...data.environments import with_kwargs
from ...data.episodes import Camera
from ...data.find import read_episodes
from ...data.frame_arrays import Size, height_and_width
from ...data.recording import FramePolicy
from ...formats.schema import build, require
from ...formats.weights import read_json, write_json
from ...messages import InputError, note
from ...training import exports, run_folder
from ...training.config import TrainConfig
from ...training.loop import Stopped
from ...training.recipe import as_json
from .. import files
from ..control.acting import Acting, Replaying
from ..metrics import returns
from ..model import WorldModel
from .settings import Config as WorldConfig
from .settings import check_stages, choose, chosen_before, completed, stage_configs
from .sizes import nearest_view
from .stages import TrainTask

DEMONSTRATIONS = "episodes/demonstrations"  # their copy, in the run's folder
STAGES = ("tokenizer", "dynamics", "policy")
# The fraction of the first round's steps that a stage gets in each later one. Only the policy has as much to learn.
LATER_SHARES = {"tokenizer": 0.1, "dynamics": 0.625, "policy": 1.25}
USUAL_ROUND = 2500  # of the model's steps. After a longer one, stages are longer by the square root
RANDOM_STEPS = 5000  # if so many show no reward, a policy is trained to explore. Until then, random steps are cheaper


@dataclass(frozen=True)
class EnvConfig:
    """The [env] table of a recipe."""

    id: str  # as `collect` takes it
    kwargs: dict[str, Any] = field(default_factory=dict)
    steps: int = 100_000  # of the environment, in all rounds
    rounds: int = 10
    max_steps: int = 5000  # of an episode
    size: Size = 64  # of each camera's stored frames
    camera: Camera = None
    demonstrations: str | None = None  # episodes to train on from the first round, and to imitate

    def __post_init__(self) -> None:
        require(self, 1, "steps", "max_steps", maximum=10**9)
        require(self, 1, "rounds", maximum=99)
        if self.steps < 100 * self.rounds:
            raise ValueError(f"steps is {self.steps}, but each of the {self.rounds} env.rounds needs 100 or more")


@dataclass(frozen=True)
class Config:
    """A whole recipe. All but `env` are the keys of the task `world`, for the first round."""

    env: EnvConfig
    data: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    loss: dict[str, Any] = field(default_factory=dict)
    train: TrainConfig = field(default_factory=TrainConfig)
    tokenizer: dict[str, Any] = field(default_factory=dict)
    goal: dict[str, Any] = field(default_factory=dict)
    policy: dict[str, Any] = field(default_factory=dict)
    minutes: float = WorldConfig.minutes
    scale: int = 1
    frame_size: Size | None = None

    def __post_init__(self) -> None:
        if self.data.get("path") or self.data.get("mixture"):
            raise ValueError("data.path is this run's own episodes. Give others as env.demonstrations.")


def run(config: Config, settings: dict[str, Any], resume: str | None, train_task: TrainTask) -> None:
    """Go through every round that is left. `settings` are the recipe's keys that `config` was built from."""
    out = Path(config.train.out)
    env = config.env
    base = config.model.get("pretrained")  # the model that the next round builds on
    actor = None  # the model whose policy collects, once there is one
    with ExitStack() as cleanup:
        ranks.on_rank0(lambda: _begin(config, settings, resume, cleanup))
        for number in range(1, env.rounds + 1):
            began = time.perf_counter()
            has_rewards = _collect_round(config, number, actor)
            if _replays(env, number):  # a model needs the next round's random actions too
                continue
            if not has_rewards and not _is_time_to_explore(env, number, out):
                continue
            configs = stage_configs(ranks.on_rank0(lambda: _world_config(config, settings)))
            folder = out / "rounds" / f"{number:02}"
            was_begun = ranks.on_rank0(folder.exists)  # then its time here says little
            length = math.sqrt(max(1, env.steps / env.rounds / configs["dynamics"].data.stride / USUAL_ROUND))
            for stage in STAGES:
                own = _stage_config(stage, configs[stage], length, folder, base, actor, has_rewards)
                _train_stage(f"round {number} of {env.rounds}", stage, own, train_task)

            if not was_begun and number < env.rounds:
                seconds = (time.perf_counter() - began) * (1 if actor else 0.5 * length)  # of each round to come
                note(f"about {(env.rounds - number) * seconds / 60:.0f} min left for the other rounds")
            base, actor = str(folder / "dynamics/model"), str(folder / "policy/model")

        assert actor is not None
        ranks.on_rank0(lambda: exports.publish(out, _copier(Path(actor))))


def _replays(env: EnvConfig, number: int) -> bool:
    """Whether round `number` replays the demonstrations' actions.

    Demonstrations seldom look just like the environment. If only they succeed, the networks tell success by their look.
    Replays give successes that look like the environment.
    """
    return bool(env.demonstrations) and number == 1 < env.rounds


def _is_time_to_explore(env: EnvConfig, number: int, out: Path) -> bool:
    """Say that round `number` left nothing to learn, and return whether to train a policy that explores."""
    if number == env.rounds:
        raise InputError(
            f"{env.id} gave the same reward at every one of {env.steps:,} steps, so there is nothing to learn."
            f" Check its rewards, or give env.demonstrations. The episodes are in {out / 'episodes'}."
        )
    is_time = env.steps * number // env.rounds >= RANDOM_STEPS
    how = "with a policy that seeks new states" if is_time else "at random"
    note(f"every step so far gave the same reward, and none ended the task, so the next round explores {how}")
    return is_time


def _copier(model: Path) -> Callable[[Path], None]:
    def export(folder: Path) -> None:
        shutil.copytree(model, folder / "model")

    return export


def _collect_round(config: Config, number: int, actor: str | None) -> bool:
    """Collect what the round still lacks, and report the returns. Return whether there are rewards to learn from."""
    out = Path(config.train.out)
    env = config.env
    folder = out / "episodes" / f"round-{number:02}"

    def work() -> bool:
        wanted = env.steps * number // env.rounds - env.steps * (number - 1) // env.rounds
        missing = wanted - sum(len(rewards) for rewards in returns.rewards_in(folder))
        if missing > 0:
            policy, how = _collector(config, number, actor)
            note(f"round {number} of {env.rounds}: collecting {how}")
            options: dict[str, Any] = {"max_steps": env.max_steps, "camera": env.camera, "env_kwargs": env.kwargs}
            # With one worker, each episode is in the folder as soon as it ends.
            seed = config.train.seed * env.rounds + number
            collect(env.id, folder, None, policy, height_and_width(env.size), seed, steps=missing, workers=1, **options)
        returns.report(out, number, env.camera)

        so_far = [out / DEMONSTRATIONS, *sorted((out / "episodes").glob("round-*"))[:number]]
        return returns.can_differ(so_far)

    return ranks.on_rank0(work)


def _collector(config: Config, number: int, actor: str | None) -> tuple[FramePolicy | None, str]:
    """Return what acts in round `number`, and words for that."""
    if actor:
        return Acting(WorldModel.from_pretrained(actor)), "with the policy"
    if _replays(config.env, number):
        episodes = read_episodes(Path(config.train.out, DEMONSTRATIONS), config.env.camera)
        actions = [episode.actions for episode in episodes if episode.actions is not None]
        return Replaying(actions), "with the demonstrations' actions"
    return None, "at random"


def _train_stage(label: str, stage: str, config: Any, train_task: TrainTask) -> None:
    folder = Path(config.train.out)
    if ranks.on_rank0((folder / "model").exists):
        return
    note(f"{label}: {stage}")
    resume = run_folder.LATEST if ranks.on_rank0(lambda: run_folder.is_used(folder)) else None
    late_signal = train_task(stage, config, resume, None, [])
    if late_signal:
        note("stopped. To go on, run the same command with --resume.")
        raise Stopped(128 + late_signal)


def _stage_config(
    stage: str, first: Any, length: float, folder: Path, base: str | None, actor: str | None, has_rewards: bool
) -> Any:
    """Return a stage's config for the round in `folder`, given the `first` round's, and the model to build on.

    A later round's steps are `length` times its usual share.
    """
    model = first.model
    if stage == "tokenizer" and base:
        model = replace(model, pretrained=base, vq={})
    elif stage == "dynamics":
        model = replace(model, tokenizer=str(folder / "tokenizer"), check_tokenizer=False)
        model = replace(model, pretrained=base, llama={}) if base else model
    elif stage == "policy":
        model = replace(model, pretrained=str(folder / "dynamics"), policy=actor)
        first = replace(first, loss=replace(first.loss, explore=first.loss.explore or not has_rewards))

    train = replace(first.train, out=str(folder / stage))
    if actor and train.steps:  # at half the rate, so that the codes keep their meaning for the policy
        train = replace(train, steps=max(1, round(train.steps * LATER_SHARES[stage] * length)), lr=train.lr / 2)
    return replace(first, model=model, train=train)


def _world_settings(config: Config, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe's keys as those of a `world` run on this run's episodes."""
    world = {key: value for key, value in settings.items() if key != "env"}
    world["data"] = {"camera": config.env.camera} | config.data | {"path": str(Path(config.train.out, "episodes"))}
    world["model"] = {key: value for key, value in config.model.items() if key != "pretrained"}
    world["model"]["decoding"] = "one_pass"  # however random the episodes are, as no other can have a policy
    world["train"] = settings.get("train", {}) | {"out": config.train.out}
    if config.env.demonstrations:
        folder = str(Path(config.train.out, DEMONSTRATIONS))
        world["policy"] = config.policy | {"loss": config.policy.get("loss", {}) | {"demonstrations": folder}}
    if config.model.get("pretrained"):  # it gives the frame size and the stride
        world["model"]["tokenizer"] = config.model["pretrained"]
        for info in files.load_metadata(files.find(config.model["pretrained"])).datasets.values():
            world["data"].setdefault("stride", info.stride)
    return world


def _world_config(config: Config, settings: dict[str, Any]) -> WorldConfig:
    """Return the first round's complete config. What it chooses from the episodes is kept in world.json."""
    record = Path(config.train.out, "world.json")
    complete = _completed(_world_settings(config, settings), read_json(record) if record.exists() else None)
    write_json(record, as_json("world", complete))
    return complete


def _completed(world: dict[str, Any], recorded: dict[str, Any] | None) -> WorldConfig:
    given = build(WorldConfig, {key: value for key, value in world.items() if key != "task"})
    chosen = choose(given, world) if recorded is None else chosen_before(recorded)
    complete = completed(given, world, chosen)
    check_stages(complete)
    return complete


def _begin(config: Config, settings: dict[str, Any], resume: str | None, cleanup: ExitStack) -> None:
    """Check that the run can start, lock its folder until `cleanup` ends, and copy any demonstrations into it."""
    out = Path(config.train.out)
    if resume not in (None, run_folder.LATEST):
        raise InputError(f"an agent run goes on only from its own folder, not {resume}. Use --resume alone.")
    recipe = as_json("agent", config)
    if any(out.glob("episodes/*/*.npz")):
        if resume is None:
            raise run_folder.already_exists(out)
        recorded = read_json(out / "config.json")
        recorded.pop("origin", None)
        run_folder.changes(recorded, recipe, out)
    elif any(path.name not in ("config.json", "episodes") for path in out.glob("[!.]*")) or out.is_file():
        raise InputError(f"{out} already exists, and is no run of the task agent. Set train.out=FOLDER.")

    # Refuse a mistyped key or an unfit model now, and not after the first round's episodes.
    base = config.model.get("pretrained")
    decoding = files.load_metadata(files.find(base)).decoding if base else config.model.get("decoding", "one_pass")
    if decoding != "one_pass":
        raise InputError(f"a policy is learned only in a one-pass model, and {base or 'model.decoding'} is {decoding}")
    trial = _world_settings(config, settings)
    trial["data"].setdefault("stride", 1)  # with this and a frame size, no episode is needed
    if not base and not config.frame_size:
        trial["frame_size"] = list(nearest_view(height_and_width(config.env.size)))
    _completed(trial, recorded=None)

    cleanup.enter_context(run_folder.locked(out))
    run_folder.record(out, recipe, step=0)
    env, folder = config.env, out / DEMONSTRATIONS
    if env.demonstrations and not folder.exists():
        copy_demonstrations(env.demonstrations, folder, with_kwargs(env.id, env.kwargs), env.size, env.camera)
