"""The settings of iVideoGPT's published checkpoints. They are in the authors' scripts, and in no checkpoint's files.

So a checkpoint is known by its name: in the Hub's cache, as its folder's, or as a git clone's remote.
"""

import copy
import re
from pathlib import Path

from .spaces import DatasetInfo, Metadata

OXE = Metadata(horizon=14)
BAIR = Metadata(horizon=15, datasets={"bair": DatasetInfo(camera="aux1_image", rewards=False)})
ROBONET = Metadata(horizon=10, datasets={"robonet": DatasetInfo(center_crop=True, rewards=False)})
VP2 = Metadata(horizon=10)
CHECKPOINTS = {  # what follows thuml/ivideogpt-, to the number of context frames and the settings
    "oxe-64-act-free": (2, OXE),
    "oxe-64-act-free-medium": (2, OXE),
    "oxe-256-act-free": (2, OXE),
    "oxe-64-goal-cond": (2, Metadata(horizon=15, goal_conditioned=True)),
    "bair-64-act-free": (1, BAIR),
    "bair-64-act-cond": (1, BAIR),
    "robonet-64-act-cond": (2, ROBONET),
    "vp2-robosuite-64-act-cond": (2, VP2),
    "vp2-robodesk-64-act-cond": (2, VP2),
}


def published_metadata(folder: Path, context_frames: int) -> Metadata:
    """Return the settings of a model that has no nanovwm.json: those of the checkpoint that it is, or the defaults."""
    path = folder.resolve().as_posix()
    names = re.findall(r"/models--thuml--ivideogpt-([^/]+)/snapshots/[^/]+$", path)
    names += re.findall(r"/ivideogpt-([^/]+)$", path)
    git_config = folder / ".git/config"
    if git_config.is_file():
        names += re.findall(r"[/:]thuml/ivideogpt-([\w-]+)", git_config.read_text(errors="replace"))

    for name in names:
        published_context, metadata = CHECKPOINTS.get(name, (0, Metadata()))
        if published_context == context_frames:
            return copy.deepcopy(metadata)
    return Metadata()
