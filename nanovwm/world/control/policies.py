"""Judge policies inside a world model, and measure whether that ranks them as the real environment does.

Each policy runs from the same first frames in both. The two mean returns are then compared across policies, by
Pearson's r and by the mean maximum rank violation (MMRV) of SIMPLER (Li et al. 2024).

Shapes: P policies, N starts, B observations at once, C context frames.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from ...arguments import as_tensor, checked_count
from ...data.environments import EVALUATION_SEEDS, with_kwargs
from ...data.frame_arrays import Size
from ...formats.pictures import as_floats
from ...messages import InputError, progress
from ..checks import MAX_FRAMES
from ..model import WorldModel
from .controller import CONFIDENCE, mean_interval
from .env import WorldVectorEnv, indexed
from .goals import Start
from .real_env import RealEnv
from .real_world import open_environment, robot_states
from .trials import Trial, run_trials

Policy = Callable[[Any], Any]  # observations, uint8 [B, H, W, 3] or a dict of those and the states, to B actions
MAX_STARTS = 4096
MIN_POLICIES = 3  # any two points lie on a line
ENOUGH_POLICIES = 5


@dataclass(frozen=True)
class Comparison:
    """What `compare_policies` found. Printed, it is a table."""

    model_returns: dict[str, np.ndarray]  # [N] for each policy
    real_returns: dict[str, np.ndarray]
    pearson: float | None  # None where it would mean nothing
    mmrv: float | None  # in the units of a return
    warnings: list[str]

    def __str__(self) -> str:
        lines = [f"| Policy | Return in the model ({CONFIDENCE:.0%} interval) | Real return |", "|---|---|---|"]
        for name, real in self.real_returns.items():
            lines.append(f"| {name} | {describe(self.model_returns[name])} | {describe(real)} |")
        lines.append("")
        if self.pearson is not None:
            lines.append(f"Pearson's r: {self.pearson:.3f}")
        if self.mmrv is not None:
            lines.append(f"MMRV: {self.mmrv:.3g}")
        lines += [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join(lines)


def compare_policies(
    model: WorldModel,
    env: Any,
    policies: Mapping[str, Policy],
    *,
    starts: int = 50,
    max_steps: int = 50,
    seed: int = 0,
    observation_size: Size | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Comparison:
    """Run each of `policies` from the same `starts`, in `model` and in `env`, a Gymnasium environment or its ID.

    The starts are resets with seeds that `collect` never uses. Both worlds stop after `max_steps` of the model's steps,
    or at the environment's registered time limit. `options` are `WorldVectorEnv`'s, such as `reward` or `temperature`.
    """
    if not isinstance(policies, Mapping) or not policies or not all(callable(policy) for policy in policies.values()):
        raise InputError('policies must be functions by name, such as {"ppo": lambda frames: ppo.predict(frames)[0]}')
    starts = checked_count(starts, "starts", MAX_STARTS, least=2)  # an interval needs two
    max_steps = checked_count(max_steps, "max_steps", MAX_FRAMES)
    seed = checked_count(seed, "seed", len(EVALUATION_SEEDS) - starts, least=0)
    seeds = EVALUATION_SEEDS[seed : seed + starts]
    stride = model.dataset.stride

    bounds = options.get("bounds")
    with open_environment(model, with_kwargs(env, env_kwargs), bounds) as environment:
        real = RealEnv(environment.env, model, bounds=bounds, observation_size=observation_size)
        if environment.step_limit is not None:
            max_steps = min(max_steps, max(environment.step_limit // stride, 1))
        resets = [environment.reset(start) for start in seeds]
        frames = np.stack([step.frame for step in resets])  # [N, H, W, 3]
        is_repeatable = np.array_equal(environment.reset(seeds[0]).frame, frames[0])

        # A reset shows one frame. A model that takes more is given it C times, as of a world at rest.
        contexts = as_floats(frames)[:, None].expand(-1, model.context_frames, -1, -1, -1)
        states = robot_states(model, resets)
        if states is not None:
            states = states[:, None].repeat(model.context_frames, axis=1)
        imagined = WorldVectorEnv(model, contexts, starts, observation_size=observation_size, states=states, **options)

        budget = max_steps * stride
        model_returns = {}
        real_returns = {}
        cut_short = 0
        for name, policy in progress(policies.items(), "judging", "policy"):
            model_returns[name] = returns_in_model(imagined, policy, max_steps, seed)
            trials = real_trials(real, policy, seeds, budget)
            real_returns[name] = np.array([sum(trial.rewards) for trial in trials])
            for trial in trials:
                cut_short += len(trial.rows) <= budget - stride and not trial.seen[-1].terminated

    comparison = compare_returns(model_returns, real_returns)
    if not is_repeatable:
        comparison.warnings.append("the environment starts differently from one seed, so the starts were not shared")
    if cut_short:
        comparison.warnings.append(
            f"{cut_short} real episodes were truncated before step {max_steps}, where the model's went on."
            " Lower max_steps."
        )
    return comparison


def act(policy: Policy, observations: Any) -> Any:
    """Return the policy's actions [B, A]."""
    actions = as_tensor(policy(observations), "a policy's actions")
    B = len(observations["pixels"] if isinstance(observations, dict) else observations)
    if actions.shape[:1] != (B,):
        raise InputError(f"a policy must return an action for each of its {B} frames, but gave {list(actions.shape)}")
    return actions.reshape(B, -1)


