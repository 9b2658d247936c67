"""Where tensors go, and in what precision by default."""

import torch

from .messages import InputError, brief


def checked_device(name: str | torch.device | None) -> torch.device:
    """None picks a GPU if there is one."""
    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {str(name)!r} can't be used here ({brief(error)}). Try cpu.") from error


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Older GPUs and most CPUs only emulate bfloat16, which is slower than float32."""
    native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native else torch.float32
