"""MiniGrid's LavaGapS6 with only the three actions that do anything there, as `bench.lava:LavaGap-v0`.

The agent must pass a wall of lava through its one gap, to reach the goal. There are 8 layouts. Lava and the goal end an
episode, and only the goal is rewarded: by 1 - 0.9 · steps / 144. Rewards and endings are MiniGrid's own, and so
are the frames, at 64 px. Drawing is most of a step's cost, so each of the few hundred states is drawn only once.
"""

import copy
from collections import deque

import gymnasium as gym
from minigrid.core.constants import DIR_TO_VEC
from minigrid.envs import LavaGapEnv

from nanovwm.data.frame_arrays import resize

LEFT, RIGHT, FORWARD = range(3)
SIZE = 64
FRAMES = {}  # by state
OBSERVATIONS = {}


class LavaGap(LavaGapEnv):
    def __init__(self, render_mode=None):
        super().__init__(size=6, render_mode=render_mode)
        self.action_space = gym.spaces.Discrete(3)

    @property
    def state(self):
        return (*self.gap_pos, *self.agent_pos, self.agent_dir)

    def render(self):
        if self.state not in FRAMES:
            FRAMES[self.state] = resize(super().render()[None], SIZE, SIZE)[0]
        return FRAMES[self.state].copy()

    def gen_obs(self):
        if self.state not in OBSERVATIONS:
            OBSERVATIONS[self.state] = super().gen_obs()
        return copy.deepcopy(OBSERVATIONS[self.state])

    def best_action(self):
        """The first action of a shortest path to the goal, by breadth-first search."""
        waiting = deque([(*self.agent_pos, self.agent_dir, None)])
        seen = set()
        while True:
            x, y, direction, first = waiting.popleft()
            cell = self.grid.get(x, y)
            if cell is not None and cell.type == "goal":
                return first
            if cell is not None or (x, y, direction) in seen:  # a wall, or lava
                continue
            seen.add((x, y, direction))
            dx, dy = DIR_TO_VEC[direction]
            moves = {
                FORWARD: (x + dx, y + dy, direction),
                LEFT: (x, y, (direction - 1) % 4),
                RIGHT: (x, y, (direction + 1) % 4),
            }
            for action, state in moves.items():
                waiting.append((*state, action if first is None else first))


gym.register("LavaGap-v0", LavaGap, max_episode_steps=144)
