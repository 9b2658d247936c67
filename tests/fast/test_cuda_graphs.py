"""The buffers of CUDA graphs, on a CPU with pretend_graphs.py's stand-in, against the eager path."""

import copy
import gc
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import pretend_graphs
from gpu_check import decoding
from gpu_check.scenarios import DECODINGS, compared_with, text_scenario, world_scenario
from gpu_check.setup import Target, graphs_of, random_frames, random_world, write_llama
from nanovwm import TextModel
from nanovwm.fast import cuda_graphs
from nanovwm.models.llama import KVCache, LlamaConfig, Transformer

CPU = Target(torch.device("cpu"))
CONFIG = LlamaConfig(4, 8, 8, 1, 2)
SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "WARM_UPS", 1)
    with pretend_graphs.installed(), torch.no_grad():
        yield


@pytest.fixture
def transformer():
    transformer = Transformer(CONFIG, 0)
    cuda_graphs.enable(transformer, max_tokens=1)
    return transformer


def empty_cache(rows, length=8):
    return KVCache.empty(CONFIG, rows, length, like=torch.zeros(1))


def feed(transformer, cache, start, tokens=1, scale=1.0):
    """Run random tokens into `cache` at the position `start`."""
    x = scale * torch.randn(len(cache.layers[0].keys), tokens, CONFIG.hidden_size)
    return transformer(x, torch.arange(start, start + tokens), cache.upto(start + tokens))


def test_the_stand_in_freezes_python_values_and_follows_its_buffers():
    given = {"x": torch.ones(2), "scale": 2}
    captured = given["x"]
    graph, output = cuda_graphs.capture(lambda: given["x"] * given["scale"], CPU.device, pool=[])
    assert output.isnan().all()  # a capture computes nothing
    captured.fill_(3)
    given |= {"x": torch.zeros(2), "scale": 10}
    graph.replay()
    assert output.tolist() == [6, 6]


@pytest.mark.parametrize("wait", [lambda x: x * x[0].item(), lambda x: x[x > 0], lambda x: x.new_tensor([1])])
def test_the_stand_in_refuses_to_wait(wait):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="not permitted"):
        cuda_graphs.capture(lambda: wait(x), CPU.device, pool=[])
    assert gc.isenabled()


def test_buckets():
    buckets = [cuda_graphs.bucket(size) for size in range(1, 5000)]
    assert sorted(set(buckets))[:9] == [1, 2, 3, 4, 6, 8, 12, 16, 24]
    assert all(size <= bucket < 1.5 * size for size, bucket in enumerate(buckets, start=1))


@pytest.mark.parametrize(
    ("name", "min_length"),
    [("autoregressive", 64), ("masked", 64), *(pytest.param(name, 4, marks=SLOW) for name in DECODINGS)],
)
def test_a_world_model_gives_the_eager_codes(name, min_length, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MIN_LENGTH", min_length)  # at 4, these short rollouts cross many buckets
    model = random_world(CPU, **DECODINGS[name])
    with compared_with(model.dynamics.llm.model) as errors:
        codes = world_scenario(model)
    assert len(errors) >= 24 and max(errors) < 1e-5
    model.tuned = False
    assert torch.equal(codes, world_scenario(model))


def test_a_text_model_gives_the_eager_answers_and_can_be_copied():
    folder = write_llama(Path("llama"))
    model = TextModel.from_pretrained(folder)
    with compared_with(model._parts.family.model.model) as errors:
        answers = text_scenario(model)
    assert len(errors) >= 12 and max(errors) < 1e-5
    assert answers == text_scenario(TextModel.from_pretrained(folder, tuned=False))
    twin = copy.deepcopy(model._parts.family.model.model)
    assert not twin.forward.graphs and twin.forward.eager.norm.weight is twin.norm.weight


def test_one_graph_serves_every_fork_point_and_fork_of_a_fork(transformer):
    with compared_with(transformer) as errors:
        for end in (2, 3, 7):
            cache = empty_cache(5)
            feed(transformer, cache, 0, tokens=end)
            feed(transformer, cache.fork(5, end, 12), end)
        cache = empty_cache(2)
        feed(transformer, cache, 0, tokens=2)
        cache = cache.fork(3, 2, 12)
        feed(transformer, cache, 2, tokens=3)
        feed(transformer, cache.fork(6, 5, 12), 5)  # 6 groups of 6, to which 5 of 5 were rounded up
    assert transformer.forward.captures == 1
    assert len(errors) == 4 and max(errors) < 1e-5


def test_the_number_of_graphs_is_bounded(transformer, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 3)
    with compared_with(transformer) as errors:
        for rows in range(12, 0, -1):
            feed(transformer, empty_cache(rows), 0)
            assert len(transformer.forward.graphs) <= 3
    assert transformer.forward.captures == 7 and max(errors) < 1e-5


def test_a_cache_is_copied_in_only_after_something_else_has_run(transformer):
    first = empty_cache(2)
    second = empty_cache(2)
    load_cache = cuda_graphs.Buffers.load_cache
    spy = mock.patch.object(cuda_graphs.Buffers, "load_cache", autospec=True, side_effect=load_cache)
    with spy as loads, compared_with(transformer) as errors:
        for position in range(3):
            feed(transformer, first, position)
        assert loads.call_count == 1
        feed(transformer, second, 0)
        feed(transformer, first, 3)
        feed(transformer, first, 4, tokens=2)  # eager, so the arena's copy is now stale
        feed(transformer, first, 6)
        assert loads.call_count == 4
    assert max(errors) < 1e-5


def test_neither_a_nan_nor_an_output_is_left_in_the_buffers(transformer):
    def after_a_fork(prefix, tokens, scale):
        cache = empty_cache(1)
        feed(transformer, cache, 0, prefix, scale)
        cache = cache.fork(2, prefix, 12)
        return [feed(transformer, cache, prefix + i, scale=scale) for i in range(tokens)][-1]

    assert after_a_fork(prefix=4, tokens=3, scale=torch.nan).isnan().all()
    hidden = after_a_fork(prefix=2, tokens=1, scale=1.0)
    kept = hidden.clone()
    after_a_fork(prefix=2, tokens=1, scale=1.0)
    assert hidden.isfinite().all() and torch.equal(hidden, kept)


def test_a_graph_from_inference_mode_works_outside_it_and_gradients_run_eagerly(transformer):
    with compared_with(transformer) as errors:
        with torch.inference_mode():
            feed(transformer, empty_cache(1), 0)
        feed(transformer, empty_cache(1), 0)
        with torch.enable_grad():
            assert feed(transformer, empty_cache(1), 0).requires_grad
    assert len(errors) == 2 and max(errors) < 1e-5


def test_a_failed_capture_warns_and_runs_eagerly():
    assert list(decoding.fallback(CPU))


def test_changed_weights_free_the_graphs_at_once():
    model = random_world(CPU)
    model.rollout(random_frames(model, 1), torch.zeros(1, 1, model.action_size), decode=False)
    arena = weakref.ref(graphs_of(model).arena)
    model.dynamics.llm.model.norm.weight.mul_(2)
    assert not graphs_of(model).graphs and arena() is None
