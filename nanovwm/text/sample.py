"""`sample.py` for an LLM or VLM: stream one answer, or write JSON lines for a batch or for a folder of images."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..data.find import read_episode
from ..data.picture_files import find_pictures
from ..devices import checked_device
from ..formats.pictures import read_picture
from ..messages import InputError, note, progress
from . import loading
from .chat import Conversation, Turn
from .model import BATCH_SIZE, Sampling, answer_all, frames_of, prepare_for_inference, stream_answer

# Something to ask about: the first fields of its line of output, and its media, or None if those can't be read.
Subject = tuple[dict[str, Any], Any]


def run(args: argparse.Namespace) -> None:
    if args.out and (args.out.suffix.lower() != ".jsonl" or args.out.exists()):
        raise InputError(f"--out {args.out} must be a new file that ends in .jsonl")
    parts, sampling = load_model(args)

    # An answer's key in the output is its column's name, if the model was trained on a table, or else its prompt.
    columns = parts.metadata.prompts
    prompts = args.prompt or list(columns)
    if not prompts:
        raise InputError(f"{args.model} answers in text, and records no prompts of its own. Give it a --prompt.")
    output_keys = {prompt: columns.get(prompt, prompt) for prompt in prompts}

    found = subjects(args, parts.metadata.clip_frames)
    samples = args.samples or 1
    has_one_prompt = bool(args.prompt) and len(args.prompt) == 1
    if has_one_prompt and samples == 1 and not args.out and not has_image_folder(args):
        _, media = next(found)
        conversation = Conversation([Turn(args.prompt[0], None, media)], args.system)
        for piece in stream_answer(parts, conversation, sampling, args.seed):
            print(piece, end="", flush=True)
        print()
        return

    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
    repeated = (subject for subject in found for _ in range(samples))
    for lines in answer_in_batches(args, parts, sampling, repeated, output_keys):
        write_lines(lines, args.out)
    if args.out:
        note(f"wrote {args.out}")


def load_model(args: argparse.Namespace, **changes: Any) -> tuple[loading.Parts, Sampling]:
    """Return the model of `--model`, ready for inference, and the sampling parameters of the flags.

    `changes` override what the model records, and `--format` and `--resolution` override both.
    """
    if args.format:
        changes["format"] = args.format
    if args.resolution:
        changes["resolution"] = args.resolution
    device = checked_device(args.device)
    parts = loading.load(loading.find(args.model), **changes)
    prepare_for_inference(parts, device, args.dtype, tuned=True, quantize=args.quantize)
    sampling = Sampling(args.max_tokens, args.beams, args.temperature or 0.0, args.top_k)
    return parts, sampling


def has_image_folder(args: argparse.Namespace) -> bool:
    return any(file.is_dir() for file in args.image or [])


def subjects(args: argparse.Namespace, frames: int) -> Iterator[Subject]:
    """Yield what to ask about: each image of a folder in turn, or else all of `--image` and `--video` together."""
    files: list[Path] = args.image or []
    if not has_image_folder(args):
        yield read_subject(files, args.video, frames)
        return

    found = []
    if len(files) == 1 and not args.video:
        found = find_pictures(files[0])
    if not found:
        raise InputError(f"--image {files[0]}: a folder must hold pictures, and come with no other --image or --video")
    for file in progress(found, "labelling", "picture"):
        try:
            yield read_subject([file], None, frames)
        except InputError as error:
            note(f"skipped: {error}")
            yield {"image": str(file), "error": str(error)}, None


def read_subject(images: list[Path], video: Path | None, frames: int) -> Subject:
    """Read `images`, and at most `frames` frames of `video`, as the media of one question."""
    media = [[read_picture(file)] for file in images]
    names = [str(file) for file in images]
    if video:
        media.append(frames_of(read_episode(video).frames, frames))
        names.append(str(video))
    if not names:
        return {}, media
    if len(names) == 1:
        return {"image": names[0]}, media
    return {"image": names}, media


def answer_in_batches(
    args: argparse.Namespace,
    parts: loading.Parts,
    sampling: Sampling,
    pending: Iterator[Subject],
    output_keys: dict[str, str],
) -> Iterator[list[dict[str, Any]]]:
    """Ask each subject every prompt of `output_keys`. Yield the lines of output, one per subject, a batch at a time."""
    subjects_per_batch = max(1, BATCH_SIZE // len(output_keys))
    next_seed = args.seed  # each answer gets a seed of its own
    while True:
        batch = list(itertools.islice(pending, subjects_per_batch))
        if not batch:
            return
        conversations = []
        for _, media in batch:
            if media is not None:
                for prompt in output_keys:
                    conversations.append(Conversation([Turn(prompt, None, media)], args.system))
        seeds = [next_seed + number for number in range(len(conversations))]
        next_seed += len(conversations)
        answers = iter(answer_all(parts, conversations, sampling, seeds))

        lines = []
        for first_fields, media in batch:
            line = dict(first_fields)
            if media is not None:
                for key in output_keys.values():
                    line[key] = next(answers)
            lines.append(line)
        yield lines


def write_lines(lines: list[dict[str, Any]], out: Path | None) -> None:
    """Append `lines` as JSON to the file `out`, or to stdout. An interrupted run keeps the batches that it finished."""
    text = "".join(f"{as_json(line)}\n" for line in lines)
    if out is None:
        sys.stdout.write(text)
        sys.stdout.flush()
    else:
        with out.open("a", encoding="utf-8") as file:
            file.write(text)


def as_json(record: dict[str, Any]) -> str:
    """Return `record` as one line of JSON, with text in any script left readable.

    Only a lone surrogate is escaped, since UTF-8 can't encode it. A file name that isn't UTF-8 can contain one.
    """
    text = json.dumps(record, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()
