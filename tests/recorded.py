"""The cases in tests/cases: outputs recorded from the original iVideoGPT code, on weights made by a rule.

A case lists its tensors' names and shapes. Each one is standard normal noise, seeded with the CRC-32 of its name:
matrices and kernels are scaled by their fan-in, and vectors to 0.1, around 1 for a norm's weight.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

CASES = Path(__file__).parent / "cases"
FILES = {"tokenizer": "diffusion_pytorch_model.safetensors", "transformer": "model.safetensors"}


def weight(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    scaled = noise / np.sqrt(noise[0].size) if noise.ndim > 1 else noise / 10 + name.endswith("weight")
    return scaled.astype(np.float32)


def write_case(case, folder):
    """Write `case` to `folder` as a checkpoint in the published layout."""
    for part, file in FILES.items():
        (folder / part).mkdir(parents=True)
        shutil.copy(CASES / case / part / "config.json", folder / part)
        shapes = json.loads((CASES / case / part / "tensors.json").read_text())
        save_file({name: weight(name, shape) for name, shape in shapes.items()}, folder / part / file)
    return folder


def expected(case):
    """The recorded tensors, and the index that thins frames out as the recorded ones were."""
    with safe_open(CASES / case / "expected.safetensors", "pt") as file:
        every = slice(None, None, int(file.metadata()["pixel_stride"]))
        return {name: file.get_tensor(name) for name in file.keys()}, (..., every, every)  # noqa: SIM118
