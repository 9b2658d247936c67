"""What eval.py and sample.py share: fitting the user's episodes to a model."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ...data.episodes import Reading
from ...devices import checked_device
from ...messages import InputError
from ..data.clips import Clips
from ..data.datasets import reading_of
from ..data.sources import Source
from ..model import WorldModel


def load_model(source: str | Path, args: argparse.Namespace) -> WorldModel:
    args.temperature = 1.0 if args.temperature is None else args.temperature
    args.top_k = 100 if args.top_k is None else args.top_k
    options = {"dataset": args.dataset, "passes": args.steps, "confidence_noise": args.confidence_noise}
    return WorldModel.from_pretrained(source, checked_device(args.device), **options)


def reading_for(model: WorldModel, args: argparse.Namespace) -> Reading:
    """As the model's training data was read, but for what the flags say."""
    flags = {key: value for key in Reading._fields if (value := getattr(args, key, None)) is not None}
    return reading_of(model.dataset)._replace(**flags)


def wants_goal(model: WorldModel, asked: bool) -> bool:
    """A published model doesn't record that it takes one."""
    if asked and (model.context_frames < 2 or (model.metadata.datasets and not model.metadata.goal_conditioned)):
        raise InputError("--goal is given, but this model was not trained to reach one. See data.goal.")
    return asked or model.metadata.goal_conditioned


def frames_to_predict(model: WorldModel, sources: Sequence[Source], goal: bool, start: int = 0) -> int:
    """The model's horizon, or as much of it as the longest episode has."""
    longest = max(source.length for source in sources)
    return max(1, min(model.horizon, (longest - start - 1) // model.dataset.stride + 1 + goal - model.context_frames))


def check_actions(model: WorldModel, clips: Clips, path: str) -> None:
    if model.action_size and clips.action_size != model.action_size:
        found = f"actions of size {clips.action_size // clips.stride}" if clips.action_size else "no actions"
        raise InputError(
            f"{path} has {found}, but the model takes actions of size {model.action_size // clips.stride}."
            " Give episodes of the model's robot, or fine-tune it on these."
        )
    if 0 < (choices := model.dataset.action_choices) < (most := max(source.choices for source in clips.sources)):
        raise InputError(f"{path} has the action {most - 1}, but the model's are 0 to {choices - 1}")
