"""The built-in toy environment: a round pusher and a square block on a walled table, seen from above.

This file has its physics, its renderer, and the scripted policy that generates episodes.

An action is the pusher's velocity (right, down), each in -1..1. The block slides when pushed and doesn't rotate.
The reward is 1 with the block at the centre, and falls to 0 in a corner. The pusher and the block change colour
between episodes, so a tokenizer has to look their colours up in the context frames.

Lengths are in table widths, and positions are (x, y). Shapes: E episodes, simulated at once; T frames.
"""

from typing import NamedTuple

import numpy as np

from .frame_arrays import Size, height_and_width, resize

PUSHING = "pushing"  # the path that means this world, wherever episodes are asked for
RADIUS = 0.11  # of the pusher
HALF = 0.125  # half the block's side
SPEED = 0.1  # how far the pusher moves along an axis in one step, at full action
SUBSTEPS = 4
LEAD_IN = 4  # unrecorded steps, so that some episodes start in mid-push or against a wall

# RGB colours. Each episode picks one for the pusher and one for the block.
TABLE = np.array([28, 30, 40], np.float32)
PUSHERS = np.array([[250, 96, 80], [252, 160, 60], [248, 112, 168]], np.float32)
BLOCKS = np.array([[84, 164, 250], [72, 212, 196], [120, 214, 110]], np.float32)


