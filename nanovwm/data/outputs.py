"""Tell nanovwm's own outputs from data, so that a search of `data.path=.` never finds a run's GIFs or a report's.

Only the names that nanovwm writes, and the GIFs and MP4s that it marks, are left out. So episodes or images that the
user keeps in a run folder still count. The cache needs no rule, as none of its files has the suffix of an episode, an
image or a table.
"""

import fnmatch
from pathlib import Path

from ..formats.pictures import is_own_animation
from ..formats.runs import is_run

RUN_OUTPUTS = {
    "config.json",
    "metrics.jsonl",
    "preview.png",
    "preview.txt",
    "samples",
    "checkpoints",
    "stages",
    "model",
    "adapter",
    "tensorboard",
    "wandb",
    "wandb-id",
}
# What eval.py writes for each kind of model. A folder holds such a report if it has all the files.
REPORTS = [
    {"metrics.json", "report.html", "rollouts.gif"},
    {"metrics.json", "samples.png"},
    {"metrics.json", "answers.jsonl"},
]


def drop_outputs(folder: Path, subfolders: list[str], files: list[str]) -> None:
    """Remove nanovwm's outputs, in place, from the names that `os.walk` yields for `folder`."""
    outputs = {name for name in files if is_own_animation(folder / name)}
    if "config.json" in files and is_run(folder):
        outputs |= RUN_OUTPUTS
    if "plan.json" in files:
        outputs.update(fnmatch.filter(files, "plan-*.gif"), ["plan.json"])
    for report in REPORTS:
        if report.issubset(files):
            outputs |= report
    subfolders[:] = [name for name in subfolders if name not in outputs]
    files[:] = [name for name in files if name not in outputs]
