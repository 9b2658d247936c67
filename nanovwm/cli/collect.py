"""`python -m nanovwm collect`: record episodes of a Gymnasium environment."""

import argparse

from ..data.collect import collect

DEFAULT_STEPS = 50_000


def run(args: argparse.Namespace) -> None:
    steps = args.steps
    if steps is None and args.episodes is None:
        steps = DEFAULT_STEPS
    collect(
        args.env,
        args.out,
        args.episodes,
        args.policy,
        args.size,
        args.seed,
        steps=steps,
        max_steps=args.max_steps,
        workers=args.workers,
        camera=args.camera,
        env_kwargs=args.env_kwargs,
    )
