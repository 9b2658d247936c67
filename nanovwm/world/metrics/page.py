"""Format an evaluation report (metrics.json) as a self-contained HTML page.

The page's charts are inline SVG and its images are data URLs, so it needs no other file. It fits a phone's screen, and
follows the reader's light or dark theme.

Shapes: B clips, C context frames, F future frames, T = C + F.
"""

import base64
import io
import math
import tempfile
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ...formats.pictures import to_bytes, with_error, write_pictures
from .scores import HIGHER_IS_BETTER
from .tables import (
    COLUMNS,
    METRICS_BY_FRAME,
    headline,
    is_long,
    predictors,
    remarks,
    table,
    table_by_frame,
    table_by_view,
)

# Each shows on both themes' backgrounds.
COLOURS = {"model": "#2f7de1", "tokenizer": "#1a9a60", "repeat_last": "#888888", "shuffled_actions": "#d9730d"}
MEANINGS = {
    "model": "The model's own rollouts. It is given the context frames and the true actions, if it takes any.",
    "tokenizer": "A ceiling, not a rival: the true frames, encoded and decoded. The model draws with the same"
    " tokenizer, so this is about the best that it could do.",
    "repeat_last": "The last context frame, repeated: the score for knowing nothing about motion. The model should"
    " beat it.",
    "shuffled_actions": "The model, given another clip's actions. A model that ignores its actions ties with this.",
}
SHEET_FRAMES = 40  # the most predicted frames that a contact sheet shows
GIF_FRAMES = 100  # likewise for an animation
STYLE = """
:root { color-scheme: light dark; --ink: #222; --faint: #5c5c5c; --paper: #fafafa; --rule: #ddd }
@media (prefers-color-scheme: dark) { :root { --ink: #ddd; --faint: #a4a4a4; --paper: #14151a; --rule: #3a3b42 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper) }
body { max-width: 66em; margin: 2em auto; padding: 0 1em }
h1, p, .settings { overflow-wrap: anywhere } h1 { font-size: 1.4em } h2 { font-size: 1.2em; margin-top: 1.6em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } .wide { overflow-x: auto; margin: 1em 0 }
td, th { padding: .25em 1.2em .25em 0; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top }
.settings th { width: 40%; font-weight: normal; color: var(--faint) }
small, figcaption { font-size: 12px; font-weight: normal; color: var(--faint) } th small { display: block }
.warning { padding: .6em 1em; border-left: 4px solid #d9480f; background: #d9480f1f }
dt { font-weight: bold } dd { margin: 0 0 .5em 1.5em }
.swatch { display: inline-block; width: 1.1em; margin-right: .4em; border-top: 4px solid; vertical-align: middle }
.legend span { margin-right: 1em; white-space: nowrap }
img { max-width: 100%; display: block } svg { width: 324px; max-width: 100%; font-size: 12px; fill: currentColor }
.sheet { display: grid; grid-template-columns: repeat(auto-fill, minmax(80px, 1fr)); gap: .8em 4px }
.sheet figure { margin: 0 } .sheet img { width: 100%; image-rendering: pixelated; background: #888 }
@media (max-width: 40em) {
  table { font-size: 12px; width: 100% } table small { font-size: 11px } td, th { padding-right: .4em }
  td small { display: block } td:last-child, th:last-child { padding-right: 0 }
  .sheet { grid-template-columns: repeat(auto-fill, minmax(64px, 1fr)) }
}
"""


def direction(metric: str) -> str:
    if metric == "motion" or HIGHER_IS_BETTER.get(metric):
        return "higher is better"
    return "lower is better"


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


