"""A small, readable, fast video world model."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data.find import read_episode
    from .world.model import WorldModel

__all__ = ["WorldModel", "read_episode"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` doesn't wait for torch.
    if name == "WorldModel":
        from .world.model import WorldModel

        return WorldModel
    if name == "read_episode":
        from .data.find import read_episode

        return read_episode
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
