"""The arguments of the three commands. This file imports no torch, so `--help` answers at once."""

import argparse
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ..messages import InputError
from .recipe import bundled

DEMO_MODEL = Path(__file__).parents[1] / "demo_model"
COMMANDS = {
    "train": "Train a world model, a text-to-image model, or the tokenizer of either.",
    "eval": "Score a world model's rollouts beside three baselines, or its planning.",
    "sample": "Roll a world model out, or play it; or make pictures from a prompt.",
}

IMAGE_FLAGS = ("negative_prompt", "guidance", "size", "image", "mask", "strength", "adapter")
WORLD_FLAGS = ("input", "episode", "start", "goal", "play", "frames", "dataset", "camera")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help\n")


def integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be an integer from {least} to {most}, not {text!r}")
        return int(text)

    return parse


def make_parser(command: str, prog: str | None) -> Parser:
    parser, count = Parser(prog, description=COMMANDS[command], allow_abbrev=False), integer(1, 100_000)
    add = parser.add_argument
    if command == "train":
        add("--config", required=True, metavar="NAME_OR_FILE", help=f"a TOML or JSON file, or: {', '.join(bundled())}")
        add("--resume", nargs="?", const="latest", metavar="CHECKPOINT", help="go on from it (default: the latest)")
        add("overrides", nargs="*", default=[], metavar="section.key=value", help="such as train.steps=500")
        return parser
    add("--model", default=str(DEMO_MODEL), help="a model folder, a run folder or a Hub id (default: the demo model)")
    add("--samples", type=count, metavar="S", help="rollouts from each context, or pictures (default: 1)")
    add("--temperature", type=float, default=1.0, help="of the logits; 0 is greedy (default: 1)")
    add("--top-k", type=integer(0, 1 << 30), metavar="K", help="0 keeps every code (default: 100; for pictures, 0)")
    add("--steps", type=integer(1, 1024), metavar="N", help="MaskGIT's passes a picture (default: 12) or a frame")
    add("--confidence-noise", type=float, metavar="X", help="in the order in which MaskGIT keeps its codes")
    add("--seed", type=integer(0, 2**32 - 1), default=0)
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    if command == "eval":
        add("--out", type=Path, default=Path("runs/eval"), metavar="DIR", help="for the report (default: runs/eval)")
    else:
        add("--out", type=Path, help=".gif, .mp4, .png or .npz (default: rollout.gif, or image.png)")

    add = parser.add_argument_group("world models").add_argument
    if command == "eval":
        add("--data", metavar="PATH", help="episodes in any layout, or 'pushing'")
        add("--protocol", choices=("default", "ivideogpt"), default="default", help="ivideogpt: that paper's rules")
        add("--clips", type=count, default=256, help="the most to score, spread over the data (default: 256)")
        add("--start-before", type=count, metavar="STEP", help="score only clips that start before this step")
        add("--all-episodes", action="store_true", help="score the episodes that the model trained on, too")
        add("--goal", action="store_true", help="give each clip's last frame as its goal, if the model doesn't ask")
        add("--lpips", metavar="WEIGHTS", help="a folder, a Hub id, or 'off' (default: the published weights)")
        add("--fvd", metavar="WEIGHTS", help="a TorchScript file, a Hub id, or 'off' (default: the published weights)")
        add("--cache", type=Path, default=Path("runs/cache"), metavar="DIR", help="for decoded episodes")
        add("--plan", action="store_true", help="score planning in the real pushing world, in place of rollouts")
        add("--starts", type=integer(1, 1000), default=50, help="the episodes of each --plan task (default: 50)")
    else:
        add("--input", metavar="EPISODE", help="in any layout, or 'pushing' (the default for a model of that world)")
        add("--episode", type=integer(0, 10**9), metavar="N", help="which one, from 0, if the input holds several")
        add("--start", type=integer(0, 10**9), default=0, metavar="STEP", help="the first context frame (default: 0)")
        add("--goal", nargs="?", const="", metavar="PICTURE", help="to reach (default: the clip's last frame)")
        add("--play", action="store_true", help="steer the model yourself, in a browser")
        add("--port", type=integer(0, 65535), default=0, help="for --play, on 127.0.0.1 (default: any free one)")
    add("--frames", type=count, metavar="F", help="frames to predict (default: the trained horizon)")
    add("--dataset", metavar="NAME", help="whose stride and actions to use, if the model trained on a mixture")
    add("--camera", metavar="KEY", help="which frames, if the episodes have several")
    add("--alignment", choices=("leads_from", "led_to"), help="how action row t stands to frame t")
    add("--upside-down", action=argparse.BooleanOptionalAction, help="the frames are stored so")
    add("--center-crop", action=argparse.BooleanOptionalAction, help="crop the frames to a square, don't squash them")

    if command == "sample":
        add = parser.add_argument_group("text-to-image models").add_argument
        add("--prompt", metavar="TEXT")
        add("--negative-prompt", metavar="TEXT", help="what to steer away from (default: the empty prompt)")
        add("--guidance", type=float, metavar="X", help="1 or less turns it off (default: the model's, or 10)")
        add("--size", type=count, nargs=2, metavar=("WIDTH", "HEIGHT"), help="default: the trained size")
        add("--image", type=Path, metavar="FILE", help="a picture to start from")
        add("--mask", type=Path, metavar="FILE", help="repaint only where this is white")
        add("--strength", type=float, metavar="X", help="the share of the steps to run (default: 0.5; with a mask, 1)")
        add("--adapter", metavar="LORA", help="a LoRA file that diffusers saved, or its folder or Hub id")
    return parser


def sampler_for(args: argparse.Namespace) -> str:
    """The file that runs sample.py. A flag for the other kind of model is a mistake, and is not ignored."""
    others = IMAGE_FLAGS if args.prompt is None else WORLD_FLAGS
    if given := [name for name in others if getattr(args, name) not in (None, False)]:
        raise InputError(
            f"--{given[0].replace('_', '-')} {'needs' if args.prompt is None else 'has no use with'} --prompt"
        )
    return "sample" if args.prompt is None else "image"


def main(command: str | None = None, argv: list[str] | None = None) -> int:
    """Run `command`, or the one that `argv` begins with. Returns the exit status."""
    argv, prog = sys.argv[1:] if argv is None else argv, None
    if command is None:
        top = Parser("nanovwm", epilog=" ".join(f"{name}: {text}" for name, text in COMMANDS.items()))
        top.add_argument("command", choices=COMMANDS)
        command, argv = top.parse_args(argv[:1]).command, argv[1:]
        prog = f"nanovwm {command}"
    args = make_parser(command, prog).parse_intermixed_args(argv)
    try:
        if command == "sample":
            command = sampler_for(args)
        importlib.import_module(f".{command}", __package__).run(args)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
