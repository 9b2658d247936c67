"""`sample.py`: roll a world model out from an episode's first frames, with that episode's actions or the user's."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...data.episodes import Stored, standardise
from ...data.find import blaming, find_episode
from ...data.pushing import PUSHING
from ...formats.pictures import SUFFIXES, read_picture, to_bytes, write_pictures
from ...messages import InputError, import_extra, note
from ..data.clips import Clips, span
from ..data.sources import Source, in_memory, pushing_sources
from ..model import WorldModel
from ..play import Game, make_server
from .inputs import check_actions, frames_to_predict, load_model, reading_for, wants_goal

PUSHING_CLIPS = 4


def read_input(model: WorldModel, args: argparse.Namespace) -> list[Source]:
    if args.input is None and PUSHING not in model.metadata.datasets:
        raise InputError(f"{args.model} needs frames to start from. Give --input EPISODE.")
    if args.input in (None, PUSHING):
        length = args.start + span(model.context_frames + (args.frames or model.horizon), model.dataset.stride)
        first, count = (args.seed * PUSHING_CLIPS, PUSHING_CLIPS) if args.episode is None else (args.episode, 1)
        return pushing_sources(count, length, model.resolution, held_out=True, first=first)
    entry = find_episode(args.input, (reading := reading_for(model, args)).camera, args.episode)
    if args.out.resolve() in [file.resolve() for file in entry.files]:
        raise InputError(f"--out {args.out} is the input, and would be written over")
    with blaming(entry.name):
        return [in_memory(entry.name, standardise(entry.open(), reading, (model.resolution,) * 2)[0])]


def read_goal(model: WorldModel, args: argparse.Namespace) -> Tensor:
    """[3, H, W]. A picture file is the right way up, whatever the episodes are."""
    stored = Stored([read_picture(Path(args.goal))[None]])
    reading = reading_for(model, args)._replace(upside_down=False)
    return torch.from_numpy(standardise(stored, reading, (model.resolution,) * 2)[0].frames[0]).permute(2, 0, 1) / 255


def play(model: WorldModel, args: argparse.Namespace) -> None:
    sources, context = read_input(model, args), None
    if args.input not in (None, PUSHING):
        if args.start >= len(clips := Clips(sources, model.context_frames, model.dataset.stride)):
            raise InputError(f"{args.input} is too short for --start {args.start}")
        context = clips.pixels([args.start])
    start = partial(model.start, temperature=args.temperature, top_k=args.top_k, seed=args.seed)
    with make_server(Game(model, start, context, args.episode or 0), args.port) as server:
        print(f"Open http://127.0.0.1:{server.server_port}/ to play. Ctrl-C stops.", flush=True)
        server.serve_forever()


def run(args: argparse.Namespace) -> None:
    args.out = out = args.out or Path("rollout.gif")
    suffix = out.suffix.lower()
    if suffix not in (*SUFFIXES, ".npz") or out.is_dir():
        raise InputError(f"--out {out} must be a file that ends in {', '.join(SUFFIXES)} or .npz")
    if suffix == ".mp4":
        import_extra("imageio_ffmpeg", "imageio-ffmpeg", f"writing {out}")
    model = load_model(args.model, args)
    if args.play:
        return play(model, args)
    path, stride, goal = args.input or PUSHING, model.dataset.stride, wants_goal(model, args.goal is not None)
    sources, C = read_input(model, args), model.context_frames - goal
    # Only the episode's actions limit a rollout. Without them it may outlast the episode, with no truth beside it.
    driven = model.action_size > 0 and sources[0].action_size > 0
    frames = args.frames or frames_to_predict(model, sources, goal, args.start)
    has_truth = driven or (goal and not args.goal) or args.start + span(C + frames, stride) <= sources[0].length
    clips = Clips(sources, C + frames if has_truth else C, stride)
    if args.start >= (starts := len(clips) // len(sources)):
        raise InputError(f"{path} is too short for --start {args.start}: the last clip starts at step {starts - 1}")
    indices = [args.start + starts * number for number in range(len(sources))]
    truth, actions, plan = clips.pixels(indices), None, None
    if driven:
        check_actions(model, clips, path)
        actions = clips.steps(indices)[0]
        plan = None if actions is None else actions[:, C - 1 :]
    elif model.action_size:
        note(
            f"{path} has no actions, so every step gets {'the mean' if model.dataset.action_mean else 'a zero'} action"
        )
        plan = torch.tensor(model.dataset.action_mean or [0.0] * model.action_size).expand(len(truth), frames, -1)
    target = read_goal(model, args).expand_as(truth[:, 0]) if args.goal else truth[:, -1] if goal else None

    out.parent.mkdir(parents=True, exist_ok=True)
    draws = {"samples": args.samples, "temperature": args.temperature, "top_k": args.top_k, "seed": args.seed}
    rollout = model.rollout(truth[:, :C], plan, frames=frames, goal=target, **draws)
    assert rollout.frames is not None
    if suffix == ".npz":
        arrays = {"frames": to_bytes(rollout.frames), "codes": rollout.codes.cpu().numpy()}
        if rollout.rewards is not None:
            arrays["rewards"] = rollout.rewards.cpu().numpy()
        with out.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
    else:
        shown = {"truth": truth} if has_truth else {}
        for number, sample in enumerate(samples := rollout.frames.cpu().unbind(1), 1):
            shown[f"sample {number}" if len(samples) > 1 else "model"] = torch.cat([truth[:, :C], sample], 1)
        if target is not None:
            shown["goal"] = target[:, None].expand(-1, C + frames, -1, -1, -1)
        write_pictures(out, shown, C, actions)
    note(f"wrote {out}: {frames} frames from {C}")
