"""A stand-in for CUDA graphs, with which fast/cuda_graphs.py runs on a CPU or on pretend_gpu.py's device.

Like a real graph, it records operators and not Python. A replay runs them again on the very tensors of the capture, so
a Python number, a branch or a tensor that has since been replaced is frozen. A capture refuses to wait for the device,
and leaves no result. A replay spoils the outputs of the other graphs in its pool.

It knows nothing of streams, of memory that was freed, or of which CUDA kernels can be captured.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanovwm.fast import cuda_graphs

aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.lift_fresh}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []  # (operator, args, kwargs, the tensors that it made)
        self.pool = []  # the last result of each graph that shares memory with this one

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which saves importing it

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        indexes_by_mask = op.overloadpacket is aten.index and any(is_mask(index) for index in args[1])
        if op.overloadpacket in WAITING or indexes_by_mask:
            raise RuntimeError(f"{op} is not permitted when a stream is capturing")
        result = op(*args, **kwargs)
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            made = [] if op._schema.is_mutable else tensors_in(result)
            self.calls.append((op, args, kwargs, made))
        return result

    def replay(self):
        spoil(self.pool)
        for op, args, kwargs, made in self.calls:
            result = op(*args, **kwargs)
            for kept, new in zip(made, tensors_in(result), strict=False):
                kept.copy_(new)


def is_mask(index):
    return index is not None and index.dtype == torch.bool


def tensors_in(result):
    if isinstance(result, torch.Tensor):
        return [result]
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def spoil(tensors):
    for tensor in tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


@contextmanager
def capturing(graph, pool, stream, capture_error_mode):
    with graph:
        yield
    *_, result = graph.calls[-1]
    spoil(result)
    pool.extend(result)
    graph.pool = pool


def stream(device):
    return SimpleNamespace(wait_stream=lambda other: None)


class Torch:
    """torch, with a stand-in for the part of `torch.cuda` that captures graphs."""

    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        graph=capturing,
        graph_pool_handle=list,
        Stream=stream,
        current_stream=stream,
        stream=nullcontext,
        device=nullcontext,
    )

    def __getattr__(self, name):
        return getattr(torch, name)


def installed():
    """Return a context in which a model on any device gets these graphs."""
    return mock.patch.multiple(cuda_graphs, torch=Torch(), can_capture=lambda weight: True)
