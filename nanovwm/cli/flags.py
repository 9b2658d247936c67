"""The command-line flags of train.py, eval.py and sample.py. Nothing here imports torch, so `--help` answers at once.

eval.py and sample.py serve three kinds of model: "world", "image" and "text". A flag that only some kinds take is
added through `Parser.flags_for`, so that main.py can refuse it for the others.
"""

import argparse
import ast
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ..training.recipe import bundled

DEMO_MODEL = Path(__file__).parents[1] / "demo_model"
COMMANDS = {
    "train": "Train a world model, a text-to-image model, the tokenizer of either, or an LLM or VLM.",
    "eval": "Score a world model's rollouts against three baselines, or its planning; or an image or text model.",
    "sample": "Roll a world model out, or play it; generate images from a prompt; or answer a prompt.",
    "collect": "Record episodes of a Gymnasium environment, with your policy or by random exploration.",
}


class Parser(argparse.ArgumentParser):
    """An argument parser that knows which kinds of model each flag is for, and reports a mistake in one line."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The kinds of model that take each flag, by the flag's `dest`. A flag that isn't listed is for every kind.
        self.kinds: dict[str, tuple[str, ...]] = {}

    def flags_for(self, title: str, *kinds: str) -> Callable[..., None]:
        """Start a section of the help, and return an `add_argument` for flags that only these `kinds` take."""
        group = self.add_argument_group(title)

        def add(*names: str, **options: Any) -> None:
            action = group.add_argument(*names, **options)
            self.kinds[action.dest] = kinds

        return add

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help\n")


def integer(least: int, most: int) -> Callable[[str], int]:
    """Return an argparse `type` that accepts the integers from `least` to `most`."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be an integer from {least} to {most}, not {text!r}")
        return int(text)

    return parse


class Cameras(argparse.Action):
    """Stores one name as a str, and several as a tuple. They are separated by spaces or by commas."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        names = [name.strip() for name in ",".join(values).split(",") if name.strip()]
        if not names or len(set(names)) < len(names):
            raise argparse.ArgumentError(self, f"must name each camera once, not {' '.join(values)!r}")
        setattr(namespace, self.dest, names[0] if len(names) == 1 else tuple(names))


class Size(argparse.Action):
    """Stores one side as an int, and a height and a width as a tuple."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        if len(values) > 2:
            raise argparse.ArgumentError(self, f"takes a side, or a height and a width, not {len(values)} numbers")
        setattr(namespace, self.dest, values[0] if len(values) == 1 else tuple(values))


class Keywords(argparse.Action):
    """Adds words of the form KEY=VALUE to a dict."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        keywords = dict(getattr(namespace, self.dest) or {})
        for word in values:
            key, equals, text = word.partition("=")
            if not equals or not key.isidentifier() or key in keywords:
                raise argparse.ArgumentError(self, f"takes KEY=VALUE, with each key once, not {word!r}")
            keywords[key] = literal(text)
        setattr(namespace, self.dest, keywords)


def literal(text: str) -> Any:
    """Return the value that `text` is in JSON or in Python, such as false or (64, 64), or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            value = parse(text)
            json.dumps(value)  # it is recorded as JSON, which has no sets or complex numbers
            return value
    return text


def refuse_quantize(text: str) -> NoReturn:
    raise argparse.ArgumentTypeError("a quantised model can't be trained. Give this flag to sample.py or eval.py")


COUNT = integer(1, 100_000)


def make_parser(command: str, prog: str | None) -> Parser:
    """Return the parser of `command`. `prog` is the program's name in the help; None means the script's name."""
    parser = Parser(prog, description=COMMANDS[command], allow_abbrev=False)
    if command == "train":
        add_train_flags(parser)
        return parser
    if command == "collect":
        add_collect_flags(parser)
        return parser

    add_shared_flags(parser, command)
    add_precision_flags(parser)
    add_maskgit_flags(parser)
    add_world_flags(parser, command)
    if command == "eval":
        add_controller_flags(parser)
    if command == "sample":
        add_prompt_flags(parser)
    else:
        add = parser.flags_for("image and text models", "image", "text")
        add("--config", metavar="NAME_OR_FILE", help="instead of --data: a recipe, whose held-out data is scored")
    add_image_flags(parser, command)
    add_text_flags(parser, command)
    return parser


def add_train_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--config", required=True, metavar="NAME_OR_FILE", help=f"a TOML or JSON file, or: {', '.join(bundled())}")
    add("--resume", nargs="?", const="latest", metavar="CHECKPOINT", help="continue from it (default: the latest)")
    add("--quantize", type=refuse_quantize, help=argparse.SUPPRESS)
    add("overrides", nargs="*", default=[], metavar="section.key=value", help="such as train.steps=500")


