"""`eval.py` for an LLM or VLM: score its answers, print a table, and write metrics.json and answers.jsonl."""

import argparse
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from ..formats.atomic import replacing
from ..formats.schema import build
from ..formats.weights import write_json
from ..messages import InputError, is_quiet, note
from ..training.recipe import read_settings
from .data.conversations import ChatDataConfig, Conversations, Examples
from .loading import Parts, Split
from .metrics import score
from .sample import as_json, load_model

COLUMNS = ("answers", "loss", "exact_match", "precision", "recall", "f1", "iou")
SKIP_CAUSES = {"cut_off": "whose answer was cut off", "unreadable": "unreadable", "weight_zero": "of weight 0"}


def run(args: argparse.Namespace) -> None:
    if not args.data and not args.config:
        raise InputError("--data is missing. Give conversations or a table; or a recipe as --config.")
    if is_quiet():  # under torchrun, rank 0 scores everything
        return
    args.out.mkdir(parents=True, exist_ok=True)  # if this fails, it fails before the work

    if args.config:
        config = data_config_of_recipe(args.config, args.data)
        parts, sampling = load_model(args, format=config.format, resolution=config.resolution)
    else:
        parts, sampling = load_model(args)
        config = data_config_of_model(parts, args.data)
    data = Conversations(config)
    rows, split_name = choose_split(args, data, parts.metadata.split)
    max_length = min(config.max_length, parts.family.limit)
    examples = Examples(data, rows[: args.examples], parts.chat, max_length)
    report, answers = score(parts, examples, sampling, args.seed)

    report["protocol"] = {
        "model": args.model,
        "data": config.path,
        "part": split_name,
        "records": len(examples),
        "seed": args.seed,
        "format": parts.metadata.format,
        "resolution": parts.metadata.resolution,
        **asdict(sampling),
        "dtype": str(next(parts.family.model.parameters()).dtype),
        "quantize": args.quantize,
    }
    write_json(args.out / "metrics.json", report)
    with replacing(args.out / "answers.jsonl") as file:
        file.write_text("".join(f"{as_json(answer)}\n" for answer in answers), "utf-8")
    print_report(report)
    note(f"wrote metrics.json and answers.jsonl to {args.out}")


def data_config_of_recipe(name: str, path: str | None) -> ChatDataConfig:
    """Return the `[data]` table of the recipe `name`, with `path` as its `data.path` if one is given."""
    overrides = []
    if path:
        overrides.append(f"data.path={path}")
    recipe = read_settings(name, overrides)
    return build(ChatDataConfig, recipe.get("data"), "data")


def data_config_of_model(parts: Parts, path: str) -> ChatDataConfig:
    """Return a config that reads and splits `path` as the model's training did, but truncates only at its own limit."""
    recorded = vars(parts.metadata) | vars(parts.metadata.split)
    settings = {key.name: recorded[key.name] for key in fields(ChatDataConfig) if key.name in recorded}
    return ChatDataConfig(path, max_length=parts.family.limit, **settings)


def choose_split(args: argparse.Namespace, data: Conversations, trained_on: Split) -> tuple[np.ndarray, str]:
    """Return the records to score, and their split's name. Of a recipe's or the model's own data, they are held out."""
    if args.all:
        return data.all, "all"
    if not args.config and data.fingerprint != trained_on.fingerprint:
        if trained_on.fingerprint:
            path = data.config.path
            note(f"{path} is not the data that the model trained on, or has changed, so any record may be scored")
        return data.all, "all"

    data.score_only_unseen(trained_on)
    if len(data.test) > 0:
        rows = data.test
        name = "test"
    elif len(data.validation) > 0:
        rows = data.validation
        name = "validation"
    else:
        raise InputError("training held none of this data out. Give other --data, or add --all.")
    note(f"of {len(data.all):,} records, only the {len(rows):,} held out for {name} are scored. --all scores any.")
    return rows, name


def print_report(report: dict[str, Any]) -> None:
    """Print a line of scores for each group if there are several, and one for all the answers."""
    lines = []
    if len(report["groups"]) > 1:
        lines += report["groups"].items()
    lines.append(("all", report))
    columns = [column for column in COLUMNS if column in report]
    name_width = max(len(name) for name, _ in lines)

    print(" " * name_width + "".join(f"{column:>13}" for column in columns))
    for name, scores in lines:
        count = f"{scores['answers']:13}"
        metrics = "".join(f"{scores[column]:13.3f}" for column in columns[1:])
        print(name.ljust(name_width) + count + metrics)

    baseline = report["baselines"]["commonest_answer"]["exact_match"]
    print(f"Each group's commonest answer would match {baseline:.3f}.")
    skipped = report["skipped"]
    if any(skipped.values()):
        counts = [f"{count} {SKIP_CAUSES[cause]}" for cause, count in skipped.items()]
        print(f"Skipped: {', and '.join(counts)}.")
