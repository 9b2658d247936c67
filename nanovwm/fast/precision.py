"""Choose the low-precision kernels for `quantize` and `dtype`, and say when this machine lacks the ones asked for."""

from typing import Literal

import torch

from ..devices import checked_dtype
from ..messages import InputError, note
from . import int8, layers

Precision = Literal["float32", "bfloat16", "int8"]
QUANTIZATIONS = ("int8",)


def check_quantize(name: object, dtype: str | torch.dtype | None, device: torch.device, tuned: bool) -> None:
    """Refuse an unknown `quantize` argument, or one that contradicts the other arguments of `from_pretrained`."""
    if name is None:
        return
    if not isinstance(name, str) or name not in QUANTIZATIONS:
        raise InputError(f"quantize must be None or {' or '.join(map(repr, QUANTIZATIONS))}, not {name!r:.60}")
    if dtype is not None and checked_dtype(dtype, device) != torch.float32:
        raise InputError(f"quantize={name!r} computes in float32 between its layers. Leave out dtype, or quantize.")
    if not tuned:
        raise InputError(f"quantize={name!r} is a fast path, which tuned=False turns off. Leave out one of the two.")


def check_can_save(name: str | None) -> None:
    """Refuse to save a model that was loaded with the `quantize` argument `name`."""
    if name is not None:
        raise InputError(f"a quantised model can't be saved. Save it as loaded without quantize={name!r}.")


def usable_precision(wanted: Precision, device: torch.device) -> Precision:
    """Return `wanted` if `device` has fast kernels for it. Otherwise say so, and return "float32"."""
    if wanted == "int8":
        if device.type != "cpu":
            note(f"int8 runs only on a CPU, so the model runs unquantised on {device}. For int8, use the device cpu.")
            return "float32"
        bits = int8.input_bits()
        if bits == 0:
            note("torch has no fast int8 kernels for this processor, so the model runs in float32")
            return "float32"
        if bits < 8:
            note(f"this processor lacks VNNI, so int8 gains less, and rounds activations to {bits} bits")
    if wanted == "bfloat16" and device.type == "cpu" and not layers.bfloat16_available():
        note("this processor lacks bfloat16 instructions, so the model computes in float32, which is faster here")
        return "float32"
    return wanted
