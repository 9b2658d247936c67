"""The `train.py` command. It hands the parsed flags to api.py, which reads the config and trains."""

import argparse

from .. import api
from ..training.recipe import is_override
from ..training.run_folder import LATEST


def run(args: argparse.Namespace) -> None:
    """Train as the parsed command line says. `args` has `config`, `overrides` and `resume`, from flags.py."""
    resume, overrides = resume_and_overrides(args)
    api.run(args.config, overrides, resume)


def resume_and_overrides(args: argparse.Namespace) -> tuple[str | None, list[str]]:
    """Return what to resume (None, "latest" or a checkpoint's path) and the `section.key=value` overrides.

    `main` keeps argparse from taking an override for the path after `--resume`, but a caller's own parsing may not.
    """
    if args.resume and is_override(args.resume):
        return LATEST, [args.resume, *args.overrides]
    return args.resume, args.overrides
