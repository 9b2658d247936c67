"""What eval.py and sample.py share: loading a world model, and fitting the user's episodes to it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ...data.cameras import checked_camera, view_count, view_size
from ...data.episodes import Reading
from ...data.find import find_episode
from ...data.pushing import PUSHING
from ...devices import checked_device
from ...messages import InputError, note
from ..data.clips import Clips
from ..data.columns import in_order
from ..data.loading import reading_of
from ..data.sources import Source, read_source
from ..data.states import check_states_fit, in_state_order
from ..model import WorldModel


def refuse_flags(args: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    """Raise an InputError if any of the flags `names` is given. `reason` follows the flag in the message."""
    for name in names:
        if getattr(args, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} {reason}")


def load_model(source: str | Path, args: argparse.Namespace) -> WorldModel:
    """Load the model as the flags ask, and fill in a world model's default sampling parameters in `args`."""
    if args.temperature is None:
        args.temperature = 1.0
    if args.top_k is None:
        args.top_k = 100
    return WorldModel.from_pretrained(
        source,
        checked_device(args.device),
        dtype=args.dtype,
        dataset=args.dataset,
        passes=args.steps,
        confidence_noise=args.confidence_noise,
        quantize=args.quantize,
    )


def reading_for(model: WorldModel, args: argparse.Namespace) -> Reading:
    """Return how to read episodes: as the model's training data was read, except where a flag says otherwise."""
    flags = {key: getattr(args, key, None) for key in Reading._fields}
    reading = reading_of(model.dataset)._replace(**{key: value for key, value in flags.items() if value is not None})
    reading = reading._replace(camera=checked_camera(reading.camera))
    trained_views = model.dataset.views
    if model.metadata.datasets and view_count(reading.camera) != trained_views:
        raise InputError(
            f"--camera names {view_count(reading.camera)}, but the model was trained on {trained_views}:"
            f" {model.dataset.camera or 'its episodes had only one'}"
        )
    return reading


def read_own_episode(model: WorldModel, args: argparse.Namespace) -> Source | None:
    """Return the episode that sample.py's --input names, or None to use the built-in pushing world."""
    if args.input is None and PUSHING not in model.metadata.datasets:
        raise InputError(f"{args.model} needs frames to start from. Give --input EPISODE.")
    if args.input in (None, PUSHING):
        if model.state_size:
            raise InputError("the model reads the robot's state, and the pushing world has none. Give --input EPISODE.")
        return None

    reading = reading_for(model, args)
    entry = find_episode(args.input, reading.camera, args.episode)
    size = view_size(model.frame_size, reading.camera)
    source = read_source(entry, reading, (size, size))
    for text in source.notes:
        note(f"{entry.name}: {text}")
    (source,) = in_state_order([source], model.states)
    check_states_fit([source], model.state_size, model.states.names)
    return in_order([source], model.actions.names)[0]


def wants_goal(model: WorldModel, asked: bool) -> bool:
    """Return whether to condition on a goal image.

    A model that has a horizon also records whether it takes one. Of any other, the user has to say so.
    """
    metadata = model.metadata
    if not asked:
        return metadata.goal_conditioned
    trained_without_goal = metadata.horizon is not None and not metadata.goal_conditioned
    if model.context_frames < 2 or trained_without_goal:
        raise InputError("--goal is given, but this model was not trained to reach one. See data.goal.")
    return True


def frames_to_predict(model: WorldModel, sources: Sequence[Source], goal: bool, start: int = 0) -> int:
    """Return the default for --frames: the model's horizon, or as much of it as the longest episode covers."""
    longest = max(source.length for source in sources)
    available = (longest - start - 1) // model.dataset.stride + 1  # the frames from `start` on, at the model's stride
    context_frames = model.context_frames
    if goal:
        context_frames -= 1  # the goal takes one context slot
    return max(1, min(model.horizon, available - context_frames))


def check_actions(model: WorldModel, clips: Clips, path: str) -> None:
    """Raise an InputError unless the model can take the actions of `clips`, which were read from `path`."""
    if model.action_size and clips.action_size != model.action_size:
        # Both sizes count all the actions of one stride. The message gives the size of a single action.
        found = "no actions"
        if clips.action_size:
            found = f"actions of size {clips.action_size // clips.stride}"
        raise InputError(
            f"{path} has {found}, but the model takes actions of size {model.action_size // clips.stride}."
            " Give episodes of the model's robot, or fine-tune it on these."
        )
    model_choices = model.actions.choices
    for source in clips.sources:
        if model_choices and source.choices > model_choices:  # its space has more, but it may not have taken them
            largest = source.steps(slice(None))[:, 0].max(initial=0)
            if largest >= model_choices:
                raise InputError(f"{path} has the action {largest:g}, but the model's are 0 to {model_choices - 1}")
