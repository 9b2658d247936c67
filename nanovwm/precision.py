"""Choose the low-precision kernels for `quantize` and `dtype`, and say when this machine lacks the ones asked for."""

import torch

from .devices import checked_dtype
from .messages import InputError, note
from .models import packed, quantize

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


def int8_bits(device: torch.device) -> int:
    """Return the bits of the int8 layers' inputs on `device`, or 0 if they can't run there. Note anything but 8."""
    if device.type != "cpu":
        note(f"int8 runs only on a CPU, so the model runs unquantised on {device}. For int8, set the device to cpu.")
        return 0
    bits = quantize.input_bits()
    if bits == 0:
        note("torch has no fast int8 kernels for this processor, so the model runs in float32")
    elif bits < 8:
        note(f"this processor lacks VNNI, so int8 gains less, and rounds activations to {bits} bits to avoid overflow")
    return bits


def has_bfloat16(device: torch.device) -> bool:
    """Return whether to compute in bfloat16 on `device`. On a CPU that would only emulate it, note that we don't."""
    if device.type != "cpu" or packed.bfloat16_available():
        return True
    note("this processor lacks bfloat16 instructions, so the model computes in float32, which is faster here")
    return False
