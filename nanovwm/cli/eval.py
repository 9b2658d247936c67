"""`eval.py`: score a world model, print a table, and write metrics.json and a GIF."""

import argparse

from ..data.clips import Clips, evenly
from ..formats.pictures import with_error, write_pictures
from ..formats.weights import write_json
from ..messages import note
from ..metrics.report import evaluate
from ..world.model import WorldModel, checked_device
from .inputs import check_action_size, frames_to_predict, read_for


def run(args: argparse.Namespace) -> None:
    model = WorldModel.from_pretrained(args.model, checked_device(args.device))
    C = model.context_frames
    sources = read_for(model, args.data, args.camera, C + (args.frames or model.horizon), args.clips)
    fingerprints = set(model.dataset.held_out)
    held = [source for source in sources if source.fingerprint in fingerprints]
    if held and len(held) < len(sources) and not args.all_episodes:
        note(f"scoring the {len(held)} of {len(sources)} episodes that training held out; --all-episodes scores all")
        sources = held
    frames = args.frames or frames_to_predict(model, sources)
    clips = Clips(sources, C + frames, model.dataset.stride, args.start_before)
    check_action_size(model, clips, args.data)
    if clips.too_short:
        note(f"{len(clips.too_short)} episodes are too short and go unscored, such as {clips.too_short[0]}")
    args.out.mkdir(parents=True, exist_ok=True)  # fail before the work, not after it

    indices = evenly(len(clips), args.clips)
    report, pictures = evaluate(model, clips, indices, args.samples, args.temperature, args.top_k, args.seed)
    episodes = len(sources) - len(clips.too_short)
    report["protocol"] |= {
        "model": args.model,
        "data": args.data,
        "episodes": episodes,
        "start_before": args.start_before,
    }
    write_json(args.out / "metrics.json", report)
    write_pictures(args.out / "rollouts.gif", with_error(pictures), C)

    print(f"{len(indices)} clips, {frames} frames from {C}, temperature {args.temperature:g}")
    print(f"{'':<18}{'PSNR':>7}{'SSIM':>8}{'MSE':>10}")
    for name, scores in {"model": report, **report["baselines"]}.items():
        if scores:
            print(f"{name:<18}{scores['psnr']:>7.2f}{scores['ssim']:>8.3f}{scores['mse']:>10.5f}")
    note(f"wrote {args.out / 'metrics.json'} and {args.out / 'rollouts.gif'}")
