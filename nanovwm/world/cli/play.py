"""`sample.py --play`: choose where the game starts, and serve it. control/play.py has the game and the server."""

import argparse
import math
from functools import partial

import numpy as np
import torch

from ...data.pushing import PUSHING
from ...messages import InputError
from ..control.joystick import tracked_axes
from ..control.play import Game, Starts, make_server, next_open_episode
from ..data.clips import Clips, span
from ..data.sources import Source
from ..model import WorldModel
from .inputs import read_own_episode, refuse_flags

STARTS_PER_EPISODE = 10  # "New start" goes through the user's episode in this many jumps
MAX_PUSHING_START = 1000  # every reset runs the real world up to --start
UNUSED_FLAGS = {
    "out": "it writes no file",
    "fps": "it writes no file",
    "scale": "it writes no file",
    "frames": "it goes on for as long as you steer",
    "samples": "it shows one rollout",
    "goal": "you steer, and not a goal",
}
READING_FLAGS = ("camera", "alignment", "upside_down", "center_crop")


def check_flags(args: argparse.Namespace) -> None:
    """Refuse the flags of sample.py that playing would ignore."""
    for name, reason in UNUSED_FLAGS.items():
        refuse_flags(args, [name], f"has no use with --play: {reason}. Leave it out.")
    if args.input in (None, PUSHING):
        refuse_flags(args, READING_FLAGS, "has no use with --play: without --input it reads no file. Leave it out.")
        if args.start > MAX_PUSHING_START:
            raise InputError(f"--start is {args.start}, but the pushing world starts at step 0 to {MAX_PUSHING_START}")


def make_game(model: WorldModel, args: argparse.Namespace) -> Game:
    """Return the game that the flags ask for."""
    if model.metadata.goal_conditioned:
        raise InputError(f"{args.model} heads for a goal, so it can't be played. Leave --play out to sample it.")
    start = partial(model.start, temperature=args.temperature, top_k=args.top_k, seed=args.seed)
    source = read_own_episode(model, args)
    if source is None:
        first = next_open_episode(0) if args.episode is None else args.episode
        return Game(model, start, None, first, start_steps=[args.start])

    clips = Clips([source], model.context_frames, model.dataset.stride)  # one for each step that can be a start
    if args.start >= len(clips):
        raise InputError(f"{args.input} is too short for --start {args.start}: the last start is step {len(clips) - 1}")
    jump = math.ceil(len(clips) / STARTS_PER_EPISODE)
    steps = [*range(args.start, len(clips), jump), *range(0, args.start, jump)]  # on to the end, then from step 0
    states = clips.states(steps) if model.state_size else None
    starts = Starts(clips.pixels(steps), source.name, states)
    return Game(model, start, with_actions(starts, model, source, steps), start_steps=steps)


def with_actions(starts: Starts, model: WorldModel, source: Source, steps: list[int]) -> Starts:
    """Add what the episode's own actions tell of the `starts` at `steps`, if they are of the model's size."""
    stride = model.dataset.stride
    if source.action_size * stride != model.action_size or source.length < 2:
        return starts
    actions = source.steps(slice(None))[:, : source.action_size]  # [T - 1, axes]
    last_frames = np.array(steps) + span(model.context_frames, stride) - 1  # of the contexts
    latest = actions[np.maximum(last_frames - 1, 0)]  # those that led there, or at the very start, the first
    tracked = tracked_axes(actions, source.states(slice(None))) if source.states else None
    return starts._replace(actions=torch.from_numpy(latest), tracked=tracked)


def play(model: WorldModel, args: argparse.Namespace) -> None:
    """Serve the page on which the user steers the model, until Ctrl-C."""
    server, address = make_server(make_game(model, args), args.port)
    with server:
        print(f"Open {address} to play. Ctrl-C stops.", flush=True)
        server.serve_forever()
