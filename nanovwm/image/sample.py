"""`sample.py --prompt` for an aMUSEd model: text to image, image to image, and inpainting."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from ..arguments import checked_count
from ..formats.pictures import PICTURES, as_floats, read_picture, save_picture, to_bytes
from ..messages import InputError, note
from .model import MAX_IMAGES, ImageModel

# The flags that go to `ImageModel.generate` as they are.
OPTIONS = ("negative_prompt", "guidance", "steps", "strength", "temperature", "top_k", "confidence_noise", "seed")


def read_and_crop(path: Path, size: tuple[int, int]) -> Tensor:
    """Return the image at `path` as [3, H, W] in 0..1, scaled to cover `size` (H, W) and centre-cropped."""
    height, width = size
    image = Image.fromarray(read_picture(path))
    image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return as_floats(np.array(image))


def output_files(out: Path, count: int, inputs: list[Path | None]) -> list[Path]:
    """Return the files to write `count` images to: `out` itself for one, or else numbered files beside it."""
    files = [out]
    if count > 1:
        files = [out.with_stem(f"{out.stem}-{number}") for number in range(1, count + 1)]
    if out.suffix.lower() not in PICTURES or out.is_dir():
        raise InputError(f"--out {out} must be a file that ends in {', '.join(PICTURES)}")
    resolved_inputs = {file.resolve() for file in inputs if file is not None}
    if any(file.resolve() in resolved_inputs for file in files):
        raise InputError(f"--out {out} is an input, and would be written over")
    return files


def run(args: argparse.Namespace) -> None:
    if not args.prompt or (args.image and len(args.image) > 1):
        raise InputError(f"{args.model} makes pictures. Give it a --prompt, and at most one --image to start from.")
    image_file = args.image[0] if args.image else None
    samples = args.samples or 1
    checked_count(samples * len(args.prompt), "the number of pictures (--samples for each --prompt)", MAX_IMAGES)
    prompts = []
    for prompt in args.prompt:
        prompts += [prompt] * samples
    out = args.out or Path("image.png")
    files = output_files(out, len(prompts), inputs=[image_file, args.mask])

    model = ImageModel.from_pretrained(args.model, args.device, adapter=args.adapter, variant=args.variant)
    if args.size:
        width, height = args.size
    else:
        width = height = model.resolution
    size = (height, width)

    options = {name: getattr(args, name) for name in OPTIONS if getattr(args, name) is not None}
    if image_file is not None:
        options["image"] = read_and_crop(image_file, size)
    if args.mask is not None:
        options["mask"] = read_and_crop(args.mask, size).mean(dim=0)  # [H, W]: the brightness

    out.parent.mkdir(parents=True, exist_ok=True)  # before the slow part, in case it fails
    images = model.generate(prompts, size=size, **options)
    for file, pixels in zip(files, to_bytes(images), strict=True):
        save_picture(file, Image.fromarray(pixels))
    if len(files) == 1:
        note(f"wrote {files[0]}")
    else:
        note(f"wrote {files[0]} to {files[-1]}")