def _curves(report: dict[str, Any], metric: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the mean and the standard error of `metric` at each predicted frame, for each predictor that has it."""
    frames = report["protocol"]["frames"]
    curves = {}
    for name, scores in predictors(report).items():
        if metric not in scores["curves"]:
            continue
        mean = np.array(scores["curves"][metric][-frames:])  # a curve may begin with the context frames
        error = np.zeros_like(mean)
        if scores["curve_errors"][metric]:  # a single episode has none
            error = np.array(scores["curve_errors"][metric][-frames:])
        curves[name] = (mean, error)
    return curves


def chart(report: dict[str, Any], metric: str) -> str:
    """Return an SVG chart of `metric` by frame: a line for each predictor, in a band of one standard error."""
    frames = report["protocol"]["frames"]
    curves = _curves(report, metric)
    low = min((mean - error).min() for mean, error in curves.values())
    high = max((mean + error).max() for mean, error in curves.values())
    levels = ticks(low, high)

    # The image is 336 by 220. The curves run from x = 58 to 314, and from y = 190 at the bottom to 30 at the top.
    xs = np.linspace(58, 314, frames)

    def to_y(value: float) -> float:
        return 190 - 160 * (value - levels[0]) / (levels[-1] - levels[0])

    def to_points(values: np.ndarray) -> list[str]:
        return [f"{x:.1f},{to_y(value):.1f}" for x, value in zip(xs, values, strict=True)]

    heading, _ = COLUMNS[metric]
    parts = [f'<text x="50" y="16" font-weight="bold">{heading}, {direction(metric)}</text>']
    for level in levels:
        y = to_y(level)
        parts.append(f'<path d="M50 {y:.1f}H328" stroke="currentColor" opacity=".2"/>')
        parts.append(f'<text x="45" y="{y + 4:.1f}" text-anchor="end">{level:.4g}</text>')
    round_frames = [int(tick) for tick in ticks(0, max(frames, 4)) if 1 < tick <= frames]
    for frame in [1, *round_frames]:
        parts.append(f'<text x="{xs[frame - 1]:.1f}" y="207" text-anchor="middle">+{frame}</text>')

    for name, (mean, error) in curves.items():
        colour = COLOURS[name]
        upper_edge = to_points(mean + error)
        lower_edge = to_points(mean - error)
        band = " ".join(upper_edge + lower_edge[::-1])
        line = " ".join(to_points(mean))
        parts.append(f'<polygon points="{band}" fill="{colour}" opacity=".2"/>')
        # "h0" adds a segment of no length, so that a curve of one frame still shows, as a dot.
        parts.append(f'<path d="M{line}h0" fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round"/>')
    body = "".join(parts)
    return f'<svg viewBox="0 0 336 220" role="img" aria-label="{metric} by frame">{body}</svg>'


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


def _image(data: bytes, kind: str, description: str) -> str:
    encoded = base64.b64encode(data).decode()
    return f'<img alt="{description}" src="data:image/{kind};base64,{encoded}">'


def image_tag(clips: dict[str, Tensor], context: int, kind: str) -> str:
    """Return an <img> of the truth, the prediction and their error, as a "gif" or a "png"."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"clip.{kind}")
        write_animation(path, clips, context)
        return _image(path.read_bytes(), kind, "truth, prediction and error")


def sheet(clips: dict[str, Tensor], context: int) -> str:
    """Return a contact sheet of one clip [1, T, 3, H, W]. Each frame is an image of its own, so the sheet can wrap."""
    figures = []
    for t in frames_to_show(context, clips["truth"].shape[1], SHEET_FRAMES):
        panels = with_error({name: frames[0, t] for name, frames in clips.items()})  # each [3, H, W]
        # A transparent row of pixels goes between the panels.
        rgba = [np.pad(to_bytes(panel), ((0, 0), (0, 0), (0, 1)), constant_values=255) for panel in panels.values()]
        column = np.concatenate([np.pad(panel, ((1, 0), (0, 0), (0, 0))) for panel in rgba])  # [3·(1 + H), W, 4]
        file = io.BytesIO()
        Image.fromarray(column).save(file, "png")
        label = f"+{t - context + 1}" if t >= context else "given"
        image = _image(file.getvalue(), "png", f"truth, prediction and error, {label}")
        figures.append(f"<figure><figcaption>{label}</figcaption>{image}</figure>")
    return f'<div class="sheet">{"".join(figures)}</div>'


def html_table(rows: list[list[str]], kind: str = "") -> str:
    """Return `rows` as an HTML table of the CSS class `kind`. The first cell of each row is its heading."""
    body = ""
    for heading, *cells in rows:
        body += f"<tr><th>{escape(heading)}"
        for text in cells:
            body += f"<td>{escape(text)}"
    return f'<div class="wide"><table class="{kind}">{body}</table></div>'


def _turned_table(rows: list[list[str]], hints: dict[str, str]) -> str:
    """Return a table of tables.py with a column for each predictor, which fits a phone. `hints` go under headings."""
    names, *columns = zip(*rows, strict=True)
    body = "<tr>"
    for name in names:
        body += "<th>" + escape(name).replace("_", "_<wbr>")
    for heading, *cells in columns:
        body += f"<tr><th>{escape(heading)}"
        if heading in hints:
            body += f"<small>{hints[heading]}</small>"
        for text in cells:
            mean, sign, error = escape(text).partition("± ")
            body += f"<td>{mean}<small>{sign.strip()}{error}</small>"
    return f'<div class="wide"><table class="scores">{body}</table></div>'


def _with_swatch(name: str) -> str:
    return f'<i class="swatch" style="color:{COLOURS[name]}"></i>{name}'


def _scores_section(report: dict[str, Any]) -> list[str]:
    hints = {heading: direction(metric) for metric, (heading, _) in COLUMNS.items()}
    parts = [_turned_table(table(report), hints), "<dl>"]
    for name in predictors(report):
        parts.append(f"<dt>{_with_swatch(name)}<dd>{MEANINGS[name]}")
    parts.append("</dl>")
    for remark in remarks(report):
        parts.append(f"<p>{escape(remark)}</p>")
    if "views" in report:
        parts += ["<h2>By camera</h2>", _turned_table(table_by_view(report), hints={})]
    return parts


def _by_frame_section(report: dict[str, Any]) -> list[str]:
    legend = " ".join(f"<span>{_with_swatch(name)}</span>" for name in predictors(report))
    parts = [
        "<h2>By predicted frame</h2><p>Frame +1 is the first after the context. A band is one standard error.</p>",
        f'<p class="legend">{legend}</p>',
    ]
    for metric in COLUMNS:
        if metric in report["curves"]:
            parts.append(chart(report, metric))
    for metric in METRICS_BY_FRAME:
        if is_long(report) and metric in report["curves"]:
            parts.append(_turned_table(table_by_frame(report, metric), hints={}))
    return parts


def distinct_examples(report: dict[str, Any]) -> dict[str, int]:
    """Return the position of each example to show, by its label. With under three clips, some are the same one."""
    if report["protocol"]["clips"] == 1:
        return {"only": 0}
    if report["protocol"]["clips"] == 2:
        return {"best": 0, "worst": 2}
    return {"best": 0, "median": 1, "worst": 2}


def _examples_section(report: dict[str, Any], pictures: dict[str, Tensor]) -> list[str]:
    protocol = report["protocol"]
    context = protocol["context_frames"]
    which_sample = ""
    if protocol["samples"] > 1:
        rank = "best" if protocol["name"] == "ivideogpt" else "first"
        which_sample = f" This is the {rank} of its {protocol['samples']} samples."
    sheet_caption = "From top to bottom: the truth, the prediction, and their difference, in which black is no error."
    if protocol["frames"] > SHEET_FRAMES:
        sheet_caption += " The sheet skips frames; the heading's PSNR is the mean of them all."

    parts = []
    examples = list(report["examples"].values())
    for label, number in distinct_examples(report).items():
        example = examples[number]
        clips = {name: frames[number, None] for name, frames in pictures.items()}
        parts.append(f"<h2>The {label} rollout: {example['psnr']:.2f} dB</h2>")
        parts.append(f"<p>{escape(example['episode'])}, from step {example['start']}.{which_sample}</p>")
        parts.append(image_tag(clips, context, "gif"))
        parts.append(f"<p>{sheet_caption}</p>")
        parts.append(sheet(clips, context))
    return parts


def as_page(report: dict[str, Any], pictures: dict[str, Tensor]) -> str:
    """Return the text of report.html. `pictures` holds the frames of the report's examples, from `evaluate`."""
    protocol = report["protocol"]
    title = escape(f"{protocol['model']} on {protocol['data']}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1><p>{escape(headline(report))}</p>",
        *(f'<p class="warning"><b>Warning:</b> {escape(warning)}</p>' for warning in report.get("warnings", [])),
        *_scores_section(report),
        *_by_frame_section(report),
        *_examples_section(report, pictures),
    ]

    settings = [[key, str(value)] for key, value in protocol.items()]
    parts.append("<h2>Protocol</h2>")
    parts.append(html_table(settings, "settings"))

    hashes = []
    for network, files in report["sha256"].items():
        for file, digest in files.items():
            hashes.append([f"{network}: {file}", digest])
    parts.append("<h2>SHA-256 of the weights</h2>")
    parts.append(html_table(hashes, "settings"))
    parts.append("</html>")
    return "\n".join(parts)
