"""`Acting`: a model's policy as one that `collect` can record in the real environment."""

import numpy as np

from ...data.collect import FramePolicy
from ...data.environments import Step
from ...models.state import State
from ..model import WorldModel
from .real_world import robot_states


class Acting(FramePolicy):
    """It samples its actions, and so explores. Each is held for the model's stride."""

    def __init__(self, model: WorldModel) -> None:
        self.model = model
        self.state: State | None = None

    def __call__(self, history: list[Step], rows: list[np.ndarray]) -> np.ndarray:
        model = self.model
        stride = model.dataset.stride
        if len(rows) % stride:
            return rows[-1]
        frame = history[-1].frame[None]
        states = robot_states(model, history[-1:])
        if self.state is None or not rows:
            context = np.repeat(frame[:, None], model.context_frames, axis=1)
            states = None if states is None else np.repeat(states[:, None], model.context_frames, axis=1)
            self.state = model.start(context, seed=np.random.randint(1 << 31), states=states)  # `collect` seeds that
        else:
            taken = np.concatenate(rows[-stride:])[None]
            self.state.observe(frame, taken.clip(*(bound.numpy() for bound in model.action_range)), states)
        return self.state.act(temperature=1)[0, 0, : model.action_size // stride].cpu().numpy()
