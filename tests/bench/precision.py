"""What int8 and bfloat16 cost on trained weights: a world model's PSNR, and SmolLM2's perplexity.

With no arguments it scores the bundled model and SmolLM2. Any arguments go to eval.py, to score another world model.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

from nanovwm import TextModel
from nanovwm.cli.main import main
from nanovwm.fast import int8, layers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRECISIONS = {"float32": {}, "int8": {"quantize": "int8"}, "bfloat16": {"dtype": "bfloat16"}}
TOPICS = ("execmodel", "objects", "import", "calls")  # of Python's language reference, which comes with Python
TOKENS = 512  # of each


def psnr(flags, options):
    flags = [
        *flags,
        "--device=cpu",
        "--lpips=off",
        "--fvd=off",
        *(f"--{key}={value}" for key, value in options.items()),
    ]
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        assert main("eval", [*flags, f"--out={out}", f"--cache={out}/cache"]) == 0
        return json.loads(Path(out, "metrics.json").read_text())["psnr"]


@torch.no_grad()
def perplexity(options):
    parts = TextModel.from_pretrained(SMOLLM2, **options)._parts
    model = parts.family.model
    losses = []
    for topic in TOPICS:
        ids = torch.tensor(parts.chat.tokenizer.encode(" ".join(topics[topic].split()))[: TOKENS + 1])
        logits = model.lm_head(model.decode(ids[None, :-1], None)[0])
        losses.append(F.cross_entropy(logits.float(), ids[1:], reduction="none"))
    return float(torch.cat(losses).mean().exp())


def world_row(flags):
    scores = [psnr(flags, options) for options in PRECISIONS.values()]
    verdict = "MISSED" if min(scores) < scores[0] - 0.3 else "met"
    print(f"| PSNR, {' '.join(flags)} | {' | '.join(f'{score:.2f}' for score in scores)} | 0.3 dB: {verdict} |")


def text_row():
    scores = [perplexity(options) for options in PRECISIONS.values()]
    verdict = "MISSED" if max(scores) > 1.02 * scores[0] else "met"
    print(f"| SmolLM2's perplexity | {' | '.join(f'{score:.2f}' for score in scores)} | 2%: {verdict} |")


if __name__ == "__main__":
    print(f"int8 inputs have {int8.input_bits()} bits; bfloat16 instructions: {layers.bfloat16_available()}\n")
    print(f"| Score | {' | '.join(PRECISIONS)} | Target |\n|---|---|---|---|---|")
    world_row(sys.argv[1:] or ["--data", "pushing"])
    if not sys.argv[1:]:
        text_row()
