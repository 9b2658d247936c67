"""Show the contents of metrics.json: as a table for the terminal, and as one HTML page that needs no other file."""

import base64
import math
import tempfile
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...formats.pictures import with_error, write_pictures

COLUMNS = {  # heading, and decimals
    "psnr": ("PSNR", 2),
    "ssim": ("SSIM", 3),
    "mse": ("MSE", 5),
    "lpips": ("LPIPS", 4),
    "fvd": ("FVD", 1),
    "reward_error": ("Reward error", 4),
}
COLOURS = {"model": "#0b63ce", "tokenizer": "#1a8f5a", "repeat_last": "#777777", "shuffled_actions": "#d9730d"}
SHEET_FRAMES = 32
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fafafa }
body { max-width: 66em; margin: 2em auto; padding: 0 1em }
h1, p, td { overflow-wrap: anywhere } h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin-top: 1.6em }
table { border-collapse: collapse }
td, th { padding: .25em 1.2em .25em 0; border-bottom: 1px solid #ddd; text-align: left }
th, .scores td { white-space: nowrap; font-variant-numeric: tabular-nums } .wide { overflow-x: auto }
img { max-width: 100%; display: block } svg { width: 21em; max-width: 100%; font-size: 12px }
"""


def guesses(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: scores for name, scores in {"model": report, **report["baselines"]}.items() if scores}


def cell(scores: dict[str, Any], metric: str, decimals: int) -> str:
    value, error = scores[metric], scores["standard_errors"].get(metric)
    return "" if value is None else f"{value:.{decimals}f}" + ("" if error is None else f" ± {error:.{decimals}f}")


def table(report: dict[str, Any]) -> list[list[str]]:
    shown = {metric: column for metric, column in COLUMNS.items() if report[metric] is not None}
    rows = [[name, *(cell(found, m, shown[m][1]) for m in shown)] for name, found in guesses(report).items()]
    return [["", *(heading for heading, _ in shown.values())], *rows]


def headline(report: dict[str, Any]) -> str:
    text = "Protocol {name}: {clips} clips of {episodes} episodes, {frames} frames from {context_frames}"
    return f"{text}, samples: {{samples}}, temperature {{temperature:g}}".format(**report["protocol"])


def remarks(report: dict[str, Any]) -> list[str]:
    loss = f"Token loss {cell(report, 'loss', 3)}, perplexity {report['perplexity']:.2f}. ± is a standard error."
    return [loss, *report["notes"]]


def as_text(report: dict[str, Any]) -> str:
    rows = table(report)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return "\n".join([headline(report), *lines, *remarks(report)])


def ticks(low: float, high: float) -> np.ndarray:
    """Round numbers that span `low` to `high`."""
    rough = (high - low) / 4 or abs(high) / 10 or 1
    step = next(s for k in (1, 2, 5, 10) if (s := k * 10.0 ** math.floor(math.log10(rough))) >= rough)
    return np.arange(first := math.floor(low / step), max(math.ceil(high / step), first + 1) + 1) * step


def chart(report: dict[str, Any], metric: str) -> str:
    """A line a guess, in a band of one standard error."""
    found = {name: scores for name, scores in guesses(report).items() if metric in scores["curves"]}
    frames = report["protocol"]["frames"]  # a curve may begin with the context frames, which are left out here
    means = {name: np.array(scores["curves"][metric][-frames:]) for name, scores in found.items()}
    errors = {name: np.array((scores["curve_errors"][metric] or [0])[-frames:]) for name, scores in found.items()}
    levels = ticks(min((means[n] - errors[n]).min() for n in found), max((means[n] + errors[n]).max() for n in found))
    xs = np.linspace(58, 320, frames)

    def y(values: Any) -> Any:
        return 190 - 160 * (values - levels[0]) / (levels[-1] - levels[0])

    def points(values: np.ndarray) -> list[str]:
        return [f"{across:.1f},{down:.1f}" for across, down in zip(xs, y(values), strict=True)]

    parts = [f'<text x="50" y="16" font-weight="bold">{COLUMNS[metric][0]}</text>']
    for level in levels:
        parts.append(f'<path d="M50 {y(level):.1f}H328" stroke="#ddd"/>')
        parts.append(f'<text x="45" y="{y(level) + 4:.1f}" text-anchor="end">{level:.4g}</text>')
    for t in range(0, frames, -(-frames // 8)):
        parts.append(f'<text x="{xs[t]:.1f}" y="207" text-anchor="middle">+{t + 1}</text>')
    for name, mean in means.items():
        band, line = points(mean + errors[name]) + points(mean - errors[name])[::-1], " ".join(points(mean))
        parts.append(f'<polygon points="{" ".join(band)}" fill="{COLOURS[name]}" opacity=".2"/>')
        parts.append(
            f'<path d="M{line}h0" fill="none" stroke="{COLOURS[name]}" stroke-width="2" stroke-linecap="round"/>'
        )
    return f'<svg viewBox="0 0 336 220" role="img" aria-label="{metric} by frame">{"".join(parts)}</svg>'


def picture(clips: dict[str, Tensor], context: int, kind: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        write_pictures(path := Path(folder, f"clip.{kind}"), with_error(clips), context)
        encoded = base64.b64encode(path.read_bytes()).decode()
    return f'<img alt="truth, prediction and error" src="data:image/{kind};base64,{encoded}">'


def html_table(rows: list[list[str]], kind: str = "") -> str:
    cells = (f"<th>{escape(first)}" + "".join(f"<td>{escape(text)}" for text in rest) for first, *rest in rows)
    return f'<div class="wide"><table class="{kind}"><tr>{"<tr>".join(cells)}</table></div>'


def as_page(report: dict[str, Any], pictures: dict[str, Tensor]) -> str:
    protocol = report["protocol"]
    title, context = escape(f"{protocol['model']} on {protocol['data']}"), protocol["context_frames"]
    legend = " &nbsp; ".join(f'<b style="color:{COLOURS[name]}">━ {name}</b>' for name in guesses(report))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1><p>{escape(headline(report))}</p>",
        html_table(table(report), "scores"),
        *(f"<p>{escape(remark)}</p>" for remark in remarks(report)),
        f"<h2>By predicted frame</h2><p>{legend}</p>",
        *(chart(report, metric) for metric in COLUMNS if metric in report["curves"]),
    ]
    for number, (label, example) in enumerate(report["examples"].items()):
        clips = {name: frames[number, None] for name, frames in pictures.items()}
        parts += [
            f"<h2>The {label} rollout: {example['psnr']:.2f} dB</h2>",
            f"<p>{escape(example['episode'])}, from step {example['start']}</p>",
            picture(clips, context, "gif"),
            picture({name: frames[:, :SHEET_FRAMES] for name, frames in clips.items()}, context, "png"),
        ]
    hashes = [[f"{of}: {file}", digest] for of, files in report["sha256"].items() for file, digest in files.items()]
    parts += ["<h2>Protocol</h2>", html_table([[key, str(value)] for key, value in protocol.items()])]
    return "\n".join([*parts, "<h2>SHA-256 of the weights</h2>", html_table(hashes), "</html>"])
