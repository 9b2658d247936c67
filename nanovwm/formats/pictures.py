"""Read images, convert between uint8 pixels and float tensors, and write previews of images and video clips.

A preview shows labelled clips side by side: as a GIF or MP4 that plays them, or as a PNG contact sheet of their frames.

Shapes: B clips or images, T frames, H height, W width, A action size.
"""

import itertools
import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import imageio.v2 as imageio
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from ..messages import InputError, brief, import_extra

# Reading.
PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")  # the suffixes of image files
KINDS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")  # the only decoders that Pillow may try
MAX_PICTURE_PIXELS = 120_000_000  # in one image
NEARLY_WHITE = 240

# Writing previews. Sizes are in pixels.
SUFFIXES = (".gif", ".mp4", ".png")
FPS = 6
MAX_GIF_FPS = 50  # viewers slow down a GIF whose frames are any shorter
LINGER = 0.5  # seconds, where a GIF's loop joins
PANEL = 128  # a frame is enlarged by a whole factor to at least this size
SHEET_PANEL = 96  # likewise, on a contact sheet of clips
GAP = 4
CAPTION = 18  # the height of the text above a panel
PANELS_ACROSS = 6
PAPER = (250, 250, 250)
INK = (40, 40, 40)
ACCENT = (225, 70, 60)
COMMENT = "a preview drawn by nanovwm"  # in a GIF or an MP4, it keeps that from being read as an episode
COMMENT_BYTES = 1024  # it is within so many of one end of the file
MAX_PIXELS = 1 << 30  # in all the panels of one preview


def picture_pixels(image: Image.Image) -> np.ndarray:
    """Return the image as uint8 RGB [H, W, 3], rotated by its EXIF orientation as a viewer would show it."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        raise InputError(f"a picture has more than 8 bits a channel (mode {image.mode}). Save it with 8.")
    if image.width * image.height > MAX_PICTURE_PIXELS:  # known from the header, before anything is decoded
        raise InputError(f"a picture is {image.width}×{image.height}, over the limit of {MAX_PICTURE_PIXELS:,} pixels")
    upright = ImageOps.exif_transpose(image)
    if upright.has_transparency_data:
        return without_alpha(np.array(upright.convert("RGBA")))
    return np.array(upright.convert("RGB"))


def without_alpha(rgba: np.ndarray) -> np.ndarray:
    """Return uint8 RGBA [..., 4] composited over white, or over black if it would not show on white.

    Dropping the alpha would turn a black drawing on a transparent background all black.
    """
    rgb = rgba[..., :3]
    alpha = rgba[..., 3:]
    if alpha.min() == 255 or alpha.max() == 0:  # some renderers leave the alpha of a whole image at 0
        return np.ascontiguousarray(rgb)
    opacity = alpha.astype(np.float32) / 255
    composite = rgb * opacity + 255 * (1 - opacity)
    if composite.min() >= NEARLY_WHITE:
        composite = rgb * opacity
    return np.rint(composite).astype(np.uint8)


def read_picture(file: Path | IO[bytes]) -> np.ndarray:
    """Decode an image file, or an open stream of one, to uint8 RGB [H, W, 3]."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=KINDS) as image:
            return picture_pixels(image)
    except MemoryError:  # this is not the file's fault
        raise
    except Exception as error:  # Pillow raises many kinds of exception on a damaged file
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
    """Convert float frames [..., 3, H, W] in 0..1 to a uint8 array [..., H, W, 3]. Values outside 0..1 are clipped."""
    scaled = frames.detach().clamp(0, 1) * 255
    return scaled.round().byte().movedim(-3, -1).cpu().numpy()


def save_picture(path: Path, image: Image.Image) -> None:
    """Write `image` in the format that the suffix names, creating its folder if needed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=95)


class Grid(NamedTuple):
    """The layout of captioned panels, each `width` by `height`. `scale` enlarges the gaps and the captions."""

    width: int
    height: int
    scale: int = 1

    def corner(self, column: int, row: int) -> tuple[int, int]:
        """Return the top left (x, y) of a cell. The caption starts there, and the panel is below it."""
        gap = GAP * self.scale
        return gap + column * (self.width + gap), row * (self.height + CAPTION * self.scale + gap)

    def blank_page(self, columns: int, rows: int) -> Image.Image:
        return Image.new("RGB", self.corner(columns, rows), PAPER)


def _enlarged(pixels: np.ndarray, width: int, height: int) -> Image.Image:
    """Resize without smoothing, so that a preview shows the model's own pixels."""
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)


