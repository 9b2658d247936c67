"""`eval.py` for a world model: score it, print a table, and write metrics.json, report.html and a GIF.

This file chooses the clips and loads the networks of LPIPS and FVD. world/metrics/report.py does the scoring.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from ... import ranks
from ...data.episodes import Camera, at_random
from ...formats.atomic import replacing
from ...formats.weights import write_json
from ...messages import InputError, note
from ...metrics import fvd
from ...metrics.lpips import load_lpips
from .. import files
from ..data.clips import Clips, span
from ..data.columns import in_order
from ..data.lineage import Lineage, Status, doubts
from ..data.loading import sources_at, without_previews
from ..data.sources import Source
from ..data.states import check_states_fit, in_state_order
from ..metrics import page, tables
from ..metrics.endings import evaluate_endings
from ..metrics.report import evaluate
from ..metrics.scores import Networks, Protocol
from ..model import WorldModel
from . import plan
from .inputs import check_actions, frames_to_predict, load_model, reading_for, wants_goal
from .outputs import check_not_an_episode, check_not_one_of

PAPER_SAMPLES = 100  # the iVideoGPT paper reports the best of this many samples
OUTPUTS = ("metrics.json", "report.html", "rollouts.gif")


def run(args: argparse.Namespace) -> None:
    """Run the command. Under torchrun, all ranks share the scoring and rank 0 writes the results."""
    plan.check_flags(args)
    if not args.data and not args.plan:
        raise InputError("--data is missing. Give episodes, or 'pushing' for the built-in world.")
    with ranks.process_group(args.device):
        folder = files.find(args.model)
        model = load_model(folder, args)
        model_hashes = files.file_hashes(folder)  # now, as a run that is still going deletes its old checkpoints
        args.out.mkdir(parents=True, exist_ok=True)  # so that a bad --out fails before the work, and not after it
        if args.plan:
            ranks.on_rank0(lambda: plan.run(model, model_hashes, args))
            return

        notes: list[str] = []  # what a reader of the report should know; the calls below add to it
        clips = find_clips(model, args, notes)
        _check_outputs(model, args, clips)
        networks, network_hashes = load_networks(model, args, clips.frames, notes)
        default_samples = PAPER_SAMPLES if args.protocol == "ivideogpt" else 1
        protocol = Protocol(args.protocol, args.samples or default_samples, args.temperature, args.top_k, args.seed)
        indices = at_random(len(clips), args.examples)
        report, pictures = evaluate(
            model, clips, indices, protocol, networks, on_all_ranks=True, batch_size=args.batch_size
        )
        report["endings"] = None
        if clips.has_endings and model.predicts_termination:
            report["endings"] = evaluate_endings(model, clips, indices, protocol, args.batch_size)
        if ranks.rank() != 0:
            return

    report["protocol"] |= _settings(model, args)
    cameras = report["protocol"]["cameras"] = _cameras(reading_for(model, args).camera, clips.sources)
    if "views" in report:  # --camera may name others than the model was trained on
        report["views"] = dict(zip(cameras, report["views"].values(), strict=True))
    _label_episodes(report, Lineage.of(model.metadata), [source for source, _ in clips.locate(indices)])
    notes += doubts(model.metadata, [source.identity for source in clips.sources])
    report["sha256"] = {"model": model_hashes, **network_hashes}
    if model.metadata.decoding == "maskgit":
        notes.append("The loss is of masked codes, so it can't be set beside an autoregressive model's.")
    if model.action_size and len(indices) == 1:
        notes.append("No shuffled_actions: it gives a clip another one's actions, and there is only one clip.")
    report["notes"] = notes

    write_json(args.out / "metrics.json", report)
    print(tables.as_text(report))
    shown = list(page.distinct_examples(report).values())
    animated = {name: frames[shown] for name, frames in pictures.items()}
    page.write_animation(args.out / "rollouts.gif", animated, model.context_frames)
    with replacing(args.out / "report.html") as file:
        file.write_text(page.as_page(report, pictures), encoding="utf-8", errors="replace")
    note(f"wrote metrics.json, report.html and rollouts.gif to {args.out}")


def _check_outputs(model: WorldModel, args: argparse.Namespace, clips: Clips) -> None:
    """Refuse to write over the data. An earlier report in its folder may be replaced, unless its GIF is scored."""
    outputs = [args.out / name for name in OUTPUTS]
    if all(output.is_file() for output in outputs):  # an earlier report
        check_not_one_of(args.out / "rollouts.gif", (Path(source.name) for source in clips.sources))
        return
    for output in outputs:
        check_not_an_episode(output, args.data, reading_for(model, args).camera)


def _settings(model: WorldModel, args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that `evaluate` doesn't record itself, but that are needed to repeat the evaluation."""
    settings = {
        "model": args.model,
        "dataset": args.dataset,
        "data": args.data,
        "start_before": args.start_before,
        **reading_for(model, args)._asdict(),
        "dtype": str(model.dtype),
        "quantize": model.quantize,
    }
    if model.metadata.decoding == "maskgit":
        settings["passes"] = model.metadata.passes
        settings["confidence_noise"] = model.metadata.confidence_noise
    return settings


def _cameras(camera: Camera, sources: Sequence[Source]) -> list[str]:
    """Return the names of a frame's cameras from top to bottom, or none if the episodes don't agree on one."""
    if camera:
        return [camera] if isinstance(camera, str) else list(camera)
    names = {source.camera for source in sources}
    return [name for name in names if name and len(names) == 1]


