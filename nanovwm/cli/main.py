"""The entry point of train.py, eval.py, sample.py and `python -m nanovwm`.

It parses the flags (flags.py), finds the module that runs the command, and turns a user's mistake into a short message
with exit status 2. That module, and torch with it, is imported only after the flags are parsed.
"""

import argparse
import importlib
import re
import sys
from itertools import pairwise

from ..messages import InputError, brief
from ..training.recipe import is_override
from .flags import COMMANDS, Parser, make_parser

# The module that runs each command for each kind of model. Each has a `run(args)`. A model's files tell its kind.
RUNNERS = {
    "eval": {"world": "nanovwm.world.cli.eval", "image": "nanovwm.image.eval", "text": "nanovwm.text.eval"},
    "sample": {"world": "nanovwm.world.cli.sample", "image": "nanovwm.image.sample", "text": "nanovwm.text.sample"},
}
# What error messages call each kind.
KINDS = {"world": "a world model", "image": "a text-to-image model", "text": "a model that answers in text"}


def main(command: str | None = None, argv: list[str] | None = None) -> int:
    """Run `command` with the arguments `argv`, and return the exit status. With no `command`, `argv` begins with it."""
    if argv is None:
        argv = sys.argv[1:]
    prog = None
    if command is None:
        command = parse_command(argv)
        argv = argv[1:]
        prog = f"nanovwm {command}"
    if command == "train":
        argv = with_explicit_resume(argv)
    parser = make_parser(command, prog)
    args = parser.parse_intermixed_args(argv)  # overrides may come before, between or after the flags

    try:
        runner = importlib.import_module(runner_for(command, parser, args))
        runner.run(args)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        fix = "Lower train.micro_batch_size, or use a smaller model" if command == "train" else "Ask for less at once"
        print(f"error: out of memory ({brief(error)}).\n{fix}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT, as a shell reports Ctrl-C
    return 0


def parse_command(argv: list[str]) -> str:
    """Return the command that `argv` begins with, as in `nanovwm train ...`."""
    descriptions = " ".join(f"{name}: {description}" for name, description in COMMANDS.items())
    parser = Parser("nanovwm", epilog=descriptions)
    parser.add_argument("command", choices=COMMANDS)
    return parser.parse_args(argv[:1]).command


def with_explicit_resume(argv: list[str]) -> list[str]:
    """Return `argv` with "latest" after a `--resume` that an override follows, which argparse would take for a path."""
    words = []
    for previous, word in pairwise(["", *argv]):
        is_resume = len(previous) > 2 and "--resume".startswith(previous)  # argparse takes abbreviations
        if is_resume and is_override(word) and not word.startswith("-"):
            words.append("latest")
        words.append(word)
    return words


def runner_for(command: str, parser: Parser, args: argparse.Namespace) -> str:
    """Return the name of the module that runs `command`. A flag for another kind of model is an error, not ignored."""
    if command == "train":
        return "nanovwm.cli.train"
    if command == "collect":
        return "nanovwm.cli.collect"

    from .kinds import kind_of  # it imports torch

    kind = kind_of(args.model)
    for dest, kinds in parser.kinds.items():
        was_given = getattr(args, dest) != parser.get_default(dest)
        if was_given and kind not in kinds:
            flag = "--" + dest.replace("_", "-")
            raise InputError(f"{flag} has no use with {KINDS[kind]}, which {args.model} is")
    return RUNNERS[command][kind]


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation. On a CPU, torch reports one as a plain RuntimeError."""
    if isinstance(error, MemoryError):
        return True
    return re.search("out of memory|allocate memory|bad_alloc", str(error)) is not None
