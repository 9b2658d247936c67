"""`eval.py`: score a world model, print a table, and write metrics.json, report.html and a GIF."""

import argparse
from typing import Any

from ... import ranks
from ...data.episodes import evenly
from ...data.find import find_episodes
from ...data.pushing import PUSHING
from ...formats.pictures import with_error, write_pictures
from ...formats.weights import replacing, write_json
from ...messages import InputError, note
from ...metrics import fvd
from ...metrics.lpips import load_lpips
from .. import ivideogpt
from ..data.clips import Clips, span
from ..data.datasets import usable
from ..data.sources import Source, load_sources, pushing_sources
from ..metrics import page
from ..metrics.report import Networks, Protocol, evaluate
from ..model import WorldModel
from . import plan
from .inputs import check_actions, frames_to_predict, load_model, reading_for, wants_goal

PAPER_SAMPLES = 100


def run(args: argparse.Namespace) -> None:
    if not args.data and not args.plan:
        raise InputError("--data is missing. Give episodes, or 'pushing' for the built-in world.")
    with ranks.process_group(args.device):
        folder = ivideogpt.find(args.model)
        model = load_model(folder, args)
        args.out.mkdir(parents=True, exist_ok=True)  # fail before the work, not after it
        if args.plan:
            return ranks.on_rank0(lambda: plan.run(model, folder, args))
        notes: list[str] = []
        clips = find_clips(model, args, notes)
        networks, hashes = load_networks(model, args, clips.frames, notes)
        samples = args.samples or (PAPER_SAMPLES if args.protocol == "ivideogpt" else 1)
        protocol = Protocol(args.protocol, samples, args.temperature, args.top_k, args.seed)
        chosen = evenly(len(clips), args.examples)
        report, pictures = evaluate(model, clips, chosen, protocol, networks, on_all_ranks=True)
        if ranks.rank():
            return
    settings = {"model": args.model, "dataset": args.dataset, "data": args.data, "start_before": args.start_before}
    report["protocol"] |= settings | reading_for(model, args)._asdict() | {"dtype": str(model.dtype)}
    if (metadata := model.metadata).decoding == "maskgit":
        report["protocol"] |= {"passes": metadata.passes, "confidence_noise": metadata.confidence_noise}
        notes.append("The loss is of masked codes, so it can't be set beside an autoregressive model's.")
    report |= {"sha256": {"model": ivideogpt.file_hashes(folder), **hashes}, "notes": notes}
    write_json(args.out / "metrics.json", report)
    print(page.as_text(report))
    write_pictures(args.out / "rollouts.gif", with_error(pictures), model.context_frames)
    with replacing(args.out / "report.html") as file:
        file.write_text(page.as_page(report, pictures), "utf-8", "replace")
    note(f"wrote metrics.json, report.html and rollouts.gif to {args.out}")


def find_clips(model: WorldModel, args: argparse.Namespace, notes: list[str]) -> Clips:
    C, stride, size, goal = model.context_frames, model.dataset.stride, model.resolution, wants_goal(model, args.goal)
    if args.protocol == "ivideogpt":
        args.start_before = args.start_before or 1
    if args.data == PUSHING:
        frames = args.frames or model.horizon
        sources = pushing_sources(args.examples, span(C + frames, stride, goal), size, held_out=True)
    else:
        reading = reading_for(model, args)
        jobs = [(entry, (size, size)) for entry in find_episodes(args.data, reading.camera)[1]]
        loaded = load_sources(jobs, reading, args.cache.expanduser())
        good = [source for source in loaded if isinstance(source, Source)]
        frames = args.frames or (frames_to_predict(model, good, goal) if good else 1)
        sources = [source for source in usable(args.data, loaded, span(C + frames, stride, goal)) if source]
        if skipped := len(loaded) - len(sources):
            notes.append(f"{skipped} of the {len(loaded)} episodes were skipped, as unreadable or too short.")
        recorded = {fingerprint for info in model.metadata.datasets.values() for fingerprint in info.held_out}
        held = [source for source in sources if source.fingerprint in recorded]
        if 0 < len(held) < len(sources) and not args.all:
            notes.append(f"Of {len(sources)} episodes, only the {len(held)} that training held out are scored.")
            sources = held
        elif recorded and len(held) < len(sources):
            notes.append(f"{len(sources) - len(held)} episodes are not among those that training held out.")
    clips = Clips(sources, C + frames, stride, args.start_before, goal)
    check_actions(model, clips, args.data)
    return clips


def load_networks(
    model: WorldModel, args: argparse.Namespace, frames: int, notes: list[str]
) -> tuple[Networks, dict[str, dict[str, str]]]:
    """Weights that the user names must load. If the published ones can't be had, their score is left out."""

    def load(metric: str, source: str | None) -> tuple[Any, dict[str, str]]:
        if metric == "fvd":
            fvd.check_frames(frames)
            return fvd.load_i3d(source, model.device)
        if model.resolution < 16:
            raise InputError("LPIPS needs frames of 16 pixels or more")
        network, files = load_lpips(source)
        return network.to(model.device), files

    networks, hashes = {}, {}
    for metric in ("lpips", "fvd"):
        if (source := getattr(args, metric)) == "off":
            continue
        failure = None
        try:
            network, files = load(metric, source)
        except InputError as error:
            if source:
                raise
            failure = str(error).rstrip(".")
        if failure := next(filter(None, ranks.all_gather(failure)), None):  # every rank scores it, or none does
            notes.append(f"No {metric.upper()}: {failure}.")
        else:
            networks[metric], hashes[metric] = network, files
    if set(hashes.get("fvd", {}).values()) - {fvd.PUBLISHED_SHA256}:
        notes.append(f"{args.fvd} is not the published I3D, so this FVD can't be set beside a paper's.")
    return Networks(networks.get("lpips"), networks.get("fvd")), hashes
