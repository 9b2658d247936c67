"""`sample.py`: roll a world model out from an episode's first frames, with that episode's actions."""

import argparse
from pathlib import Path

import numpy as np
import torch

from ..data.clips import PUSHING, Clips
from ..formats.pictures import SUFFIXES, to_bytes, write_pictures
from ..messages import InputError, import_extra, note
from ..world.model import WorldModel, checked_device
from .inputs import check_action_size, frames_to_predict, read_for

PUSHING_CLIPS = 4


def run(args: argparse.Namespace) -> None:
    out, suffix = args.out, args.out.suffix.lower()
    if suffix not in (*SUFFIXES, ".npz") or out.is_dir():
        raise InputError(f"--out {out} must be a file that ends in {', '.join(SUFFIXES)} or .npz")
    if suffix == ".mp4":
        import_extra("imageio_ffmpeg", "imageio-ffmpeg", f"writing {out}")
    model = WorldModel.from_pretrained(args.model, checked_device(args.device))
    path, C, stride = args.input or PUSHING, model.context_frames, model.dataset.stride
    if args.input is None and PUSHING not in model.metadata.datasets:
        raise InputError(f"{args.model} needs frames to start from. Give --input EPISODE.npz")
    if path != PUSHING and (Path(path).is_dir() or Path(path).resolve() == out.resolve()):
        raise InputError(f"--input {path} must be one episode's .npz file, and not the same file as --out")

    longest = C + (args.frames or model.horizon) + -(-args.start // stride)
    sources = read_for(model, path, args.camera, longest, PUSHING_CLIPS, first=args.seed * PUSHING_CLIPS)
    frames = args.frames or frames_to_predict(model, sources, args.start)
    # Only the episode's actions limit a rollout. Without them it may outlast the episode, with no truth beside it.
    driven = model.action_size > 0 and sources[0].episode.actions is not None
    has_truth = driven or args.start + (C + frames - 1) * stride < len(sources[0].episode.frames)
    clips = Clips(sources, C + frames if has_truth else C, stride)
    if args.start >= (starts := len(clips) // len(sources)):
        raise InputError(f"{path} is too short for --start {args.start}: the last clip starts at step {starts - 1}")
    indices = [args.start + starts * number for number in range(len(sources))]
    truth, actions, plan = clips.pixels(indices), None, None
    if driven:
        check_action_size(model, clips, path)
        actions = clips.steps(indices)[0]
        plan = None if actions is None else actions[:, C - 1 :]
    elif model.action_size:
        note(
            f"{path} has no actions, so every step gets {'the mean' if model.dataset.action_mean else 'a zero'} action"
        )
        plan = torch.tensor(model.dataset.action_mean or [0.0] * model.action_size).expand(len(truth), frames, -1)

    out.parent.mkdir(parents=True, exist_ok=True)
    draws = {"samples": args.samples, "temperature": args.temperature, "top_k": args.top_k, "seed": args.seed}
    rollout = model.rollout(truth[:, :C], plan, frames=frames, **draws)
    assert rollout.frames is not None
    if suffix == ".npz":
        arrays = {"frames": to_bytes(rollout.frames), "codes": rollout.codes.cpu().numpy()}
        if rollout.rewards is not None:
            arrays["rewards"] = rollout.rewards.cpu().numpy()
        with out.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
    else:
        shown = {"truth": truth} if has_truth else {}
        for number, sample in enumerate(rollout.frames.cpu().unbind(1), 1):
            shown[f"sample {number}" if args.samples > 1 else "model"] = torch.cat([truth[:, :C], sample], 1)
        write_pictures(out, shown, C, actions)
    note(f"wrote {out}: {frames} frames from {C}")