def add_collect_flags(parser: Parser) -> None:
    add = parser.add_argument
    many = integer(1, 10**9)
    add("--env", required=True, metavar="ID", help="what gymnasium.make takes, such as Pendulum-v1 or MODULE:Name-v0")
    add("--env-kwargs", action=Keywords, nargs="+", metavar="KEY=VALUE", help="for gymnasium.make, such as g=9.8")
    add("--out", required=True, type=Path, metavar="FOLDER", help="the episodes are added to it")
    add("--episodes", type=many, metavar="N", help="stop after this many episodes")
    add(
        "--steps", type=many, metavar="N", help="stop after this many steps in all (default, with no --episodes: 50000)"
    )
    add("--max-steps", type=many, default=200, metavar="N", help="cut an episode after this many steps (default: 200)")
    add("--policy", metavar="MODULE:FUNCTION", help="from an observation to an action (default: random exploration)")
    add("--camera", action=Cameras, nargs="+", metavar="NAME", help="the observation's images to store (default: one)")
    add(
        "--size",
        action=Size,
        type=integer(8, 1024),
        nargs="+",
        default=64,
        metavar="PX",
        help="of each camera's frames: a side, or the height and then the width (default: 64)",
    )
    add("--seed", type=integer(0, 2**32 - 1), help="the same seed gives the same episodes (default: a new one)")
    add("--workers", type=integer(1, 256), metavar="N", help="processes (default: one per core)")


def add_shared_flags(parser: Parser, command: str) -> None:
    """Add the flags that every kind of model takes."""
    add = parser.add_argument
    add("--model", default=str(DEMO_MODEL), help="a model folder, a run folder or a Hub id (default: the demo model)")
    add("--temperature", type=float, help="the sampling temperature; 0 is greedy (default: 1; for text, 0)")
    add("--top-k", type=integer(0, 1 << 30), metavar="K", help="0 keeps all (default: 0; for a world model, 100)")
    add("--seed", type=integer(0, 2**32 - 1), default=0)
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    if command == "eval":
        add("--examples", type=COUNT, default=256, metavar="N", help="the most clips or records (default: 256)")
        add("--all", action="store_true", help="also score the part of the data that the model trained on")
        add("--data", metavar="PATH", help="episodes, conversations or captioned images, or 'pushing'")
        add("--out", type=Path, default=Path("runs/eval"), metavar="DIR", help="for the report (default: runs/eval)")
    else:
        add("--samples", type=COUNT, metavar="S", help="rollouts, images or answers per input (default: 1)")
        add("--out", type=Path, help=".gif, .mp4, .png, .npz or .jsonl (default: rollout.gif, image.png or stdout)")


def add_precision_flags(parser: Parser) -> None:
    add = parser.flags_for("precision, of world and text models", "world", "text")
    add("--dtype", choices=("float32", "bfloat16"), help="default: bfloat16 on a GPU that has it, else float32")
    add("--quantize", choices=("int8",), help="faster on a CPU for large models, at a small cost in quality")


def add_maskgit_flags(parser: Parser) -> None:
    add = parser.flags_for("MaskGIT", "world", "image")
    add("--steps", type=integer(1, 1024), metavar="N", help="decoding passes per image (default: 12) or per frame")
    add("--confidence-noise", type=float, metavar="X", help="randomness in the order in which codes are unmasked")


def add_world_flags(parser: Parser, command: str) -> None:
    add = parser.flags_for("world models", "world")
    if command == "eval":
        add("--samples", type=integer(1, 65_536), metavar="S", help="rollouts from each context (default: 1)")
        add("--batch-size", type=integer(1, 4096), metavar="N", help="clips at once; it doesn't change the scores")
        add("--protocol", choices=("default", "ivideogpt"), default="default", help="ivideogpt: that paper's rules")
        add("--start-before", type=COUNT, metavar="STEP", help="score only clips that start before this step")
        add("--goal", action="store_true", help="give each clip's last frame as its goal, if the model doesn't ask")
        add("--lpips", metavar="WEIGHTS", help="a folder, a Hub id, or 'off' (default: the published weights)")
        add("--fvd", metavar="WEIGHTS", help="a TorchScript file, a Hub id, or 'off' (default: the published weights)")
        add("--cache", type=Path, default=Path("runs/cache"), metavar="DIR", help="for decoded episodes")
        add("--plan", action="store_true", help="score planning in --env, or else in the pushing world")
        add("--starts", type=integer(1, 1000), default=50, help="episodes per --plan task (default: 50)")
    else:
        add("--input", metavar="EPISODE", help="in any format, or 'pushing' (the default for a model of that world)")
        add("--episode", type=integer(0, 10**9), metavar="N", help="which one, from 0, if the input holds several")
        add("--start", type=integer(0, 10**9), default=0, metavar="STEP", help="the first context frame (default: 0)")
        add("--goal", nargs="?", const="", metavar="IMAGE", help="the frame to reach (default: the clip's last frame)")
        add("--fps", type=float, metavar="X", help="frames a second of a .gif or an .mp4 (default: 6)")
        add("--scale", type=integer(1, 8), metavar="N", help="draw the picture N times as large (default: 1)")
        add("--play", action="store_true", help="steer the model yourself, in a browser")
        add("--port", type=integer(0, 65535), default=0, help="for --play, on 127.0.0.1 (default: any free one)")
    add("--frames", type=COUNT, metavar="F", help="frames to predict (default: the trained horizon)")
    add("--dataset", metavar="NAME", help="whose stride and actions to use, if the model trained on a mixture")
    add("--camera", action=Cameras, nargs="+", metavar="KEY", help="which camera; several are stacked top to bottom")
    add("--alignment", choices=("leads_from", "led_to"), help="whether action t leads from frame t, or led to it")
    add("--upside-down", action=argparse.BooleanOptionalAction, help="the frames are stored upside down")
    add("--center-crop", action=argparse.BooleanOptionalAction, help="crop the frames to a square, don't squash them")


