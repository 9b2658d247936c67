"""Choose the device (a GPU or the CPU) and the default precision (bfloat16 or float32)."""

import torch

from .messages import InputError, brief


def checked_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name`, after checking that it works. None picks a GPU if there is one."""
    device = name
    if not device:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {str(name)!r} can't be used here ({brief(error)}). Try cpu.") from error
    return probe.device  # this has the index too, so "cuda" becomes the current GPU


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 on a GPU that has it in hardware (Ampere or later), and float32 elsewhere.

    Older GPUs and most CPUs only emulate bfloat16, which is slower than float32.
    """
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float32
