"""Read a picture. Write labelled clips side by side: as a GIF or MP4 that plays them, or a PNG sheet of their frames.

Shapes: B clips, T frames, A action size.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import imageio.v2 as imageio
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from ..messages import InputError, brief, import_extra

PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
KINDS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")  # the only decoders to try
SUFFIXES = (".gif", ".mp4", ".png")
FPS = 6
PANEL, SHEET_PANEL = 128, 96  # frames are enlarged by a whole factor to at least this many pixels
GAP, CAPTION, PANELS_ACROSS = 4, 18, 6
PAPER, INK, ACCENT = (250, 250, 250), (40, 40, 40), (225, 70, 60)
MAX_PIXELS, MAX_PICTURE_PIXELS = 1 << 30, 120_000_000  # to draw in all; to read in one


def picture_pixels(image: Image.Image) -> np.ndarray:
    """uint8 [H, W, 3], the way up that a viewer shows it."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        raise InputError(f"a picture has more than 8 bits a channel (mode {image.mode}). Save it with 8.")
    if image.width * image.height > MAX_PICTURE_PIXELS:  # known from its header, before it is decoded
        raise InputError(f"a picture is {image.width}×{image.height}, over the limit of {MAX_PICTURE_PIXELS:,} pixels")
    upright = ImageOps.exif_transpose(image)
    return np.array((upright.convert("RGBA") if upright.mode == "P" else upright).convert("RGB"))


def read_picture(file: Path | IO[bytes]) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=KINDS) as image:
            return picture_pixels(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises many kinds on a damaged file
        name = file if isinstance(file, Path) else "a stored picture"
        raise InputError(f"{name} is not a readable picture ({brief(error)})") from error


def as_floats(frames: Tensor | np.ndarray) -> Tensor:
    """Convert uint8 frames [..., H, W, 3] to a new float32 tensor [..., 3, H, W] in 0..1. The input is not modified.

    A tensor stays on its device. Training converts after the copy to the GPU, because bytes transfer faster.
    """
    if isinstance(frames, np.ndarray):
        floats = torch.from_numpy(frames.astype(np.float32))  # NumPy copies, as torch rejects negative strides
    else:
        floats = frames.to(torch.float32, copy=True)
    return floats.div_(255).movedim(-1, -3)


def to_bytes(frames: Tensor) -> np.ndarray:
    """[..., 3, H, W] in 0..1 to uint8 [..., H, W, 3]."""
    return (frames.detach().clamp(0, 1) * 255).round().byte().movedim(-3, -1).cpu().numpy()


def save_picture(path: Path, image: Image.Image) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=95)


def write_sheet(path: Path, pictures: Tensor, captions: Sequence[str] = (), across: int = 4) -> None:
    """`pictures` [B, 3, H, W] in rows, each under as much of its caption as fits."""
    (B, _, H, W), font = pictures.shape, ImageFont.load_default(12)
    width, height = (side * -(-PANEL // H) for side in (W, H))
    page = Image.new("RGB", (GAP + min(B, across) * (width + GAP), -(-B // across) * (height + CAPTION + GAP)), PAPER)
    for number, pixels in enumerate(to_bytes(pictures)):
        panel = Image.new("RGB", (width, CAPTION + height), PAPER)
        ImageDraw.Draw(panel).text((0, 2), " ".join(captions[number][:200].split()) if captions else "", INK, font)
        panel.paste(Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST), (0, CAPTION))
        page.paste(panel, (GAP + number % across * (width + GAP), number // across * (height + CAPTION + GAP)))
    save_picture(path, page)


def with_error(clips: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add the absolute difference of a truth and its one guess."""
    truth, guess = clips.values()
    return clips | {"error": (truth - guess).abs()}


def draw_action(action: np.ndarray | None, size: int) -> Image.Image:
    """An `action` scaled to -1..1: a joystick if it has two axes (right, down), else a bar an axis."""
    image, middle, reach = Image.new("RGB", (size, size), (232, 232, 232)), size / 2, size * 0.38
    draw = ImageDraw.Draw(image)
    if action is not None and len(action) == 2:
        tip = tuple((middle + reach * action).tolist())
        draw.line([(middle, middle), tip], INK, width=3)
        draw.circle((middle, middle), 3, INK)
        draw.circle(tip, size / 16, ACCENT)
    elif action is not None:
        edges = np.linspace(6, size - 6, len(action) + 1).tolist()
        for left, right, top in zip(edges, edges[1:], (middle - reach * action).tolist(), strict=False):
            draw.rectangle((left, min(top, middle), max(left, right - 2), max(top, middle)), ACCENT)
    return image


def write_pictures(path: Path, clips: dict[str, Tensor], context: int, actions: Tensor | None = None) -> None:
    """`clips` are [B, T, 3, H, W], the first `context` frames given. `actions` [B, T - 1, A] get a panel too."""
    arrays, sheet = {label: to_bytes(frames) for label, frames in clips.items()}, path.suffix.lower() == ".png"
    B, T, H = next(iter(arrays.values())).shape[:3]
    size = H * -(-(SHEET_PANEL if sheet else PANEL) // H)
    labels = ["action"] * (actions is not None) + list(arrays)
    tracks = [(b, label) for b in range(B) for label in labels]
    if len(tracks) * T * size**2 > MAX_PIXELS:
        raise InputError(f"{path}: {len(tracks)} clips of {T} frames are too many to draw. Write an .npz instead.")
    scaled = None if actions is None else (actions / actions.abs().amax().clamp(min=1e-9)).cpu().numpy()
    font = ImageFont.load_default(12)

    def paste(page: Image.Image, column: int, row: int, b: int, label: str, t: int) -> None:
        x, y = GAP + column * (size + GAP), row * (size + CAPTION + GAP)
        if label in arrays:
            panel = Image.fromarray(arrays[label][b, t]).resize((size, size), Image.Resampling.NEAREST)
        else:
            panel = draw_action(scaled[b, t - 1] if t and scaled is not None else None, size)
        page.paste(panel, (x, y + CAPTION))
        when = "(given)" if t < context and label in arrays else f"+{t - context + 1}" if t >= context else ""
        caption = when if sheet and t else f"{label} {when}"  # on a sheet, a long label may run on to the right
        if not (sheet and t and font.getlength(f"{label} (given)") > t * (size + GAP)):
            ImageDraw.Draw(page).text((x, y + 2), caption, INK, font)

    def blank(columns: int, rows: int) -> Image.Image:
        return Image.new("RGB", (GAP + columns * (size + GAP), rows * (size + CAPTION + GAP)), PAPER)

    path.parent.mkdir(parents=True, exist_ok=True)
    if sheet:
        page = blank(T, len(tracks))
        for row, track in enumerate(tracks):
            for t in range(T):
                paste(page, t, row, *track, t)
        page.save(path)
        return
    across = min(len(tracks), len(labels) * (PANELS_ACROSS // len(labels)) or PANELS_ACROSS)
    pages = [blank(across, -(-len(tracks) // across)) for _ in range(T)]
    for t, page in enumerate(pages):
        for number, track in enumerate(tracks):
            paste(page, number % across, number // across, *track, t)
    if path.suffix.lower() == ".gif":
        pauses = [(3 if t in (0, T - 1) else 1) * 1000 // FPS for t in range(T)]  # linger where the loop joins
        pages[0].save(path, save_all=True, append_images=pages[1:], duration=pauses, loop=0)
    else:
        import_extra("imageio_ffmpeg", "imageio-ffmpeg", f"writing {path}")
        imageio.mimwrite(path, [np.asarray(page) for page in pages], fps=FPS, macro_block_size=2)
