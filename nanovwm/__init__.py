"""A small, readable, fast video world model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data.find import read_episode
    from .pipelines.images import ImageModel
    from .pipelines.text import TextModel
    from .world.env import WorldEnv as WorldEnv
    from .world.env import WorldVectorEnv as WorldVectorEnv
    from .world.model import WorldModel
    from .world.planner import plan

__all__ = ["ImageModel", "TextModel", "WorldModel", "plan", "read_episode"]
_HOMES = {"WorldModel": ".world.model", "plan": ".world.planner", "read_episode": ".data.find"}
_HOMES |= {"ImageModel": ".pipelines.images", "TextModel": ".pipelines.text"}
_HOMES |= {"WorldEnv": ".world.env", "WorldVectorEnv": ".world.env"}  # not in __all__, as they need gymnasium


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` doesn't wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
