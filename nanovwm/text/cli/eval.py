"""`eval.py` for a model that answers in text: print its scores, and write metrics.json and answers.jsonl."""

import argparse
from dataclasses import asdict, fields

from ...formats.schema import build
from ...formats.weights import replacing, write_json
from ...messages import InputError, is_quiet, note
from ...training.recipe import find_recipe, read_recipe
from ..data.conversations import ChatDataConfig, Conversations, Examples
from ..metrics import score
from .sample import as_json, load_model

COLUMNS = ("answers", "loss", "exact_match", "precision", "recall", "f1", "iou")


def run(args: argparse.Namespace) -> None:
    if not (args.data or args.config):
        raise InputError("--data is missing. Give conversations or a table; or a recipe as --config.")
    if is_quiet():  # under torchrun, the first rank scores it all
        return
    args.out.mkdir(parents=True, exist_ok=True)  # fail before the work, not after it
    if args.config:
        overrides = [f"data.path={args.data}"] * bool(args.data)
        config = build(ChatDataConfig, read_recipe(find_recipe(args.config), overrides).get("data"), "data")
        parts, sampling = load_model(args, format=config.format, resolution=config.resolution)
    else:
        parts, sampling = load_model(args)
        # Read and split the data as training did, but cut off no more than the model must.
        recorded = vars(parts.metadata) | vars(parts.metadata.split)
        shared = {field.name: recorded[field.name] for field in fields(ChatDataConfig) if field.name in recorded}
        config = ChatDataConfig(args.data, max_length=parts.family.limit, **shared)
    data = Conversations(config)
    rows, part = data.all, "all"
    if not args.all and (args.config or data.fingerprint == parts.metadata.split.fingerprint):
        rows, part = (data.test, "test") if len(data.test) else (data.validation, "validation")
        if not len(rows):
            raise InputError("training held none of this data out. Give other --data, or add --all.")
        note(f"of {len(data.all):,} records, only the {len(rows):,} held out for {part} are scored. --all scores any.")
    elif not args.all and parts.metadata.split.fingerprint:
        note(f"{config.path} is not the data that the model trained on, or has changed, so any record may be scored")
    examples = Examples(data, rows[: args.examples], parts.chat, min(config.max_length, parts.family.limit))
    report, answers = score(parts, examples, sampling, args.seed)
    settings = {"model": args.model, "data": config.path, "part": part, "records": len(examples), "seed": args.seed}
    prompting = {"format": parts.metadata.format, "resolution": parts.metadata.resolution}
    write_json(args.out / "metrics.json", report | {"protocol": settings | prompting | asdict(sampling)})
    with replacing(args.out / "answers.jsonl") as file:
        file.write_text("".join(f"{as_json(answer)}\n" for answer in answers), "utf-8")

    lines = [*(report["groups"].items() if len(report["groups"]) > 1 else ()), ("all", report)]
    columns, width = [name for name in COLUMNS if name in report], max(len(name) for name, _ in lines)
    print(" " * width + "".join(f"{name:>13}" for name in columns))
    for name, scores in lines:
        print(f"{name:{width}}{scores['answers']:13}" + "".join(f"{scores[key]:13.3f}" for key in columns[1:]))
    print(f"Each group's commonest answer would match {report['baselines']['commonest_answer']['exact_match']:.3f}.")
    if any((skipped := report["skipped"]).values()):
        print(f"Skipped: {skipped['cut_off']} whose answer was cut off, and {skipped['unreadable']} unreadable.")
    note(f"wrote metrics.json and answers.jsonl to {args.out}")
