"""`sample.py` for a world model: roll it out from an episode's first frames, and write a video, an image or arrays.

The episode's own actions drive the rollout. With --play, the user's do, from a browser (play.py).

Shapes: B clips, C context frames (not counting a goal), F future frames, A action size.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...data.convert import convert
from ...data.episodes import Stored
from ...data.pushing import PUSHING
from ...formats.pictures import FPS, MAX_GIF_FPS, SUFFIXES, as_floats, read_picture, to_bytes, write_pictures
from ...messages import InputError, import_extra, note
from ...models.state import Rollout
from ..data.clips import Clips, span
from ..data.sources import Source, pushing_sources
from ..model import WorldModel
from .inputs import (
    check_actions,
    frames_to_predict,
    load_model,
    read_own_episode,
    reading_for,
    refuse_flags,
    wants_goal,
)
from .outputs import check_not_an_episode, check_not_one_of
from .play import check_flags, play

PUSHING_CLIPS = 4  # how many episodes of the built-in world to roll out, unless --episode picks one
MIN_FPS = 0.1
MAX_FPS = 240


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    if args.play:
        check_flags(args)
        play(load_model(args.model, args), args)
        return

    if not args.out:
        args.out = Path("rollout.gif")
    _check_output(args)
    if args.goal:
        check_not_one_of(args.out, [Path(args.goal)])
    _sample(load_model(args.model, args), args)


def _check_output(args: argparse.Namespace) -> None:
    """Fail before the work if the result could not be written as the flags ask."""
    out = args.out
    suffix = out.suffix.lower()
    if suffix not in (*SUFFIXES, ".npz") or out.is_dir():
        raise InputError(f"--out {out} must be a file that ends in {', '.join(SUFFIXES)} or .npz")
    if suffix == ".mp4":
        import_extra("imageio_ffmpeg", "imageio-ffmpeg", f"writing {out}")
    if suffix in (".png", ".npz"):
        refuse_flags(args, ["fps"], f"is for a .gif or an .mp4, not {out}")
    if suffix == ".npz":
        refuse_flags(args, ["scale"], f"is for a picture, and {out} holds the frames at the model's size")
    most_fps = MAX_GIF_FPS if suffix == ".gif" else MAX_FPS
    if args.fps is not None and not MIN_FPS <= args.fps <= most_fps:
        raise InputError(f"--fps must be from {MIN_FPS} to {most_fps} for a {suffix} file, not {args.fps:g}")


def _sample(model: WorldModel, args: argparse.Namespace) -> None:
    """Roll the model out from --input, and write the result to --out."""
    path = args.input or PUSHING
    stride = model.dataset.stride
    has_goal = wants_goal(model, args.goal is not None)
    sources = read_input(model, args)
    C = model.context_frames
    if has_goal:
        C -= 1  # the goal takes one context slot
    future_frames = args.frames or frames_to_predict(model, sources, has_goal, args.start)

    # The episode has to cover the rollout only if it supplies the actions or the goal. Otherwise the rollout may
    # outlast it, and is shown with no truth beside it.
    uses_episode_actions = model.action_size > 0 and sources[0].action_size > 0
    uses_episode_goal = has_goal and not args.goal
    is_long_enough = args.start + span(C + future_frames, stride) <= sources[0].length
    has_truth = uses_episode_actions or uses_episode_goal or is_long_enough
    clip_frames = C + future_frames if has_truth else C
    clips = Clips(sources, clip_frames, stride)
    indices = _clips_at_start(clips, args.start, path)
    truth = clips.pixels(indices)  # [B, clip_frames, 3, H, W]

    episode_actions = None  # [B, C + F - 1, A], to draw beside the frames
    actions = None  # [B, F, A], to drive the rollout
    if uses_episode_actions:
        check_actions(model, clips, path)
        episode_actions, _ = clips.steps(indices)
        assert episode_actions is not None
        actions = episode_actions[:, C - 1 :]
    elif model.action_size:
        actions = _default_action(model, path).expand(len(truth), future_frames, -1)

    goal = None  # [B, 3, H, W]
    if args.goal:
        goal = read_goal(model, args).expand_as(truth[:, 0])
    elif has_goal:
        goal = truth[:, -1]

    args.out.parent.mkdir(parents=True, exist_ok=True)
    context = truth[:, :C]
    rollout = model.rollout(
        context,
        actions,
        frames=future_frames,
        samples=args.samples,
        temperature=args.temperature,
        top_k=args.top_k,
        seed=args.seed,
        goal=goal,
        states=clips.states(indices)[:, :C] if model.state_size else None,
    )

    if args.out.suffix.lower() == ".npz":
        _write_arrays(args.out, rollout)
    else:
        videos = {}
        if has_truth:
            videos["truth"] = truth
        videos |= _sample_videos(context, rollout)
        if goal is not None:
            videos["goal"] = goal[:, None].expand(-1, C + future_frames, -1, -1, -1)
        write_pictures(args.out, videos, C, episode_actions, fps=args.fps or FPS, scale=args.scale or 1)
    note(f"wrote {args.out}: {future_frames} frames from {C}")


def read_input(model: WorldModel, args: argparse.Namespace) -> list[Source]:
    """Return the episodes to start from: the one that --input names, or some of the built-in pushing world."""
    source = read_own_episode(model, args)
    if source is not None:
        check_not_an_episode(args.out, args.input, reading_for(model, args).camera)
        return [source]

    clip_frames = model.context_frames + (args.frames or model.horizon)
    length = args.start + span(clip_frames, model.dataset.stride)
    if args.episode is None:
        first = args.seed * PUSHING_CLIPS
        count = PUSHING_CLIPS
    else:
        first = args.episode
        count = 1
    return pushing_sources(count, length, model.frame_size, held_out=True, first=first)


def read_goal(model: WorldModel, args: argparse.Namespace) -> Tensor:
    """Return the image file --goal as a frame [3, H, W], cropped and resized as the episodes' frames are.

    For a model of several cameras, it is one image of their views from top to bottom.
    """
    image = read_picture(Path(args.goal))
    stored = Stored([image[None]])  # an episode of one frame
    # An image file is the right way up, even if the episodes are stored upside down.
    reading = reading_for(model, args)._replace(upside_down=False)
    episode = convert(stored, reading, (model.frame_size, model.frame_size)).episode
    return as_floats(episode.frames[0])


def _clips_at_start(clips: Clips, start: int, path: str) -> list[int]:
    """Return the index of each episode's clip that begins at step `start`. The episodes all have the same length."""
    num_episodes = len(clips.sources)
    clips_per_episode = len(clips) // num_episodes
    if start >= clips_per_episode:
        last_start = clips_per_episode - 1
        raise InputError(f"{path} is too short for --start {start}: the last clip starts at step {last_start}")
    return [episode * clips_per_episode + start for episode in range(num_episodes)]


def _default_action(model: WorldModel, path: str) -> Tensor:
    """Return the action [A] to use when the episode at `path` has none, and tell the user."""
    if model.actions.mean:
        note(f"{path} has no actions, so every step gets the mean action")
        return torch.tensor(model.actions.mean)
    note(f"{path} has no actions, so every step gets a zero action")
    return torch.zeros(model.action_size)


def _write_arrays(out: Path, rollout: Rollout) -> None:
    assert rollout.frames is not None
    arrays = {"frames": to_bytes(rollout.frames)}
    for name in ("codes", "rewards", "terminated", "states"):
        values = getattr(rollout, name)
        if values is not None:
            arrays[name] = values.cpu().numpy()
    with out.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def _sample_videos(context: Tensor, rollout: Rollout) -> dict[str, Tensor]:
    """Return each sample of `rollout` after its `context`, as [B, C + F, 3, H, W], by the label to show above it."""
    assert rollout.frames is not None
    samples = rollout.frames.cpu().unbind(dim=1)
    videos = {}
    for number, sample in enumerate(samples, start=1):
        label = f"sample {number}" if len(samples) > 1 else "model"
        videos[label] = torch.cat([context, sample], dim=1)
    return videos
