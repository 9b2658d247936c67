"""Generated visual question answering (VQA): questions about frames of the pushing world, answered from its state.

The questions call the pusher "the disc" and the block "the square". Positions are (x, y) in table widths, with y down.
"""

import numpy as np

from ...data import pushing
from ..chat import Conversation, Turn
from .records import Records

COUNT = 20_000  # records, one per episode
SIDE = 256  # pixels
FRAMES = 6  # in an episode. The questions are about the last one
MARGIN = 0.04  # a question is left out if its answer depends on a shorter distance than this
TOUCHING_GAP = 0.002
PUSHERS = ("Red", "Orange", "Pink")  # the names of the colours in pushing.PUSHERS
BLOCKS = ("Blue", "Teal", "Green")  # and in pushing.BLOCKS
QUESTIONS = {
    "disc colour": "What colour is the disc: red, orange or pink?",
    "square colour": "What colour is the square: blue, teal or green?",
    "square across": "Which half of the picture is the square in: left or right?",
    "square down": "Which half of the picture is the square in: top or bottom?",
    "disc across": "Which side of the square is the disc on: left or right?",
    "disc down": "Where is the disc, compared with the square: above or below?",
    "touching": "Does the disc touch the square: yes or no?",
}


def nearest_colour(palette: np.ndarray, colour: np.ndarray) -> int:
    """Return the index of the row of `palette` [colours, 3] that is nearest to `colour` [3]."""
    distances = np.abs(palette - colour).sum(axis=1)
    return int(distances.argmin())


def answers(pusher: np.ndarray, block: np.ndarray, colours: np.ndarray) -> dict[str, str]:
    """Return the true answer to each of `QUESTIONS` that has a clear one.

    `pusher` and `block` are positions [2]. `colours` [3, 3] are those of the table, the pusher and the block.
    """
    _, pusher_colour, block_colour = colours
    truth = {
        "disc colour": PUSHERS[nearest_colour(pushing.PUSHERS, pusher_colour)],
        "square colour": BLOCKS[nearest_colour(pushing.BLOCKS, block_colour)],
    }

    offsets = {  # each with its answer if it is negative, and if it is positive
        "square across": (block[0] - 0.5, "Left", "Right"),
        "square down": (block[1] - 0.5, "Top", "Bottom"),
        "disc across": (pusher[0] - block[0], "Left", "Right"),
        "disc down": (pusher[1] - block[1], "Above", "Below"),
    }
    for name, (offset, if_negative, if_positive) in offsets.items():
        if offset < -MARGIN:
            truth[name] = if_negative
        elif offset > MARGIN:
            truth[name] = if_positive

    nearest_point = np.clip(pusher, block - pushing.HALF, block + pushing.HALF)  # of the block, to the pusher's centre
    gap = np.linalg.norm(nearest_point - pusher) - pushing.RADIUS
    if gap < TOUCHING_GAP:
        truth["touching"] = "Yes"
    elif gap > MARGIN:
        truth["touching"] = "No"
    return truth


class Questions(Records):
    """The `Records` of `data.path=pushing`. A record is a frame, and a group is a question."""

    def __init__(self) -> None:
        self.keys = [str(number) for number in range(COUNT)]
        self.groups = list(QUESTIONS)

    def where(self, index: int) -> str:
        return f"the pushing world's episode {index}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        """Training asks all of a frame's questions in one conversation, which is cheaper. Scoring asks each alone."""
        (episode,) = pushing.trajectories(1, FRAMES, first=index)
        (last_frame,) = episode.frames(SIDE, slice(-1, None))
        media = [[last_frame]]
        truth = answers(episode.pushers[-1], episode.blocks[-1], episode.colours)
        turns = {name: Turn(QUESTIONS[name], f"{answer}.", media) for name, answer in truth.items()}
        if rng is None:
            return [Conversation([turn], group=name) for name, turn in turns.items()]

        first_name, *later_names = rng.permutation(list(turns))
        shuffled = [turns[first_name]]
        for name in later_names:
            shuffled.append(turns[name]._replace(media=()))  # only the first turn shows the image
        return [Conversation(shuffled)]
