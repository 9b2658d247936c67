"""Questions about frames of the pushing world, answered from the simulator's state."""

import numpy as np

from ....data import pushing
from ...formats.chat import Conversation, Turn

COUNT, SIDE, FRAMES = 20_000, 256, 6
MARGIN = 0.04  # of the table's width: no question is asked that turns on less than this
PUSHERS, BLOCKS = ("Red", "Orange", "Pink"), ("Blue", "Teal", "Green")
QUESTIONS = {
    "disc colour": "What colour is the disc: red, orange or pink?",
    "square colour": "What colour is the square: blue, teal or green?",
    "square across": "Which half of the picture is the square in: left or right?",
    "square down": "Which half of the picture is the square in: top or bottom?",
    "disc across": "Which side of the square is the disc on: left or right?",
    "disc down": "Where is the disc, compared with the square: above or below?",
    "touching": "Does the disc touch the square: yes or no?",
}


def answers(pusher: np.ndarray, block: np.ndarray, colours: np.ndarray) -> dict[str, str]:
    gap = np.linalg.norm(np.clip(pusher, block - pushing.HALF, block + pushing.HALF) - pusher) - pushing.RADIUS
    signed = {
        "square across": (block[0] - 0.5, "Left", "Right"),
        "square down": (block[1] - 0.5, "Top", "Bottom"),
        "disc across": (pusher[0] - block[0], "Left", "Right"),
        "disc down": (pusher[1] - block[1], "Above", "Below"),
        "touching": (-1 if gap < 0.002 else gap, "Yes", "No"),
    }
    return {
        "disc colour": PUSHERS[np.abs(pushing.PUSHERS - colours[1]).sum(1).argmin()],
        "square colour": BLOCKS[np.abs(pushing.BLOCKS - colours[2]).sum(1).argmin()],
    } | {name: less if value < 0 else more for name, (value, less, more) in signed.items() if abs(value) > MARGIN}


class Questions:
    def __init__(self) -> None:
        self.keys, self.groups = [str(number) for number in range(COUNT)], list(QUESTIONS)

    def where(self, index: int) -> str:
        return f"the pushing world's episode {index}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        """Training asks all of a frame's questions in one conversation, which is cheaper. Scoring asks each alone."""
        (episode,) = pushing.trajectories(1, FRAMES, first=index)
        media = [list(episode.frames(SIDE, slice(-1, None)))]
        truth = answers(episode.pushers[-1], episode.blocks[-1], episode.colours)
        turns = {name: Turn(QUESTIONS[name], f"{answer}.", media) for name, answer in truth.items()}
        if rng is None:
            return [Conversation([turn], None, name) for name, turn in turns.items()]
        first, *others = (turns[name] for name in rng.permutation(list(turns)))
        return [Conversation([first, *(turn._replace(media=()) for turn in others)])]
