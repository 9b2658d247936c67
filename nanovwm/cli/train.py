"""The `train.py` command. It hands the parsed flags to api.py, which reads the config and trains."""

import argparse

from .. import api


def run(args: argparse.Namespace) -> None:
    api.run(args.config, args.overrides, args.resume)
