"""Generated pictures of one coloured shape, with prompts such as "red circle", and a pixel rule that judges them."""

import numpy as np

SHAPES = ("circle", "square", "triangle", "cross")
COLOURS = {"red": (235, 60, 50), "green": (70, 205, 80), "blue": (60, 110, 245), "yellow": (240, 220, 60)}
BACKGROUND = np.array([24, 24, 28])
PROMPTS = [f"{colour} {shape}" for colour in COLOURS for shape in SHAPES]
LEAST_OVERLAP = 0.75


def inside(shape: str, centre: np.ndarray, area: float, size: int) -> np.ndarray:
    """[size, size], true within the `shape` that has this centre of mass and this share of the picture."""
    x, y = ((np.arange(size) + 0.5) / size - centre[:, None]) / np.sqrt(area)  # so that each shape has area 1
    x, y = np.abs(x), y[:, None]
    if shape == "circle":
        return x**2 + y**2 < 1 / np.pi
    if shape == "triangle":  # equilateral, with its sides 0.439 from the centre
        return np.maximum(y, x * 0.866 - y * 0.5) < 0.439
    far, near = np.maximum(x, np.abs(y)), np.minimum(x, np.abs(y))
    return far < 0.5 if shape == "square" else (far < 1.5 / np.sqrt(5)) & (near < 0.5 / np.sqrt(5))


def picture(number: int, size: int) -> tuple[np.ndarray, str]:
    """uint8 [size, size, 3], and its prompt."""
    rng, prompt = np.random.default_rng(number), PROMPTS[number % len(PROMPTS)]
    colour, shape = prompt.split()
    fine = inside(shape, rng.uniform(0.41, 0.59, 2), rng.uniform(0.15, 0.22), 4 * size)
    cover = fine.reshape(size, 4, size, 4).mean((1, 3))[..., None]
    return np.rint(BACKGROUND + cover * (COLOURS[colour] - BACKGROUND)).astype(np.uint8), prompt


def judge(pixels: np.ndarray) -> str | None:
    """The prompt that uint8 [size, size, 3] shows, if any.

    What stands out from the background is compared with each shape of the same centre and area. The best must
    overlap it by 75%, and 90% of it must be nearest to one colour.
    """
    size, palette = len(pixels), np.array(list(COLOURS.values()))
    bright = np.abs(pixels - BACKGROUND).max(2) > 100
    if not 0.08 < bright.mean() < 0.4:
        return None
    centre = (np.argwhere(bright).mean(0)[::-1] + 0.5) / size
    fits = [inside(shape, centre, bright.mean(), size) for shape in SHAPES]
    overlaps = [(fit & bright).sum() / (fit | bright).sum() for fit in fits]
    hues = (palette - BACKGROUND) / np.linalg.norm(palette - BACKGROUND, axis=1, keepdims=True)
    votes = np.bincount(((pixels[bright] - BACKGROUND) @ hues.T).argmax(1)) / bright.sum()
    if max(overlaps) < LEAST_OVERLAP or votes.max() < 0.9:
        return None
    return f"{list(COLOURS)[votes.argmax()]} {SHAPES[np.argmax(overlaps)]}"
