"""Put an evaluation report (metrics.json) into tables and sentences, for the terminal and for page.py."""

from typing import Any

import scipy

from ..model import ENDING_THRESHOLD

COLUMNS = {  # each metric's heading and decimal places
    "psnr": ("PSNR", 2),
    "ssim": ("SSIM", 3),
    "mse": ("MSE", 5),
    "lpips": ("LPIPS", 4),
    "fvd": ("FVD", 1),
    "motion": ("Motion", 3),
    "reward_error": ("Reward error", 4),
    "state_error": ("State error", 4),
    "repeated": ("Repeated frames", 3),
    "loss": ("Token loss", 3),  # only the model has one, so it goes below the table
}
RIVALS = {"repeat_last": "repeating the last frame", "shuffled_actions": "its own rollouts with the wrong actions"}
STATUSES = {"trained_on": "trained on", "held_out": "held out", "new": "new", "unknown": "perhaps trained on"}
ROUND_FRAMES = (1, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000)  # in a table by frame, besides the last


def predictors(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the scores of the model and of each baseline that has any, by name."""
    found = {"model": report}
    for name, scores in report["baselines"].items():
        if scores:
            found[name] = scores
    return found


def cell(scores: dict[str, Any], metric: str) -> str:
    """Return a metric as "mean ± standard error", leaving out whichever part wasn't computed."""
    _, decimals = COLUMNS[metric]
    value = scores.get(metric)
    error = scores["standard_errors"].get(metric)
    if value is None:
        return ""
    if error is None:
        return f"{value:z.{decimals}f}"
    return f"{value:z.{decimals}f} ± {error:.{decimals}f}"


def table(report: dict[str, Any]) -> list[list[str]]:
    """Return the table of scores: a row of headings, then a row for each predictor."""
    metrics = [metric for metric in COLUMNS if metric != "loss" and report[metric] is not None]
    rows = [["", *(COLUMNS[metric][0] for metric in metrics)]]
    for name, scores in predictors(report).items():
        rows.append([name, *(cell(scores, metric) for metric in metrics)])
    return rows


def table_by_view(report: dict[str, Any]) -> list[list[str]]:
    """Return the PSNR and SSIM of each camera by itself: a row of headings, then a row for each predictor."""
    columns = [(camera, metric) for camera in report["views"] for metric in ("psnr", "ssim")]
    rows = [["", *(f"{COLUMNS[metric][0]}, {camera}" for camera, metric in columns)]]
    for name in predictors(report):
        rows.append([name, *(cell(report["views"][camera][name], metric) for camera, metric in columns)])
    return rows


def verdict(report: dict[str, Any]) -> str:
    """Return the report's first sentence: whether the model beat the baselines that it should beat, by PSNR."""
    clauses = []
    for name, rival in RIVALS.items():
        scores = report["baselines"][name]
        if scores is None:
            continue
        lead = scores["lead"]
        error = scores["standard_errors"]["lead"]
        if abs(lead) < 0.05:
            clauses.append(f"ties with {rival}")
            continue
        clause = f"{'beats' if lead > 0 else 'loses to'} {rival} by {abs(lead):.1f}"
        if error is None:
            clause += " dB in this one episode"
        else:
            clause += f" ± {error:.1f} dB"
            if abs(lead) < error * scipy.special.stdtrit(report["protocol"]["episodes"] - 1, 0.975):  # a t-test at 5%
                clause += " (which may be chance)"
        clauses.append(clause)
    sentence = f"The model {', and '.join(clauses)}."
    trained_on = report["episodes"]["trained_on"]
    if trained_on:
        episodes = report["protocol"]["episodes"]
        sentence += f" But it was trained on {trained_on} of these {episodes} episodes, so this is no fair test."
    if report["warnings"]:  # PSNR alone can flatter a model that erases what moves
        sentence += " See the warnings below."
    return sentence


def headline(report: dict[str, Any]) -> str:
    """Return the line above the table, which says what was scored."""
    template = (
        "Protocol {name}: {clips} clips of {episodes} episodes ({statuses}), {frames} frames from {context_frames},"
        " samples: {samples}, temperature {temperature:g}"
    )
    statuses = [f"{count} {STATUSES[status]}" for status, count in report["episodes"].items() if count]
    line = template.format(**report["protocol"], statuses=", ".join(statuses))
    cameras = report["protocol"]["cameras"]
    if cameras:
        line += f", camera: {' above '.join(cameras)}"
    return line


def describe_motion(report: dict[str, Any]) -> str:
    """Return a sentence on what the motion score means, or on why there is none."""
    if report["protocol"]["frames"] < 2:
        return "No motion score: it needs two predicted frames or more."
    if not report["moving_clips"]:
        return "No motion score: nothing moves in these clips."
    return (
        f"Motion: how well the moving pixels' changes match the truth's ({report['moving_clips']:,} of the clips have"
        " any). 1 is perfect, and any still picture gets 0."
    )


def describe_endings(scores: dict[str, Any]) -> str:
    """Return a sentence on how well endings are predicted, from the report's "endings"."""
    parts = ["the clips hold none"]
    if scores["endings"]:
        parts = [f"{scores['recall']:.0%} of {scores['endings']:,} are predicted at their step"]
    if scores["other_steps"]:
        parts.append(f"{scores['false_positive_rate']:.1%} of {scores['other_steps']:,} other steps are taken for one")
    sentence = f"Endings (a probability above {ENDING_THRESHOLD}): {', and '.join(parts)}."
    if scores["auc"] is not None:
        sentence += f" AUC {scores['auc']:.3f}, where 1 is perfect and 0.5 is chance."
    return sentence


def remarks(report: dict[str, Any]) -> list[str]:
    """Return the lines below the table: the token loss, motion, repeated frames and endings, then any notes."""
    lines = [f"Token loss {cell(report, 'loss')}, perplexity {report['perplexity']:.2f}. ± is a standard error."]
    lines.append(describe_motion(report))
    if report["moving_frames"]:
        moving = f"the {report['moving_frames']:,} frames in which the truth moves"
        lines.append(f"Repeated frames: of {moving}, the fraction in which the prediction stands still.")
    if report["state_error"] is not None:
        lines.append("State error: the mean absolute error of the robot's predicted state, in the data's own units.")
    if report["endings"]:
        lines.append(describe_endings(report["endings"]))
    return lines + report["notes"]


def tables_by_frame(report: dict[str, Any]) -> list[list[list[str]]]:
    """Return a table of each score by frame, if the rollouts go past the model's horizon."""
    if report["protocol"]["frames"] <= report["protocol"]["horizon"]:
        return []
    return [table_by_frame(report, metric) for metric in ("psnr", "ssim", "lpips") if metric in report["curves"]]


def table_by_frame(report: dict[str, Any], metric: str) -> list[list[str]]:
    """Return `metric` at some frames, each on its own: a row of their numbers, then a row for each predictor."""
    last = report["protocol"]["frames"]
    frames = [frame for frame in ROUND_FRAMES if frame < last] + [last]
    heading, decimals = COLUMNS[metric]
    rows = [[f"{heading} at frame", *(f"+{frame}" for frame in frames)]]
    for name, scores in predictors(report).items():
        curve = scores["curves"][metric][-last:]  # it may begin with the context frames
        rows.append([name, *(f"{curve[frame - 1]:.{decimals}f}" for frame in frames)])
    return rows


def aligned(rows: list[list[str]]) -> list[str]:
    """Return a line for each row, with the columns aligned."""
    widths = [max(len(text) for text in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded = [text.ljust(width) for text, width in zip(row, widths, strict=True)]
        lines.append("   ".join(padded).rstrip())
    return lines


def as_text(report: dict[str, Any]) -> str:
    """Return the report as plain text."""
    lines = [verdict(report), headline(report), *aligned(table(report)), *remarks(report)]
    if "views" in report:
        lines += ["", *aligned(table_by_view(report))]
    for rows in tables_by_frame(report):
        lines += ["", *aligned(rows)]
    for warning in report["warnings"]:  # last, where they are seen
        lines += ["", f"Warning: {warning}"]
    return "\n".join(lines)
