"""Format an evaluation report (metrics.json) as a table for the terminal, and as a self-contained HTML page.

The page's charts are inline SVG and its images are data URLs, so it needs no other file.
"""

import base64
import math
import tempfile
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...formats.pictures import with_error, write_pictures

COLUMNS = {  # each metric's heading and decimal places
    "psnr": ("PSNR", 2),
    "ssim": ("SSIM", 3),
    "mse": ("MSE", 5),
    "lpips": ("LPIPS", 4),
    "fvd": ("FVD", 1),
    "reward_error": ("Reward error", 4),
}
COLOURS = {"model": "#0b63ce", "tokenizer": "#1a8f5a", "repeat_last": "#777777", "shuffled_actions": "#d9730d"}
SHEET_FRAMES = 32  # the most that a contact sheet shows
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fafafa }
body { max-width: 66em; margin: 2em auto; padding: 0 1em }
h1, p, td { overflow-wrap: anywhere } h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin-top: 1.6em }
table { border-collapse: collapse }
td, th { padding: .25em 1.2em .25em 0; border-bottom: 1px solid #ddd; text-align: left }
th, .scores td { white-space: nowrap; font-variant-numeric: tabular-nums } .wide { overflow-x: auto }
img { max-width: 100%; display: block } svg { width: 21em; max-width: 100%; font-size: 12px }
"""


def predictors(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the scores of the model and of each baseline that has any, by name."""
    found = {"model": report}
    for name, scores in report["baselines"].items():
        if scores:
            found[name] = scores
    return found


def cell(scores: dict[str, Any], metric: str, decimals: int) -> str:
    """Return a metric as "mean ± standard error", leaving out whichever part wasn't computed."""
    value = scores[metric]
    error = scores["standard_errors"].get(metric)
    if value is None:
        return ""
    if error is None:
        return f"{value:.{decimals}f}"
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def table(report: dict[str, Any]) -> list[list[str]]:
    """Return the table of scores: a row of headings, then a row for each predictor."""
    metrics = [metric for metric in COLUMNS if report[metric] is not None]
    headings = [COLUMNS[metric][0] for metric in metrics]
    rows = [["", *headings]]
    for name, scores in predictors(report).items():
        row = [name]
        for metric in metrics:
            _, decimals = COLUMNS[metric]
            row.append(cell(scores, metric, decimals))
        rows.append(row)
    return rows


def headline(report: dict[str, Any]) -> str:
    """Return the line above the table, which says what was scored."""
    template = (
        "Protocol {name}: {clips} clips of {episodes} episodes, {frames} frames from {context_frames},"
        " samples: {samples}, temperature {temperature:g}"
    )
    return template.format(**report["protocol"])


def remarks(report: dict[str, Any]) -> list[str]:
    """Return the lines below the table: the token loss, then the report's notes."""
    loss = f"Token loss {cell(report, 'loss', 3)}, perplexity {report['perplexity']:.2f}. ± is a standard error."
    return [loss, *report["notes"]]


def as_text(report: dict[str, Any]) -> str:
    """Return the report as plain text, with its columns aligned."""
    rows = table(report)
    widths = []
    for column in zip(*rows, strict=True):
        widths.append(max(len(text) for text in column))
    lines = [headline(report)]
    for row in rows:
        padded = [text.ljust(width) for text, width in zip(row, widths, strict=True)]
        lines.append("   ".join(padded).rstrip())
    lines += remarks(report)
    return "\n".join(lines)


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

    # The image is 336 by 220. The curves run from x = 58 to 320, and from y = 190 at the bottom to 30 at the top.
    xs = np.linspace(58, 320, frames)

    def to_y(value: float) -> float:
        return 190 - 160 * (value - levels[0]) / (levels[-1] - levels[0])

    def to_points(values: np.ndarray) -> list[str]:
        return [f"{x:.1f},{to_y(value):.1f}" for x, value in zip(xs, values, strict=True)]

    heading, _ = COLUMNS[metric]
    parts = [f'<text x="50" y="16" font-weight="bold">{heading}</text>']
    for level in levels:
        y = to_y(level)
        parts.append(f'<path d="M50 {y:.1f}H328" stroke="#ddd"/>')
        parts.append(f'<text x="45" y="{y + 4:.1f}" text-anchor="end">{level:.4g}</text>')
    frames_per_label = math.ceil(frames / 8)
    for frame in range(0, frames, frames_per_label):
        parts.append(f'<text x="{xs[frame]:.1f}" y="207" text-anchor="middle">+{frame + 1}</text>')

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


def image_tag(clips: dict[str, Tensor], context: int, kind: str) -> str:
    """Return an <img> of the truth, the prediction and their error. `kind` is "gif", or "png" for a contact sheet."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"clip.{kind}")
        write_pictures(path, with_error(clips), context)
        encoded = base64.b64encode(path.read_bytes()).decode()
    return f'<img alt="truth, prediction and error" src="data:image/{kind};base64,{encoded}">'


def html_table(rows: list[list[str]], kind: str = "") -> str:
    """Return `rows` as an HTML table of the CSS class `kind`. The first cell of each row is its heading."""
    body = ""
    for heading, *cells in rows:
        body += f"<tr><th>{escape(heading)}"
        for text in cells:
            body += f"<td>{escape(text)}"
    return f'<div class="wide"><table class="{kind}">{body}</table></div>'


def as_page(report: dict[str, Any], pictures: dict[str, Tensor]) -> str:
    """Return the text of report.html. `pictures` holds the frames of the report's examples, from `evaluate`."""
    protocol = report["protocol"]
    title = escape(f"{protocol['model']} on {protocol['data']}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1><p>{escape(headline(report))}</p>",
        html_table(table(report), "scores"),
    ]
    for remark in remarks(report):
        parts.append(f"<p>{escape(remark)}</p>")

    legend = " &nbsp; ".join(f'<b style="color:{COLOURS[name]}">━ {name}</b>' for name in predictors(report))
    parts.append(f"<h2>By predicted frame</h2><p>{legend}</p>")
    for metric in COLUMNS:
        if metric in report["curves"]:
            parts.append(chart(report, metric))

    for number, (label, example) in enumerate(report["examples"].items()):
        clips = {name: frames[number, None] for name, frames in pictures.items()}
        sheet = {name: frames[:, :SHEET_FRAMES] for name, frames in clips.items()}
        parts.append(f"<h2>The {label} rollout: {example['psnr']:.2f} dB</h2>")
        parts.append(f"<p>{escape(example['episode'])}, from step {example['start']}</p>")
        parts.append(image_tag(clips, protocol["context_frames"], "gif"))
        parts.append(image_tag(sheet, protocol["context_frames"], "png"))

    settings = [[key, str(value)] for key, value in protocol.items()]
    parts.append("<h2>Protocol</h2>")
    parts.append(html_table(settings))

    hashes = []
    for network, files in report["sha256"].items():
        for file, digest in files.items():
            hashes.append([f"{network}: {file}", digest])
    parts.append("<h2>SHA-256 of the weights</h2>")
    parts.append(html_table(hashes))
    parts.append("</html>")
    return "\n".join(parts)
