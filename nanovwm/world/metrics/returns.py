"""The real returns of an `agent` run, read from the episodes that it has collected: a table, a curve and a GIF."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...data.episodes import Camera
from ...data.find import read_episode
from ...formats.atomic import replacing
from ...formats.pictures import as_floats, save_picture, write_pictures
from ...messages import note
from .page import ticks

MAX_GIF_FRAMES = 250
CURVE_SIZE = (640, 360)
MARGINS = (70, 30, 30, 50)  # left, top, right and bottom


class Return(NamedTuple):
    round: int
    steps: int  # of the whole run, when the episode ended
    value: float


def arrays_in(folder: Path, key: str) -> list[np.ndarray]:
    arrays = []
    for file in sorted(folder.glob("episode-*.npz")):
        with np.load(file) as archive:
            arrays.append(archive[key])
    return arrays


def rewards_in(folder: Path) -> list[np.ndarray]:
    """Return the rewards of each episode in `folder`, in the order in which they were collected."""
    return arrays_in(folder, "reward")


def can_differ(folders: list[Path]) -> bool:
    """Return whether the episodes in `folders` show that one policy could get a greater return than another."""
    rewards = np.unique(np.concatenate([rewards for folder in folders for rewards in rewards_in(folder)]))
    can_end = any(flags.any() for folder in folders for flags in arrays_in(folder, "terminated"))
    return len(rewards) > 1 or (can_end and bool(rewards.any()))


def returns_of(rounds: list[Path]) -> list[Return]:
    """Return those of whole episodes. A round's last one may have been cut short by its budget of steps."""
    found = []
    steps = 0
    for number, folder in enumerate(rounds, start=1):
        episodes = rewards_in(folder)
        for rewards in episodes:
            steps += len(rewards)
            found.append(Return(number, steps, float(rewards.sum())))
        if len(episodes[-1]) < max(map(len, episodes)) and not arrays_in(folder, "terminated")[-1].any():
            found.pop()
    return found


def report(out: Path, number: int, camera: Camera) -> None:
    """Print the mean return of round `number` of the run `out`, and write returns.csv, returns.png and episode.gif."""
    rounds = sorted((out / "episodes").glob("round-*"))
    found = returns_of(rounds[:number])
    own = [entry for entry in found if entry.round == number]
    mean = np.mean([entry.value for entry in own])
    note(f"real return after {own[-1].steps:,} steps: {mean:.4g}, over this round's {len(own)} episodes")
    if number < len(rounds):  # a resumed run is passing through
        return

    lines = [f"{entry.round},{entry.steps},{entry.value:g}\n" for entry in found]
    with replacing(out / "returns.csv") as file:
        file.write_text("round,steps,return\n" + "".join(lines))
    save_picture(out / "returns.png", curve(found))
    frames = read_episode(min(rounds[-1].glob("episode-*.npz")), camera).frames
    times = np.linspace(0, len(frames) - 1, min(len(frames), MAX_GIF_FRAMES)).round().astype(int)
    write_pictures(out / "episode.gif", {f"round {number}": as_floats(frames[times])[None]}, 1, times=times.tolist())


def curve(found: list[Return]) -> Image.Image:
    """Draw each episode's return against the real steps, with a line through each round's mean."""
    rounds, steps, values = np.array(found).T
    step_ticks = ticks(0, steps.max())
    value_ticks = ticks(values.min(), values.max())
    left, top, right, bottom = np.array([0, 0, *CURVE_SIZE]) + np.array(MARGINS) * [1, 1, -1, -1]

    def place(step: float, value: float) -> tuple[float, float]:
        x = np.interp(step, step_ticks[[0, -1]], [left, right])
        y = np.interp(value, value_ticks[[0, -1]], [bottom, top])
        return float(x), float(y)

    image = Image.new("RGB", CURVE_SIZE, "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(13)
    for value in value_ticks:
        _, y = place(0, value)
        draw.line([left, y, right, y], fill="gainsboro")
        draw.text((left - 8, y), f"{value:g}", "black", font, anchor="rm")
    for step in step_ticks:
        draw.text((place(step, 0)[0], bottom + 8), f"{step:,.0f}", "black", font, anchor="mt")
    draw.text((left, top - 10), "Real return of each episode, and each round's mean", "black", font, anchor="lb")
    draw.text(((left + right) / 2, bottom + 28), "Real steps", "black", font, anchor="mt")

    for x, y in map(place, steps, values):
        draw.ellipse([x - 2, y - 2, x + 2, y + 2], fill="lightsteelblue")
    means = [place(steps[rounds == number].mean(), values[rounds == number].mean()) for number in np.unique(rounds)]
    draw.line(means, fill="royalblue", width=3, joint="curve")
    return image
