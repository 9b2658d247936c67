"""Write an evaluation report (metrics.json) as report.html, from the template page.html, and as rollouts.gif.

The page's charts are inline SVG and its images are data URLs, so it needs no other file. It fits a phone's screen, and
follows the reader's light or dark theme.

Shapes: B clips, C context frames, F future frames, T = C + F.
"""

import base64
import io
import math
import tempfile
from pathlib import Path
from typing import Any

import jinja2  # torch requires it
import numpy as np
from PIL import Image
from torch import Tensor

from ...formats.pictures import to_bytes, with_error, write_pictures
from . import tables

SHEET_FRAMES = 40  # the most predicted frames that a contact sheet shows
GIF_FRAMES = 100  # likewise for an animation


def as_page(report: dict[str, Any], pictures: dict[str, Tensor]) -> str:
    """Return the text of report.html. `pictures` holds the frames of the report's examples, from `evaluate`."""
    protocol = report["protocol"]
    context = protocol["context_frames"]
    records = list(report["examples"].values())
    examples = {}
    for label, number in distinct_examples(report).items():
        clips = {name: frames[number, None] for name, frames in pictures.items()}
        examples[label] = records[number] | {"gif": animation(clips, context), "sheet": sheet(clips, context)}

    charts = {}
    directions = {}
    for metric, (heading, _) in tables.COLUMNS.items():
        directions[heading] = "higher is better" if metric in ("psnr", "ssim", "motion") else "lower is better"
        if metric in report["curves"]:
            charts[heading] = chart(report, metric)

    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return template.render(
        report=report,
        protocol=protocol,
        tables=tables,
        directions=directions,
        charts=charts,
        examples=examples,
        sheets_skip=protocol["frames"] > SHEET_FRAMES,
    )


def distinct_examples(report: dict[str, Any]) -> dict[str, int]:
    """Return the position of each example to show, by its label. With under three clips, some are the same one."""
    if report["protocol"]["clips"] == 1:
        return {"only": 0}
    if report["protocol"]["clips"] == 2:
        return {"best": 0, "worst": 2}
    return {"best": 0, "median": 1, "worst": 2}


def chart(report: dict[str, Any], metric: str) -> dict[str, Any]:
    """Return the geometry of a chart of `metric` by frame: the axes' ticks, and each predictor's line and band."""
    F = report["protocol"]["frames"]
    curves = {}  # by predictor, [3, F]: the mean, and one standard error above and below it
    for name, scores in tables.predictors(report).items():
        if metric in scores["curves"]:
            mean = np.array(scores["curves"][metric])
            error = np.array(scores["curve_errors"][metric] or 0)  # a single episode has none
            curves[name] = np.stack([mean, mean + error, mean - error])[:, -F:]  # it may begin with the context frames
    values = np.stack(list(curves.values()))
    levels = ticks(values.min(), values.max())

    # The image is 336 by 220. The curves run from x = 58 to 314, and from y = 190 at the bottom to 30 at the top.
    xs = np.linspace(58, 314, F).round(1)

    def to_y(values: np.ndarray) -> np.ndarray:
        return np.interp(values, levels[[0, -1]], [190, 30]).round(1)

    drawn = {}
    for name, curve in curves.items():
        line, upper, lower = ([f"{x},{y}" for x, y in zip(xs, ys, strict=True)] for ys in to_y(curve))
        drawn[name] = (" ".join(line), " ".join(upper + lower[::-1]))
    round_frames = [int(tick) for tick in ticks(0, max(F, 4)) if 1 < tick <= F]
    return {
        "levels": [(f"{level:.4g}", y) for level, y in zip(levels, to_y(levels), strict=True)],
        "frames": [(frame, xs[frame - 1]) for frame in [1, *round_frames]],
        "curves": drawn,
    }


def ticks(low: float, high: float) -> np.ndarray:
    """Return the ticks of an axis: two or more evenly spaced round numbers that span `low` to `high`."""
    if high != low:
        min_step = (high - low) / 4
    elif high != 0:
        min_step = abs(high) / 10
    else:
        min_step = 1
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    for multiple in (1, 2, 5, 10):
        step = multiple * magnitude
        if step >= min_step:
            break
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return np.arange(first, last + 1) * step


def frames_to_show(context: int, total: int, most: int) -> list[int]:
    """Return indices into a clip of `total` frames: its context, and up to `most` evenly spaced predicted frames."""
    step = math.ceil((total - context) / most)
    predicted = [*range(context + step - 1, total - 1, step), total - 1]
    return [*range(context), *predicted]


def write_animation(path: Path, clips: dict[str, Tensor], context: int) -> None:
    """Write a GIF of the truth and the prediction [B, T, 3, H, W], and their error. A long one skips frames."""
    times = frames_to_show(context, clips["truth"].shape[1], GIF_FRAMES)
    shown = {name: frames[:, times] for name, frames in clips.items()}
    write_pictures(path, with_error(shown), context, times=times)


def animation(clips: dict[str, Tensor], context: int) -> str:
    """Return that GIF in base64."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip.gif")
        write_animation(path, clips, context)
        return base64.b64encode(path.read_bytes()).decode()


def sheet(clips: dict[str, Tensor], context: int) -> list[tuple[str, str]]:
    """Return a contact sheet of one clip [1, T, 3, H, W]: a caption and a PNG in base64 for each frame, so it wraps."""
    figures = []
    for t in frames_to_show(context, clips["truth"].shape[1], SHEET_FRAMES):
        panels = with_error({name: frames[0, t] for name, frames in clips.items()})  # each [3, H, W]
        # A transparent row of pixels goes between the panels.
        rgba = [np.pad(to_bytes(panel), ((0, 0), (0, 0), (0, 1)), constant_values=255) for panel in panels.values()]
        column = np.concatenate([np.pad(panel, ((1, 0), (0, 0), (0, 0))) for panel in rgba])  # [3·(1 + H), W, 4]
        file = io.BytesIO()
        Image.fromarray(column).save(file, "png")
        caption = f"+{t - context + 1}" if t >= context else "given"
        figures.append((caption, base64.b64encode(file.getvalue()).decode()))
    return figures