def write_sheet(path: Path, pictures: Tensor, captions: Sequence[str] = (), across: int = 4) -> None:
    """Write `pictures` [B, 3, H, W] as a grid with `across` columns, each under as much of its caption as fits."""
    B, _, H, W = pictures.shape
    font = ImageFont.load_default(12)
    zoom = math.ceil(PANEL / H)
    width = W * zoom
    height = H * zoom
    grid = Grid(width, height)
    page = grid.blank_page(min(B, across), math.ceil(B / across))
    for index, pixels in enumerate(to_bytes(pictures)):
        cell = Image.new("RGB", (width, CAPTION + height), PAPER)  # drawn apart, so that it crops a long caption
        if captions:
            one_line = " ".join(captions[index][:200].split())
            ImageDraw.Draw(cell).text((0, 2), one_line, INK, font)
        cell.paste(_enlarged(pixels, width, height), (0, CAPTION))
        row, column = divmod(index, across)
        page.paste(cell, grid.corner(column, row))
    save_picture(path, page)


def with_error(clips: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the two `clips`, the ground truth and a prediction, plus their absolute difference as "error"."""
    truth, prediction = clips.values()
    return clips | {"error": (truth - prediction).abs()}


def draw_action(action: np.ndarray | None, size: int) -> Image.Image:
    """Return a square panel that shows an `action` [A] in -1..1, or an empty panel for None.

    An action with two axes (right, down) is drawn as a joystick. Any other gets one bar per axis.
    """
    image = Image.new("RGB", (size, size), (232, 232, 232))
    if action is None:
        return image
    draw = ImageDraw.Draw(image)
    middle = size / 2
    reach = size * 0.38  # how far from the middle an action of 1 is drawn
    if len(action) == 2:
        tip = tuple((middle + reach * action).tolist())
        stroke = math.ceil(size / 45)
        draw.line([(middle, middle), tip], INK, width=stroke)
        draw.circle((middle, middle), stroke, INK)
        draw.circle(tip, size / 16, ACCENT)
        return image
    edges = np.linspace(6, size - 6, len(action) + 1).tolist()
    bar_ends = (middle - reach * action).tolist()
    for axis, end in enumerate(bar_ends):
        left = edges[axis]
        right = max(left, edges[axis + 1] - 2)
        draw.rectangle((left, min(end, middle), right, max(end, middle)), ACCENT)
    return image


def _time_label(t: int, context: int, is_clip: bool) -> str:
    """Return "+1", "+2", ... for predicted frames, and "(given)" for a clip's context frames."""
    if t >= context:
        return f"+{t - context + 1}"
    if is_clip:
        return "(given)"
    return ""


def _animation_columns(panels_per_clip: int) -> int:
    """Return how many panels go in a row of an animation, keeping each clip's panels in one row if they fit."""
    if panels_per_clip > PANELS_ACROSS:
        return PANELS_ACROSS
    clips_per_row = PANELS_ACROSS // panels_per_clip
    return clips_per_row * panels_per_clip


def _write_animation(path: Path, pages: list[Image.Image], fps: float) -> None:
    """Write one page per frame, as a looping GIF or else as a video."""
    if path.suffix.lower() == ".gif":
        # A GIF counts in hundredths of a second. Rounding the times, not the durations, keeps the mean rate.
        times = np.round(100 * np.arange(len(pages) + 1) / fps)
        milliseconds = (10 * np.diff(times)).tolist()
        for end in (0, -1):
            milliseconds[end] = max(milliseconds[end], 1000 * LINGER)
        pages[0].save(path, save_all=True, append_images=pages[1:], duration=milliseconds, loop=0, comment=COMMENT)
    else:
        import_extra("imageio_ffmpeg", "imageio-ffmpeg", f"writing {path}")
        frames = [np.asarray(page) for page in pages]
        imageio.mimwrite(path, frames, fps=fps, macro_block_size=2, output_params=["-metadata", f"comment={COMMENT}"])


def is_own_animation(path: Path) -> bool:
    """Return whether `path` is a GIF or an MP4 that `write_pictures` drew."""
    suffix = path.suffix.lower()
    if suffix not in (".gif", ".mp4") or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        if suffix == ".mp4":  # its tags come last, and a GIF's comment follows the palette
            file.seek(max(path.stat().st_size - COMMENT_BYTES, 0))
        return COMMENT.encode() in file.read(COMMENT_BYTES)
    return False


def write_pictures(
    path: Path,
    clips: dict[str, Tensor],
    context: int,
    actions: Tensor | None = None,
    times: Sequence[int] = (),
    fps: float = FPS,
    scale: int = 1,
) -> None:
    """Write a preview of `clips`, which maps each label to frames [B, T, 3, H, W] in 0..1.

    A .png is a contact sheet with one row per clip and label. A .gif or .mp4 plays them side by side. The first
    `context` frames are marked as given. `actions` [B, T - 1, A] get a panel of their own. If the frames were picked
    from longer clips, `times` are their indices there. `scale` makes everything that many times as large.
    """
    is_sheet = path.suffix.lower() == ".png"
    pixels = {label: to_bytes(frames) for label, frames in clips.items()}  # each [B, T, H, W, 3]
    labels = list(pixels)
    B, T, H, W, _ = pixels[labels[0]].shape
    min_width = SHEET_PANEL if is_sheet else PANEL  # a caption has to fit
    zoom = math.ceil(min_width / W) * scale
    width = W * zoom
    height = H * zoom
    grid = Grid(width, height, scale)

    scaled_actions = None
    if actions is not None:
        labels.insert(0, "action")
        largest = actions.abs().amax().clamp(min=1e-9)
        scaled_actions = (actions / largest).cpu().numpy()
    tracks = list(itertools.product(range(B), labels))  # a track is the T panels of one clip and label
    if len(tracks) * T * width * height > MAX_PIXELS:
        fix = "Lower --scale" if scale > 1 else "Write an .npz instead"
        raise InputError(f"{path}: {len(tracks)} clips of {T} frames are too many to draw. {fix}.")
    font = ImageFont.load_default(12 * scale)

    def draw_panel(page: Image.Image, column: int, row: int, b: int, label: str, t: int) -> None:
        if label in pixels:
            panel = _enlarged(pixels[label][b, t], width, height)
        elif scaled_actions is not None and t > 0:
            panel = draw_action(scaled_actions[b, t - 1], min(width, height))  # the action that led to this frame
        else:
            panel = draw_action(None, min(width, height))
        x, y = grid.corner(column, row)
        page.paste(panel, (x, y + CAPTION * scale))

        time_label = _time_label(times[t] if times else t, context, is_clip=label in pixels)
        caption = f"{label} {time_label}"
        if is_sheet and t > 0:  # only the first panel of a row has the label
            caption = time_label
            if font.getlength(f"{label} (given)") > t * (width + GAP * scale):
                return  # a long label runs on over this panel
        ImageDraw.Draw(page).text((x, y + 2 * scale), caption, INK, font)

    path.parent.mkdir(parents=True, exist_ok=True)
    if is_sheet:
        page = grid.blank_page(T, len(tracks))
        for row, (b, label) in enumerate(tracks):
            for t in range(T):
                draw_panel(page, t, row, b, label, t)
        page.save(path)
        return

    columns = min(len(tracks), _animation_columns(len(labels)))
    rows = math.ceil(len(tracks) / columns)
    pages = []
    for t in range(T):
        page = grid.blank_page(columns, rows)
        for index, (b, label) in enumerate(tracks):
            row, column = divmod(index, columns)
            draw_panel(page, column, row, b, label, t)
        pages.append(page)
    _write_animation(path, pages, fps)
