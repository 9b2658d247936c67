"""The built-in pushing world: a round pusher and a square block on a walled table, seen from above.

An action is the pusher's velocity (right, down), each in -1..1. The block slides when pushed and doesn't turn.
The reward is 1 with the block at the centre, and falls to 0 in a corner. The two change colour between episodes,
so a tokenizer has to look them up in the context.

Lengths are in table widths. Everything is vectorised over E episodes, and positions are [E, 2] as (x, y).
"""

from typing import NamedTuple

import numpy as np

PUSHING = "pushing"  # the path that means this world, wherever episodes are asked for
RADIUS = 0.11  # of the pusher
HALF = 0.125  # half the block's side
SPEED = 0.1  # the pusher's move along an axis at full action
SUBSTEPS = 4
TABLE = np.array([28, 30, 40], np.float32)
PUSHERS = np.array([[250, 96, 80], [252, 160, 60], [248, 112, 168]], np.float32)
BLOCKS = np.array([[84, 164, 250], [72, 212, 196], [120, 214, 110]], np.float32)


def overlap(pusher: np.ndarray, block: np.ndarray) -> np.ndarray:
    """The shortest move [E, 2] that takes the block clear of the pusher."""
    gap = np.clip(pusher, block - HALF, block + HALF) - pusher  # to the block's nearest point
    distance = np.linalg.norm(gap, axis=-1, keepdims=True)
    return gap / np.maximum(distance, 1e-9) * np.maximum(RADIUS - distance, 0)


def move(pusher: np.ndarray, block: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    for _ in range(SUBSTEPS):
        pusher = np.clip(pusher + np.clip(action, -1, 1) * SPEED / SUBSTEPS, RADIUS, 1 - RADIUS)
        block = np.clip(block + overlap(pusher, block), HALF, 1 - HALF)
        pusher = np.clip(pusher - overlap(pusher, block), RADIUS, 1 - RADIUS)  # a block against a wall pushes back
    return pusher, block


def reward(block: np.ndarray) -> np.ndarray:
    return 1 - np.linalg.norm(block - 0.5, axis=-1) / np.hypot(0.5 - HALF, 0.5 - HALF)


def render(pusher: np.ndarray, block: np.ndarray, colours: np.ndarray, size: int) -> np.ndarray:
    """Frames uint8 [T, size, size, 3] from positions [T, 2] and the colours [3, 3] of table, pusher and block."""
    centres = np.arange(size, dtype=np.float32) + 0.5
    # A pixel is covered by how far inside the outline its centre is, which shows sub-pixel positions.
    x, y = np.abs(centres - (pusher.T[..., None] * size).astype(np.float32))
    disc = np.clip(RADIUS * size + 0.5 - np.sqrt(x[:, None] ** 2 + y[:, :, None] ** 2), 0, 1)
    x, y = np.clip(HALF * size + 0.5 - np.abs(centres - (block.T[..., None] * size).astype(np.float32)), 0, 1)
    square = x[:, None] * y[:, :, None] * (1 - disc)
    return (np.stack([1 - disc - square, disc, square], -1) @ colours + 0.5).astype(np.uint8)


class Trajectory(NamedTuple):
    pushers: np.ndarray  # [T, 2]
    blocks: np.ndarray  # [T, 2]
    colours: np.ndarray  # [3, 3]
    steps: np.ndarray  # float32 [T - 1, 3]: the action, and the reward

    def frames(self, size: int, window: slice = slice(None)) -> np.ndarray:
        return render(self.pushers[window], self.blocks[window], self.colours, size)


def trajectories(count: int, frames: int, held_out: bool = False, first: int = 0) -> list[Trajectory]:
    """Episodes `first` to `first + count - 1` of the training or held-out series. More `frames` only continue them."""
    lead_in = 4  # unrecorded steps, so that episodes also open in mid-push and against walls
    # Each episode has a stream of its own: one row of uniforms to set it up, then one a step.
    streams = (np.random.default_rng([int(held_out), number]) for number in range(first, first + count))
    setup, *noises = np.stack([stream.random((lead_in + frames, 8)) for stream in streams], 1)

    block = 0.25 + 0.5 * setup[:, :2]
    pusher = RADIUS + (1 - 2 * RADIUS) * setup[:, 2:4]
    inside = np.abs(pusher - block).max(1) < HALF + RADIUS
    pusher[inside, 0] = (block + np.where(block < 0.5, 1, -1) * (HALF + RADIUS))[inside, 0]
    jitter = setup[:, 7:] ** 2  # most episodes move smoothly; some are as jumpy as a planner's first guesses

    path, actions, heading = [(pusher, block)], [], np.zeros((count, 2))
    for step, noise in enumerate(noises):
        # Now and then pick a new heading: at the block, or anywhere.
        aim = np.where(noise[:, :1] < 0.55, block + (noise[:, 1:3] - 0.5) * 2 * HALF, noise[:, 1:3]) - pusher
        aim *= np.minimum(2.5 * noise[:, 3:4], 1) / np.maximum(np.abs(aim).max(1, keepdims=True), 1e-9)
        heading = np.where((noise[:, 4:5] < 0.35) | (step == 0), aim, heading)
        actions.append(np.clip(heading + jitter * (2 * noise[:, 5:7] - 1), -1, 1).astype(np.float32))
        pusher, block = move(pusher, block, actions[-1])
        path.append((pusher, block))

    pushers, blocks = np.array(path[lead_in:]).transpose(1, 2, 0, 3)  # each [E, T, 2]
    steps = np.dstack([np.stack(actions, 1)[:, lead_in:], reward(blocks[:, 1:])]).astype(np.float32)
    picked = [palette[(setup[:, 5 + i] * len(palette)).astype(int)] for i, palette in enumerate((PUSHERS, BLOCKS))]
    colours = np.stack(np.broadcast_arrays(TABLE, *picked), 1)
    return list(map(Trajectory, pushers, blocks, colours, steps))
