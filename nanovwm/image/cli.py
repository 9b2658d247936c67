"""`sample.py --prompt`: text to image, image to image, and inpainting."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..devices import checked_device
from ..formats.pictures import PICTURES, read_picture, save_picture, to_bytes
from ..messages import InputError, note
from .model import ImageModel

OPTIONS = ("negative_prompt", "guidance", "steps", "strength", "temperature", "top_k", "confidence_noise", "seed")


def fitted(path: Path, size: tuple[int, int]) -> Tensor:
    """[3, H, W]: scaled to cover `size`, and cropped to its middle."""
    picture = ImageOps.fit(Image.fromarray(read_picture(path)), size[::-1], Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255


def run(args: argparse.Namespace) -> None:
    if not args.prompt or len(args.image or ()) > 1:
        raise InputError(f"{args.model} makes pictures. Give it a --prompt, and at most one --image to start from.")
    prompts = [prompt for prompt in args.prompt for _ in range(args.samples or 1)]
    out, count, args.image = args.out or Path("image.png"), len(prompts), args.image and args.image[0]
    files = [out] if count == 1 else [out.with_stem(f"{out.stem}-{number + 1}") for number in range(count)]
    if out.suffix.lower() not in PICTURES or out.is_dir():
        raise InputError(f"--out {out} must be a file that ends in {', '.join(PICTURES)}")
    if {file.resolve() for file in files} & {file.resolve() for file in (args.image, args.mask) if file}:
        raise InputError(f"--out {out} is an input, and would be written over")
    model = ImageModel.from_pretrained(args.model, checked_device(args.device), adapter=args.adapter)
    size = tuple(args.size[::-1]) if args.size else (model.resolution, model.resolution)
    options = {name: value for name in OPTIONS if (value := getattr(args, name)) is not None}
    if args.image:
        options["image"] = fitted(args.image, size)
    if args.mask:
        options["mask"] = fitted(args.mask, size).mean(0)
    out.parent.mkdir(parents=True, exist_ok=True)
    for file, pixels in zip(files, to_bytes(model.generate(prompts, size=size, **options)), strict=True):
        save_picture(file, Image.fromarray(pixels))
    note(f"wrote {files[0]}" + f" to {files[-1]}" * (count > 1))
