"""A toy text-to-image data set: one coloured shape per image, with prompts such as "red circle".

`judge` reads the prompt back from an image's pixels, so generated images can be scored without a learned model.
"""

import numpy as np

SHAPES = ("circle", "square", "triangle", "cross")
COLOURS = {"red": (235, 60, 50), "green": (70, 205, 80), "blue": (60, 110, 245), "yellow": (240, 220, 60)}
BACKGROUND = np.array([24, 24, 28])
PROMPTS = [f"{colour} {shape}" for colour in COLOURS for shape in SHAPES]
SUPERSAMPLING = 4
MIN_IOU = 0.75
MIN_COLOUR_FRACTION = 0.9


def inside(shape: str, centre: np.ndarray, area: float, size: int) -> np.ndarray:
    """Return the boolean mask [size, size] of a shape, given its centre of mass (x, y) and its area.

    Both are fractions of the image.
    """
    pixel_centres = (np.arange(size) + 0.5) / size
    offsets = (pixel_centres - centre[:, None]) / np.sqrt(area)  # [2, size], in units that give the shape area 1
    x = np.abs(offsets[0])  # [size]: every shape is symmetric from left to right
    y = offsets[1][:, None]  # [size, 1]
    if shape == "circle":
        return x**2 + y**2 < 1 / np.pi
    if shape == "triangle":  # equilateral, with its sides 0.439 from the centre
        return np.maximum(y, x * 0.866 - y * 0.5) < 0.439
    far = np.maximum(x, np.abs(y))
    if shape == "square":
        return far < 0.5
    near = np.minimum(x, np.abs(y))
    return (far < 1.5 / np.sqrt(5)) & (near < 0.5 / np.sqrt(5))  # a cross of five equal squares


def picture(number: int, size: int) -> tuple[np.ndarray, str]:
    """Return image `number` of the data set as uint8 [size, size, 3], and its prompt."""
    prompt = PROMPTS[number % len(PROMPTS)]
    colour, shape = prompt.split()
    rng = np.random.default_rng(number)
    centre = rng.uniform(0.41, 0.59, 2)
    area = rng.uniform(0.15, 0.22)

    fine_mask = inside(shape, centre, area, SUPERSAMPLING * size)
    cover = fine_mask.reshape(size, SUPERSAMPLING, size, SUPERSAMPLING).mean(axis=(1, 3))  # [size, size]
    pixels = BACKGROUND + cover[..., None] * (COLOURS[colour] - BACKGROUND)
    return np.rint(pixels).astype(np.uint8), prompt


def judge(pixels: np.ndarray) -> str | None:
    """Return the prompt that an image uint8 [size, size, 3] shows, or None if it shows none clearly.

    The foreground is compared with each shape of the same centre and area. The best shape must have an intersection
    over union (IoU) of at least 75%, and 90% of the foreground's pixels must be nearest to one colour.
    """
    size = len(pixels)
    foreground = np.abs(pixels - BACKGROUND).max(axis=2) > 100  # [size, size]
    area = foreground.mean()
    if not 0.08 < area < 0.4:
        return None

    row_and_column = np.argwhere(foreground).mean(axis=0)
    centre = (row_and_column[::-1] + 0.5) / size
    ious = []
    for shape in SHAPES:
        mask = inside(shape, centre, area, size)
        ious.append((mask & foreground).sum() / (mask | foreground).sum())

    # Colours are compared by their direction from the background, so that a dim edge pixel still votes correctly.
    palette = np.array(list(COLOURS.values())) - BACKGROUND  # [colours, 3]
    directions = palette / np.linalg.norm(palette, axis=1, keepdims=True)
    similarity = (pixels[foreground] - BACKGROUND) @ directions.T  # [foreground pixels, colours]
    votes = np.bincount(similarity.argmax(axis=1)) / foreground.sum()

    if max(ious) < MIN_IOU or votes.max() < MIN_COLOUR_FRACTION:
        return None
    colour = list(COLOURS)[votes.argmax()]
    shape = SHAPES[np.argmax(ious)]
    return f"{colour} {shape}"
