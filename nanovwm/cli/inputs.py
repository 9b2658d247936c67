"""What eval.py and sample.py share: fitting the user's episodes to a model."""

from ..data.clips import PUSHING, Clips, Source, episode_files, pushing_sources, read_sources, span
from ..messages import InputError
from ..world.model import WorldModel


def read_for(model: WorldModel, path: str, camera: str | None, frames: int, count: int, first: int = 0) -> list[Source]:
    """The episodes at `path`. Of the pushing world, `count` held-out ones that give clips of `frames` frames."""
    if path == PUSHING:
        return pushing_sources(count, span(frames, model.dataset.stride), model.resolution, held_out=True, first=first)
    return read_sources(episode_files(path), camera or model.dataset.camera, model.resolution)


def frames_to_predict(model: WorldModel, sources: list[Source], start: int = 0) -> int:
    """The model's horizon, or as much of it as the longest episode has."""
    longest = max(len(source.episode.frames) for source in sources)
    return max(1, min(model.horizon, (longest - start - 1) // model.dataset.stride + 1 - model.context_frames))


def check_action_size(model: WorldModel, clips: Clips, path: str) -> None:
    if model.action_size and clips.action_size != model.action_size:
        found = f"actions of size {clips.action_size // clips.stride}" if clips.action_size else "no actions"
        raise InputError(
            f"{path} has {found}, but the model takes actions of size {model.action_size // clips.stride}."
            " Give episodes of the model's robot, or fine-tune it on these."
        )
