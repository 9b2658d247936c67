"""`sample.py` for a model that answers in text: stream one answer, or write a batch's or a folder's as JSON lines."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ...data.find import read_episode
from ...data.picture_files import find_pictures
from ...devices import checked_device
from ...formats.pictures import read_picture
from ...messages import InputError, note, progress
from ..formats import answerers
from ..formats.chat import Conversation, Turn
from ..model import ROWS_A_BATCH, Sampling, answer_all, frames_of, make_ready, pieces


def load_model(args: argparse.Namespace, **changes: Any) -> tuple[answerers.Parts, Sampling]:
    """Flags come before `changes` to what the model records."""
    flags = {key: value for key in ("format", "resolution") if (value := getattr(args, key))}
    device, parts = checked_device(args.device), answerers.load(answerers.find(args.model), **changes | flags)
    make_ready(parts, device, None, tuned=True)
    return parts, Sampling(args.max_tokens, args.beams, args.temperature or 0.0, args.top_k)


def subjects(args: argparse.Namespace, frames: int) -> Iterator[tuple[dict[str, Any], Any]]:
    """What to ask about: the start of its line of output, and its media, or None if those can't be read."""
    files: list[Path] = args.image or []
    if not any(file.is_dir() for file in files):
        media = [[read_picture(file)] for file in files]
        media += [frames_of(read_episode(args.video).frames, frames)] if args.video else []
        names = [str(file) for file in (*files, args.video) if file]
        yield {"image": names[0] if len(names) == 1 else names} if names else {}, media
        return
    if len(files) > 1 or args.video or not (found := find_pictures(files[0])):
        raise InputError(f"--image {files[0]}: a folder must hold pictures, and come with no other --image or --video")
    for file in progress(found, "labelling", "picture"):
        try:
            yield {"image": str(file)}, [[read_picture(file)]]
        except InputError as error:
            note(f"skipped: {error}")
            yield {"image": str(file), "error": str(error)}, None


def run(args: argparse.Namespace) -> None:
    if args.out and (args.out.suffix.lower() != ".jsonl" or args.out.exists()):
        raise InputError(f"--out {args.out} must be a new file that ends in .jsonl")
    parts, sampling = load_model(args)
    # An answer goes under its column's name, if the model was trained on a table, or else under its prompt.
    prompts = {prompt: parts.metadata.prompts.get(prompt, prompt) for prompt in args.prompt or parts.metadata.prompts}
    if not prompts:
        raise InputError(f"{args.model} answers in text, and records no prompts of its own. Give it a --prompt.")
    found, samples = subjects(args, parts.metadata.clip_frames), args.samples or 1
    if len(args.prompt or ()) == samples == 1 and not (args.out or any(file.is_dir() for file in args.image or ())):
        asked = Conversation([Turn(args.prompt[0], None, next(found)[1])], args.system)
        for piece in pieces(parts, asked, sampling, args.seed):
            print(piece, end="", flush=True)
        return print()

    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
    rows, done = (subject for subject in found for _ in range(samples)), 0
    while batch := list(itertools.islice(rows, max(1, ROWS_A_BATCH // len(prompts)))):
        turns = [Turn(prompt, None, media) for _, media in batch if media is not None for prompt in prompts]
        seeds, done = [args.seed + done + number for number in range(len(turns))], done + len(turns)
        answers = iter(answer_all(parts, [Conversation([turn], args.system) for turn in turns], sampling, seeds))
        with args.out.open("a", encoding="utf-8") if args.out else nullcontext(sys.stdout) as file:
            for line, media in batch:
                given = {} if media is None else {name: next(answers) for name in prompts.values()}
                print(as_json(line | given), file=file, flush=True)
    if args.out:
        note(f"wrote {args.out}")


def as_json(record: dict[str, Any]) -> str:
    """Readable in any script. Half a surrogate pair, as in a file's name that isn't UTF-8, stays an escape."""
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace").decode()
