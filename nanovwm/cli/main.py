"""The arguments of the three commands. They are read before torch is imported, so `--help` answers at once."""

import argparse
import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..messages import InputError, brief
from ..training.recipe import bundled

DEMO_MODEL = Path(__file__).parents[1] / "demo_model"
COMMANDS = {
    "train": "Train a world model, a text-to-image model, the tokenizer of either, or a model that answers in text.",
    "eval": "Score a world model's rollouts beside three baselines, or its planning; or a model's answers.",
    "sample": "Roll a world model out, or play it; make pictures from a prompt; or answer one.",
}
# A model's files say which kind it is, and the kind says which module runs a command.
RUNNERS = {
    "eval": {"world": "nanovwm.world.cli.eval", "text": "nanovwm.text.cli.eval"},
    "sample": {"world": "nanovwm.world.cli.sample", "image": "nanovwm.image.cli", "text": "nanovwm.text.cli.sample"},
}
KINDS = {"world": "a world model", "image": "a text-to-image model", "text": "a model that answers in text"}


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.kinds: dict[str, tuple[str, ...]] = {}  # of model, by the flag that only those take

    def flags_for(self, title: str, *kinds: str) -> Callable[..., None]:
        group = self.add_argument_group(title)
        return lambda *names, **options: self.kinds.update({group.add_argument(*names, **options).dest: kinds})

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
    add: Callable[..., Any] = parser.add_argument
    if command == "train":
        add("--config", required=True, metavar="NAME_OR_FILE", help=f"a TOML or JSON file, or: {', '.join(bundled())}")
        add("--resume", nargs="?", const="latest", metavar="CHECKPOINT", help="go on from it (default: the latest)")
        add("overrides", nargs="*", default=[], metavar="section.key=value", help="such as train.steps=500")
        return parser
    add("--model", default=str(DEMO_MODEL), help="a model folder, a run folder or a Hub id (default: the demo model)")
    add("--temperature", type=float, help="of the logits; 0 is greedy (default: 1; for text, 0)")
    add("--top-k", type=integer(0, 1 << 30), metavar="K", help="0 keeps all (default: 0; for a world model, 100)")
    add("--seed", type=integer(0, 2**32 - 1), default=0)
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    if command == "eval":
        add("--examples", type=count, default=256, metavar="N", help="the most clips or records (default: 256)")
        add("--all", action="store_true", help="score the part of the data that the model trained on, too")
        add("--data", metavar="PATH", help="episodes or conversations in any layout, or 'pushing'")
        add("--out", type=Path, default=Path("runs/eval"), metavar="DIR", help="for the report (default: runs/eval)")
    else:
        add("--samples", type=count, metavar="S", help="rollouts, pictures or answers for each input (default: 1)")
        add("--out", type=Path, help=".gif, .mp4, .png, .npz or .jsonl (default: rollout.gif, image.png or stdout)")

    add = parser.flags_for("MaskGIT", "world", "image")
    add("--steps", type=integer(1, 1024), metavar="N", help="passes a picture (default: 12) or a frame")
    add("--confidence-noise", type=float, metavar="X", help="in the order in which it keeps its codes")

    add = parser.flags_for("world models", "world")
    if command == "eval":
        add("--samples", type=count, metavar="S", help="rollouts from each context (default: 1)")
        add("--protocol", choices=("default", "ivideogpt"), default="default", help="ivideogpt: that paper's rules")
        add("--start-before", type=count, metavar="STEP", help="score only clips that start before this step")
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
        add = parser.flags_for("models that take a prompt", "image", "text")
        add("--prompt", action="append", metavar="TEXT", help="repeat it for a batch")
        add("--image", action="append", type=Path, metavar="FILE", help="to start from or to ask about, or a folder")
        add = parser.flags_for("text-to-image models", "image")
        add("--negative-prompt", metavar="TEXT", help="what to steer away from (default: the empty prompt)")
        add("--guidance", type=float, metavar="X", help="1 or less turns it off (default: the model's, or 10)")
        add("--size", type=count, nargs=2, metavar=("WIDTH", "HEIGHT"), help="default: the trained size")
        add("--mask", type=Path, metavar="FILE", help="repaint only where this is white")
        add("--strength", type=float, metavar="X", help="the share of the steps to run (default: 0.5; with a mask, 1)")
        add("--adapter", metavar="LORA", help="a LoRA file that diffusers saved, or its folder or Hub id")

    add = parser.flags_for("models that answer in text", "text")
    if command == "eval":
        add("--config", metavar="NAME_OR_FILE", help="in place of --data: a recipe, whose held-out data is scored")
    else:
        add("--video", type=Path, metavar="FILE", help="to ask about: a video file or any other episode")
        add("--system", metavar="TEXT", help="the system prompt (default: the model's, if any)")
    add("--max-tokens", type=count, metavar="N", help="in an answer (default: 256; in eval.py, twice the truth's)")
    add("--beams", type=integer(1, 64), metavar="N", help="1 is no beam search (default: the model's)")
    add("--format", metavar="NAME", help="of the prompt, if the model's files don't say")
    add("--resolution", type=integer(1, 4096), metavar="PIXELS", help="show each picture as one square of this side")
    return parser


def runner_for(command: str, parser: Parser, args: argparse.Namespace) -> str:
    """The file that runs `command`. A flag for another kind of model is a mistake, and is not ignored."""
    from .kinds import kind_of

    if command == "train":
        return "nanovwm.cli.train"
    if (kind := kind_of(args.model)) not in RUNNERS[command]:
        raise InputError(f"{args.model} is {KINDS[kind]}, which eval.py doesn't score. Look at its samples.")
    for name, kinds in parser.kinds.items():
        if kind not in kinds and getattr(args, name) != parser.get_default(name):
            raise InputError(f"--{name.replace('_', '-')} has no use with {KINDS[kind]}, which {args.model} is")
    return RUNNERS[command][kind]


def main(command: str | None = None, argv: list[str] | None = None) -> int:
    """Run `command`, or the one that `argv` begins with. Returns the exit status."""
    argv, prog = sys.argv[1:] if argv is None else argv, None
    if command is None:
        top = Parser("nanovwm", epilog=" ".join(f"{name}: {text}" for name, text in COMMANDS.items()))
        top.add_argument("command", choices=COMMANDS)
        command, argv = top.parse_args(argv[:1]).command, argv[1:]
        prog = f"nanovwm {command}"
    args = (parser := make_parser(command, prog)).parse_intermixed_args(argv)
    try:
        importlib.import_module(runner_for(command, parser, args)).run(args)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory|bad_alloc", str(error)):
            raise
        mend = "Lower train.micro_batch_size, or use a smaller model" if command == "train" else "Ask for less at once"
        print(f"error: out of memory ({brief(error)}).\n{mend}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
