"""`eval.py` for an aMUSEd model: score it on held-out images, print a table, and write metrics.json and samples.png."""

import argparse
import math
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from ..devices import checked_device, fastest_dtype
from ..formats.pictures import write_sheet
from ..formats.schema import build
from ..formats.weights import write_json
from ..messages import InputError, is_quiet, note
from ..training.recipe import read_settings
from . import amused
from .data import ImageDataConfig, Images
from .metrics import load_batch, masked_losses
from .model import ImageModel, for_inference, loader_of

SHEET_IMAGES = 4
OPTIONS = ("steps", "temperature", "top_k", "confidence_noise", "seed")  # the flags for `ImageModel.generate`


def run(args: argparse.Namespace) -> None:
    if not args.data and not args.config:
        raise InputError("--data is missing. Give captioned pictures or a table; or a recipe as --config.")
    if is_quiet():  # under torchrun, rank 0 scores everything
        return
    args.out.mkdir(parents=True, exist_ok=True)  # if this fails, it fails before the work

    device = checked_device(args.device)
    parts = for_inference(loader_of(args.model, args.adapter, args.variant)(), device, fastest_dtype(device))
    model = ImageModel(parts)
    config = data_config(args, parts.metadata.data)
    resolution = config.resolution or model.resolution
    multiple = amused.size_multiple(parts)
    if resolution % multiple != 0:
        raise InputError(f"data.resolution is {resolution}, but this model needs a multiple of {multiple}")
    images, split_name = choose_split(args, Images(config, resolution), parts.metadata.data)
    images = images.spread(args.examples)

    write_samples(args, model, images)  # first, as it checks the sampling flags
    report: dict[str, Any] = masked_losses(parts, images, args.seed)
    report["baselines"] = {
        "empty_prompt": masked_losses(parts, images, args.seed, prompted=False),
        "uniform": {"loss": math.log(parts.transformer.config.codebook_size)},
    }
    report["protocol"] = {
        "model": args.model,
        "data": config.path,
        "part": split_name,
        "images": len(images),
        "resolution": resolution,
        "seed": args.seed,
    }
    write_json(args.out / "metrics.json", report)
    print_report(report)
    note(f"wrote metrics.json and samples.png to {args.out}")


def data_config(args: argparse.Namespace, trained_on: amused.TrainingData) -> ImageDataConfig:
    """Return the `[data]` table of `--config`, or else one that reads `--data` as the model's training did."""
    if args.config:
        overrides = [f"data.path={args.data}"] if args.data else []
        table = read_settings(args.config, overrides).get("data")
    else:
        table = asdict(trained_on) | {"path": args.data}
        del table["fingerprint"]
    return build(ImageDataConfig, table, "data")


def choose_split(args: argparse.Namespace, images: Images, trained_on: amused.TrainingData) -> tuple[Images, str]:
    """Return the images to score, and their split's name. Of a recipe's or the model's own data, they are held out."""
    if args.all:
        return images.everything(), "all"
    if images.content_hash() == trained_on.fingerprint:
        images.score_only_unseen(trained_on.holdout)
    elif not args.config and not images.generated:
        note(f"the model has no record of training on {images.config.path} as it is now, so any picture may be scored")
        return images.everything(), "all"
    held_out = images.held_out()
    if len(held_out) == 0:
        raise InputError("training held none of this data out. Give other --data, set data.holdout, or add --all.")
    note(f"only the {len(held_out):,} pictures held out of training are scored. --all scores any.")
    return held_out, "validation"


def write_samples(args: argparse.Namespace, model: ImageModel, images: Images) -> None:
    """Draw the first few images, each above a sample of its prompt."""
    indices = range(min(SHEET_IMAGES, len(images)))
    rngs = [np.random.default_rng([args.seed, index]) for index in indices]
    originals, prompts, _ = load_batch(images, indices, rngs)
    options = {name: getattr(args, name) for name in OPTIONS if getattr(args, name) is not None}
    samples = model.generate(prompts, size=(images.resolution, images.resolution), **options)
    captions = prompts + ["sampled"] * len(prompts)
    write_sheet(args.out / "samples.png", torch.cat([originals, samples.cpu()]), captions, across=len(prompts))


def print_report(report: dict[str, Any]) -> None:
    baselines = report["baselines"]
    print(f"{'':16}{'model':>10}{'empty prompt':>14}")
    for name, unprompted in baselines["empty_prompt"].items():
        print(f"{name:16}{report[name]:10.3f}{unprompted:14.3f}")
    print(f"Losses are in nats per masked code. A uniform guess scores {baselines['uniform']['loss']:.3f}.")