def find_clips(model: WorldModel, args: argparse.Namespace, notes: list[str]) -> Clips:
    """Return all the clips of --data that may be scored. Episodes that are left out are mentioned in `notes`."""
    stride = model.dataset.stride
    goal = wants_goal(model, args.goal)
    if args.protocol == "ivideogpt" and not args.start_before:
        args.start_before = 1  # the paper's clips all start at frame 0

    lineage = Lineage.of(model.metadata)

    def clip_frames(readable: Sequence[Source]) -> int:
        if args.frames:
            return model.context_frames + args.frames
        if not readable:  # pushing episodes are generated as long as we ask
            return model.context_frames + model.horizon
        # Fit the clips to the episodes that will be scored, and not to a longer one that is left out.
        candidates = without_previews(readable)
        if not args.all:
            candidates = _fair(lineage, candidates) or candidates
        return model.context_frames + frames_to_predict(model, candidates, goal)

    found = sources_at(
        args.data,
        reading_for(model, args),
        model.frame_size,
        args.cache.expanduser(),
        clip_span=lambda readable: span(clip_frames(readable), stride, goal),
        pushing_episodes=args.examples,
        scored=None if args.all else lambda source: lineage.status(source.identity) == "held_out",
    )
    sources = in_state_order(in_order(found.test, model.actions.names), model.states)
    if found.skipped:
        total = len(sources) + found.skipped
        notes.append(f"{found.skipped} of the {total} episodes were skipped, as unreadable or too short.")
    if not args.all:
        sources = _only_fair(lineage, sources, notes)

    clips = Clips(sources, clip_frames(found.readable), stride, args.start_before, goal)
    check_actions(model, clips, args.data)
    check_states_fit(sources, model.state_size, model.states.names)
    return clips


def _fair(lineage: Lineage, sources: Sequence[Source]) -> list[Source]:
    """Return the episodes that training held out or, if there are none, all but those that were trained on."""
    statuses = [(source, lineage.status(source.identity)) for source in sources]
    held_out = [source for source, status in statuses if status == "held_out"]
    return held_out or [source for source, status in statuses if status != "trained_on"]


def _only_fair(lineage: Lineage, sources: list[Source], notes: list[str]) -> list[Source]:
    """Return the episodes to score without --all, and say in `notes` why any are left out."""
    fair = _fair(lineage, sources)
    if not fair and not lineage.held_out:  # as with data.holdout=0: to name this data is to ask for its training set
        notes.append("This model was trained with nothing held out, and on all of these episodes.")
        return sources
    if not fair:
        raise InputError(
            f"the model, its tokenizer or a model that it was made from trained on all {len(sources):,} usable episodes"
            " of --data, or on copies or views of them. Give other episodes, or add --all to score these anyway."
        )
    if len(fair) < len(sources):
        are_held_out = lineage.status(fair[0].identity) == "held_out"
        which = "that training held out" if are_held_out else "that it isn't known to have trained on"
        notes.append(f"Of {len(sources)} episodes, only the {len(fair)} {which} are scored. --all scores any.")
    return fair


def _label_episodes(report: dict[str, Any], lineage: Lineage, scored: Sequence[Source]) -> None:
    """Add to `report` what the episodes `scored` are to the model."""
    statuses = {source.name: lineage.status(source.identity) for source in scored}
    counts = Counter(statuses.values())
    report["episodes"] = {status: counts[status] for status in get_args(Status)}
    for example in report["examples"].values():
        example["status"] = statuses[example["episode"]]


def load_networks(
    model: WorldModel, args: argparse.Namespace, frames: int, notes: list[str]
) -> tuple[Networks, dict[str, dict[str, str]]]:
    """Return the networks of LPIPS and FVD, and the hashes of their weight files.

    Weights that the user names must load. If the default ones don't, their metric is left out, with a note.
    """
    networks = {}
    hashes = {}
    for metric, source in (("lpips", args.lpips), ("fvd", args.fvd)):
        if source == "off":
            continue
        failure = None
        try:
            network, file_hashes = _load_network(metric, source, model, frames)
        except InputError as error:
            if source:
                raise
            failure = str(error).rstrip(".")
        # Either every rank computes a metric, or none does.
        failures = [message for message in ranks.all_gather(failure) if message]
        if failures:
            notes.append(f"No {metric.upper()}: {failures[0]}.")
        else:
            networks[metric] = network
            hashes[metric] = file_hashes

    if "fvd" in hashes and any(digest != fvd.PUBLISHED_SHA256 for digest in hashes["fvd"].values()):
        notes.append(f"{args.fvd} is not the published I3D, so this FVD can't be set beside a paper's.")
    return Networks(networks.get("lpips"), networks.get("fvd")), hashes


def _load_network(metric: str, source: str | None, model: WorldModel, frames: int) -> tuple[Any, dict[str, str]]:
    """Return one metric's network and its files' hashes, after checking that the clips are large enough for it."""
    if metric == "fvd":
        fvd.check_frames(frames)
        return fvd.load_i3d(source, model.device)
    if min(model.frame_size) < 16:
        raise InputError("LPIPS needs frames of 16 pixels or more")
    network, file_hashes = load_lpips(source)
    return network.to(model.device), file_hashes
