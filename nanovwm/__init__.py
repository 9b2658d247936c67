"""A small, readable, fast video world model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import train
    from .data.collect import collect
    from .data.find import read_episode, read_episodes
    from .data.write import write_episode
    from .image.model import ImageModel
    from .text.model import TextModel
    from .world.control.env import WorldEnv as WorldEnv
    from .world.control.env import WorldVectorEnv as WorldVectorEnv
    from .world.control.plan import plan
    from .world.control.policies import compare_policies as compare_policies
    from .world.control.real_env import RealEnv as RealEnv
    from .world.control.sb3 import SB3VecEnv as SB3VecEnv
    from .world.model import WorldModel

# The environments and compare_policies are public too. They need gymnasium, so `import *` leaves them out.
__all__ = [
    "ImageModel",
    "TextModel",
    "WorldModel",
    "collect",
    "plan",
    "read_episode",
    "read_episodes",
    "train",
    "write_episode",
]
_HOMES = {
    "train": ".api",
    "WorldModel": ".world.model",
    "WorldEnv": ".world.control.env",
    "WorldVectorEnv": ".world.control.env",
    "SB3VecEnv": ".world.control.sb3",
    "RealEnv": ".world.control.real_env",
    "compare_policies": ".world.control.policies",
    "plan": ".world.control.plan",
    "collect": ".data.collect",
    "read_episode": ".data.find",
    "read_episodes": ".data.find",
    "write_episode": ".data.write",
    "ImageModel": ".image.model",
    "TextModel": ".text.model",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `--help` doesn't wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
