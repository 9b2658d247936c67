"""Uses of a model that the graphs' buffers must survive, and a comparison of every pass with the eager model's."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch

from gpu_check.setup import random_frames
from nanovwm.fast.cuda_graphs import GraphedForward, own_tensors
from nanovwm.models.llama import LayerCache

# The arguments of `random_world` for each way to decode. With no reward head, a frame's last code is left pending.
DECODINGS = {
    "autoregressive": {},
    "sliding": {"overlap": 2, "reward": True},
    "masked": {"decoding": "maskgit", "passes": 2},
    "masked-sliding": {"decoding": "maskgit", "passes": 2, "overlap": 2, "reward": True},
}


def world_scenario(model):
    """Return the codes of every step, in one row. It changes the model's weights, and then puts them back."""
    torch.manual_seed(1)
    steps = []

    def step(*states):
        for state in states:
            steps.append(state.step(torch.randn(*state.shape, model.action_size), decode=False))

    state = model.start(random_frames(model, 5))  # 5 rows, and 5 branches, are off a bucket
    twin = model.start(random_frames(model, 5), seed=1)  # it takes turns with `state` in the same graphs
    step(state, twin, state)
    fork = state.fork(5)
    step(fork, state)
    step(fork.fork(2, frames=1), fork)
    state.reset([1, 3], random_frames(model, 2))  # the rows now differ in length
    steps.append(state.observe(random_frames(model, 5)[:, 0], torch.randn(5, model.action_size)))
    step(state, state)  # some rows pass the horizon
    step(state.fork(2, frames=1), fork)  # a fork of rows with padding; and every row of `fork` passes the horizon

    projection = model.dynamics.llm.model.layers[0].self_attn.v_proj
    original = projection.weight
    projection.weight = torch.nn.Parameter(-original.detach())  # at a new address, which an old graph would not read
    step(twin)
    projection.weight = original
    return torch.cat([step.codes.flatten() for step in steps]).cpu()  # only now, to show if any was overwritten


def text_scenario(model):
    """Return answers to padded prompts, from beams, and from two streams that take turns."""
    prompts = ["a", "bc", "def", "ghij", "k" * 61]  # the longest grows out of the smallest bucket
    answers = model.generate(prompts, max_tokens=6, temperature=1.0)
    answers += model.generate(prompts[:2], max_tokens=4, beams=3)
    first = model.stream("one", max_tokens=6)
    second = model.stream("two", max_tokens=6)
    for pieces in zip(first, second, strict=False):
        answers += pieces
    return answers


def relative_error(got, want):
    """Return that of the worst row. It is infinite if there is a NaN."""
    want = want.flatten(1).float()
    errors = (got.flatten(1) - want).norm(dim=1) / want.norm(dim=1)
    return errors.nan_to_num(torch.inf).max().item()


@contextmanager
def compared_with(transformer):
    """Yield a list that gets, for each replay, its error in the hidden states and in the KV cache.

    The eager `transformer` repeats the pass on a copy of the cache. So both have the same codes so far, whereas in two
    whole rollouts one near tie changes all that follows.
    """
    errors = []
    replay = GraphedForward.replay
    eager = copy.copy(transformer)
    vars(eager).pop("forward", None)

    def checked(self, graph, size, x, positions, cache, visible):
        layers = [LayerCache(layer.keys.clone(), layer.values.clone(), layer.shared) for layer in cache.layers]
        eager_cache = cache._replace(layers=layers)
        want = eager(x, positions, eager_cache, visible)
        got = replay(self, graph, size, x, positions, cache, visible)
        cache_error = relative_error(torch.cat(own_tensors(cache)), torch.cat(own_tensors(eager_cache)))
        errors.append(max(relative_error(got, want), cache_error))
        return got

    with mock.patch.object(GraphedForward, "replay", checked):
        yield errors
