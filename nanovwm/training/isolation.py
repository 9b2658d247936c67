"""Keep a training run and the program that calls it out of each other's global torch state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def own_torch_state() -> Iterator[None]:
    """Run the block with gradients on and float32 as the default dtype. Then put back those, the RNGs and TF32."""
    with ExitStack() as restore:
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.enable_grad())
        restore.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count())))
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.cuda.is_available():  # the trainer sets these only for a GPU
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            restore.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
        yield
