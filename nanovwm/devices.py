"""Choose the device (a GPU or the CPU) and the default precision (bfloat16 or float32)."""

import torch

from .messages import InputError, brief

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


def checked_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name`, after checking that it works. None picks a GPU if there is one."""
    device = name
    if not device:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"device {str(name)!r} can't be used here ({brief(error)}). Try cpu.") from error
    return probe.device  # this has the index too, so "cuda" becomes the current GPU


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 on a GPU that has it in hardware (Ampere or later), and float32 elsewhere.

    Older GPUs and most CPUs only emulate bfloat16, which is slower than float32.
    """
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float32


def checked_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """Return `dtype`, which may be a name such as "bfloat16", as a torch dtype. None picks the fastest on `device`."""
    if dtype is None:
        return fastest_dtype(device)
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r:.60}")
    return DTYPES[name]