def overlap(pusher: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Return the shortest move [E, 2] that takes the block clear of the pusher. It is zero if they don't touch."""
    nearest_point = np.clip(pusher, block - HALF, block + HALF)  # of the block, to the pusher's centre
    gap = nearest_point - pusher
    distance = np.linalg.norm(gap, axis=-1, keepdims=True)  # [E, 1]
    direction = gap / np.maximum(distance, 1e-9)
    depth = np.maximum(RADIUS - distance, 0)
    return direction * depth


def move(pusher: np.ndarray, block: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions [E, 2] of the pusher and the block after one step."""
    displacement = np.clip(action, -1, 1) * SPEED / SUBSTEPS
    for _ in range(SUBSTEPS):
        pusher = np.clip(pusher + displacement, RADIUS, 1 - RADIUS)
        block = np.clip(block + overlap(pusher, block), HALF, 1 - HALF)
        pusher = np.clip(pusher - overlap(pusher, block), RADIUS, 1 - RADIUS)  # a block against a wall pushes back
    return pusher, block


def reward(block: np.ndarray) -> np.ndarray:
    """Return the reward [...] for block positions [..., 2]."""
    distance = np.linalg.norm(block - 0.5, axis=-1)
    corner_distance = np.hypot(0.5 - HALF, 0.5 - HALF)
    return 1 - distance / corner_distance


def render(pusher: np.ndarray, block: np.ndarray, colours: np.ndarray, size: Size) -> np.ndarray:
    """Return frames uint8 [T, H, W, 3] from positions [T, 2] and the colours [3, 3] of table, pusher and block.

    Edges are antialiased: a pixel's coverage is how far inside the outline its centre is. So a frame shows positions
    more finely than one pixel.
    """
    height, width = height_and_width(size)
    size = max(height, width)  # the table is square, and is stretched to any other shape
    dx, dy = _pixel_distances(pusher, size)  # each [T, size]
    distance = np.sqrt(dx[:, None, :] ** 2 + dy[:, :, None] ** 2)  # [T, size, size]
    pusher_cover = np.clip(RADIUS * size + 0.5 - distance, 0, 1)

    cover_x, cover_y = np.clip(HALF * size + 0.5 - _pixel_distances(block, size), 0, 1)  # each [T, size]
    block_cover = cover_x[:, None, :] * cover_y[:, :, None] * (1 - pusher_cover)  # the pusher is drawn on top

    table_cover = 1 - pusher_cover - block_cover
    covers = np.stack([table_cover, pusher_cover, block_cover], axis=-1)  # [T, size, size, 3]
    return resize((covers @ colours + 0.5).astype(np.uint8), height, width)


def _pixel_distances(positions: np.ndarray, size: int) -> np.ndarray:
    """Return [2, T, size]: the distance in pixels from `positions` [T, 2] to each column, and to each row."""
    pixel_centres = np.arange(size, dtype=np.float32) + 0.5
    in_pixels = (positions.T[..., None] * size).astype(np.float32)  # [2, T, 1]
    return np.abs(pixel_centres - in_pixels)


class Trajectory(NamedTuple):
    """One episode as positions. Its frames are rendered on demand, at any resolution."""

    pushers: np.ndarray  # [T, 2]
    blocks: np.ndarray  # [T, 2]
    colours: np.ndarray  # [3, 3]
    steps: np.ndarray  # float32 [T - 1, 3]: the action, then the reward

    def frames(self, size: Size, window: slice = slice(None)) -> np.ndarray:
        return render(self.pushers[window], self.blocks[window], self.colours, size)


def trajectories(
    count: int, frames: int, held_out: bool = False, first: int = 0, players: float = 0.0
) -> list[Trajectory]:
    """Return episodes `first` to `first + count - 1` of the training series, or of the held-out series.

    Each episode has its own RNG, so it is the same whatever `count` is, and asking for more `frames` only continues it.
    A scripted policy steers the pusher, mostly at the block. In the fraction `players` of the episodes it is steered as
    a person does with the arrow keys, and the block may start anywhere, walls and corners included.
    """
    # An episode uses one row of 8 uniforms for its setup, and one more for each step.
    rows = []
    for number in range(first, first + count):
        rng = np.random.default_rng([int(held_out), number])
        rows.append(rng.random((LEAD_IN + frames, 8)))
    uniforms = np.stack(rows, axis=1)  # [LEAD_IN + T, E, 8]
    setup = uniforms[0]
    is_player = setup[:, 4:5] < players
    pusher, block = _start_positions(setup, anywhere=setup[:, 4:5] < 1.4 * players)  # some scripted ones too
    colours = _pick_colours(setup)
    jitter = setup[:, 7:] ** 2  # most episodes move smoothly; some are as jumpy as a planner's first guesses

    pusher_history = [pusher]
    block_history = [block]
    action_history = []
    heading = np.zeros((count, 2))
    keys = np.zeros((count, 2))
    for step, uniform in enumerate(uniforms[1:]):
        # The policy holds its heading, and picks a new one at 35% of the steps.
        changes_heading = (uniform[:, 4:5] < 0.35) | (step == 0)
        heading = np.where(changes_heading, _new_heading(pusher, block, uniform), heading)
        noise = jitter * (2 * uniform[:, 5:7] - 1)
        keys = _held_keys(keys, uniform, is_first=step == 0)
        action = np.where(is_player, keys, np.clip(heading + noise, -1, 1)).astype(np.float32)
        pusher, block = move(pusher, block, action)
        pusher_history.append(pusher)
        block_history.append(block)
        action_history.append(action)

    pushers = np.stack(pusher_history[LEAD_IN:], axis=1)  # [E, T, 2]
    blocks = np.stack(block_history[LEAD_IN:], axis=1)  # [E, T, 2]
    actions = np.stack(action_history, axis=1)[:, LEAD_IN:]  # [E, T - 1, 2]
    rewards = reward(blocks[:, 1:])  # [E, T - 1]
    steps = np.dstack([actions, rewards]).astype(np.float32)
    return [Trajectory(pushers[i], blocks[i], colours[i], steps[i]) for i in range(count)]


def _held_keys(keys: np.ndarray, uniform: np.ndarray, is_first: bool) -> np.ndarray:
    """Return a player's next action [E, 2], of -1, 0 or 1 on each axis, from columns 0 to 2 and 4 of `uniform`.

    Keys are held for 4.5 steps on average. A third of the changes are to a rest, which lasts 12 steps on average.
    """
    is_resting = ~keys.any(axis=1, keepdims=True)
    changes = (uniform[:, 4:5] < np.where(is_resting, 0.08, 0.22)) | is_first
    new_keys = np.where(uniform[:, 2:3] < 0.25, 0, np.floor(3 * uniform[:, :2]) - 1)
    return np.where(changes, new_keys, keys)


def _start_positions(uniform: np.ndarray, anywhere: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return positions [E, 2] of the pusher and the block that don't overlap, from columns 0 to 3 of `uniform`."""
    in_the_middle = 0.25 + 0.5 * uniform[:, :2]
    on_the_table = np.clip(uniform[:, :2], HALF, 1 - HALF)  # against a wall in 44% of these
    block = np.where(anywhere, on_the_table, in_the_middle)
    pusher = RADIUS + (1 - 2 * RADIUS) * uniform[:, 2:4]
    # A pusher that is too near the block is moved to its left or right, whichever side has more room.
    too_near = np.abs(pusher - block).max(axis=1) < HALF + RADIUS
    roomier_side = np.where(block[:, 0] < 0.5, 1, -1)
    clear_x = block[:, 0] + roomier_side * (HALF + RADIUS)
    pusher[too_near, 0] = clear_x[too_near]
    return pusher, block


def _pick_colours(uniform: np.ndarray) -> np.ndarray:
    """Return the colours [E, 3, 3] of table, pusher and block, from columns 5 and 6 of `uniform`."""
    pusher_index = (uniform[:, 5] * len(PUSHERS)).astype(int)
    block_index = (uniform[:, 6] * len(BLOCKS)).astype(int)
    table = np.broadcast_to(TABLE, (len(uniform), 3))
    return np.stack([table, PUSHERS[pusher_index], BLOCKS[block_index]], axis=1)


def _new_heading(pusher: np.ndarray, block: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Return a velocity [E, 2] towards a point on the block or anywhere on the table, from columns 0 to 3."""
    aims_at_block = uniform[:, :1] < 0.55
    point_on_table = uniform[:, 1:3]
    point_on_block = block + (point_on_table - 0.5) * 2 * HALF
    offset = np.where(aims_at_block, point_on_block, point_on_table) - pusher
    speed = np.minimum(2.5 * uniform[:, 3:4], 1)  # along the faster axis; 60% of the headings are at full speed
    longer_axis = np.abs(offset).max(axis=1, keepdims=True)
    return offset * (speed / np.maximum(longer_axis, 1e-9))