def add_controller_flags(parser: Parser) -> None:
    add = parser.flags_for("world models, with --plan (--frames is a plan's length: 5, or in pushing 4)", "world")
    add("--method", choices=("cem", "mppi"), help="the search (default: mppi)")
    add("--plans", type=integer(1, 65_536), metavar="N", help="per round of the search (default: 24 to 128, by task)")
    add("--rounds", type=integer(1, 1000), metavar="N", help="of the search, at each step (default: 2 to 5, by task)")
    add("--elites", type=integer(1, 65_536), metavar="N", help="the plans that lead the next round (default: 4 or 8)")
    add("--beta", type=float, metavar="X", help="search with iCEM's noise, of power 1/f^X in time")

    add = parser.flags_for("world models, with --plan --env", "world")
    add("--env", metavar="ID", help="the real environment: whatever gymnasium.make takes")
    add("--env-kwargs", action=Keywords, nargs="+", metavar="KEY=VALUE", help="for gymnasium.make, such as g=9.8")
    add("--task", choices=("goal", "reward"), help="plan to goal pictures, or by reward (default: each that applies)")
    add("--goal-steps", type=integer(1, 1000), metavar="N", help="from a start to its goal (default: 25)")
    add("--budget", type=integer(1, 10_000), metavar="N", help="steps (default: twice --goal-steps; by reward, 200)")
    add("--policy", metavar="MODULE:FUNCTION", help="makes the runs that goals come from (default: random exploration)")
    add("--success", metavar="MODULE:FUNCTION", help="of (observation, goal_observation) (default: compare pictures)")


def add_prompt_flags(parser: Parser) -> None:
    add = parser.flags_for("models that take a prompt", "image", "text")
    add("--prompt", action="append", metavar="TEXT", help="repeat it for a batch")
    add("--image", action="append", type=Path, metavar="FILE", help="an image to start from or ask about, or a folder")


def add_image_flags(parser: Parser, command: str) -> None:
    add = parser.flags_for("text-to-image models", "image")
    add("--adapter", metavar="LORA", help="a LoRA file that diffusers saved, or its folder or Hub id")
    add("--variant", metavar="NAME", help="which of the model's weight files to load, such as fp16")
    if command == "eval":
        return
    add("--negative-prompt", metavar="TEXT", help="what to steer away from (default: the empty prompt)")
    add("--guidance", type=float, metavar="X", help="the CFG scale; 1 or less is off (default: the model's, or 10)")
    add("--size", type=COUNT, nargs=2, metavar=("WIDTH", "HEIGHT"), help="default: the trained size")
    add("--mask", type=Path, metavar="FILE", help="inpaint only where this is white")
    add("--strength", type=float, metavar="X", help="the fraction of the steps to run (default: 0.5; with a mask, 1)")


def add_text_flags(parser: Parser, command: str) -> None:
    add = parser.flags_for("LLMs and VLMs", "text")
    if command == "sample":
        add("--video", type=Path, metavar="FILE", help="a video file, or any other episode, to ask about")
        add("--system", metavar="TEXT", help="the system prompt (default: the model's, if any)")
    add("--max-tokens", type=COUNT, metavar="N", help="per answer (default: 256; in eval.py, twice the true answer's)")
    add("--beams", type=integer(1, 64), metavar="N", help="1 turns beam search off (default: the model's)")
    add("--format", metavar="NAME", help="the prompt format, if the model's files don't say")
    add("--resolution", type=integer(1, 4096), metavar="PIXELS", help="give each image as one square of this side")