def returns_in_model(envs: WorldVectorEnv, policy: Policy, max_steps: int, seed: int) -> np.ndarray:
    """Return the summed rewards [N] of one episode from each start, all in one batch."""
    N = envs.num_envs
    envs.reset(seed=seed, options={"start": np.arange(N)})
    returns = np.zeros(N)
    running = np.ones(N, bool)
    for _ in range(max_steps):
        rewards, terminated = envs.advance(act(policy, envs.observations))
        returns[running] += rewards[running]
        running &= ~terminated
        if not running.any():
            break
    return returns


def real_trials(env: RealEnv, policy: Policy, seeds: Sequence[int], budget: int) -> list[Trial]:
    """Run one episode from each reset seed in turn, for up to `budget` of the environment's own steps."""

    def controller(trials: list[Trial]) -> np.ndarray:
        observation = env.observation_of(trials[0].seen[-1])
        return env.rows_of(act(policy, indexed(observation, np.newaxis)))[None]

    return run_trials(controller, [env.environment], [Start(seed, []) for seed in seeds], budget, None, "real")


def compare_returns(model_returns: dict[str, np.ndarray], real_returns: dict[str, np.ndarray]) -> Comparison:
    """Return r and MMRV of the policies' mean returns, with a warning for whatever makes them mean little."""
    imagined = np.array([returns.mean() for returns in model_returns.values()])  # [P]
    real = np.array([returns.mean() for returns in real_returns.values()])
    P = len(real)

    problem = None
    if not np.isfinite(imagined).all() or not np.isfinite(real).all():
        problem = "some returns are NaN or infinite"
    elif P < MIN_POLICIES:
        problem = f"that takes at least {MIN_POLICIES} policies"
    elif is_constant(real):
        problem = "every policy has the same real return. Give policies of different skill, or a higher max_steps"
    elif is_constant(imagined):
        problem = "the model gives every policy the same return, so it can't rank them"
    if problem:
        return Comparison(model_returns, real_returns, None, None, [f"there is no r or MMRV: {problem}"])

    warnings = []
    if P < ENOUGH_POLICIES:
        warnings.append(f"with {P} policies, r is often high by chance. Give at least {ENOUGH_POLICIES}.")
    lows, highs = zip(*(mean_interval(returns) for returns in real_returns.values()), strict=True)
    if max(lows) <= min(highs):
        warnings.append("all the real intervals overlap, so r mostly measures noise. Give more starts.")
    pearson = float(stats.pearsonr(imagined, real).statistic)
    return Comparison(model_returns, real_returns, pearson, mmrv(imagined, real), warnings)


def is_constant(values: np.ndarray) -> bool:
    """Whether `values` are equal, but for float32's rounding."""
    return bool(np.ptp(values) <= 1e-6 * np.abs(values).max())


def mmrv(imagined: np.ndarray, real: np.ndarray) -> float:
    """Return the mean, over policies, of the largest real gap to a policy that the model ranks on the wrong side."""
    is_misranked = (imagined[:, None] > imagined) != (real[:, None] > real)  # [P, P]
    gaps = np.abs(real[:, None] - real)
    violations = np.where(is_misranked, gaps, 0)
    return float(violations.max(axis=1).mean())


def describe(returns: np.ndarray) -> str:
    low, high = mean_interval(returns)
    return f"{returns.mean():.3g} ({low:.3g} to {high:.3g})"
