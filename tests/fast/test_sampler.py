"""The fast path for narrow models, against the reference modules."""

import random

import pytest
import torch
from torch.testing import assert_close

from nanovwm import WorldModel
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.fast import layers
from nanovwm.fast import sampler as fused_sampler
from nanovwm.fast.block import FusedTransformer
from nanovwm.fast.many_rows import cache_rows, row_chunks
from nanovwm.models import llama
from nanovwm.models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from nanovwm.models.dynamics import Dynamics, TokenLayout
from nanovwm.models.spaces import DatasetInfo, Metadata
from nanovwm.world.data.clips import Clips
from nanovwm.world.data.sources import pushing_sources

TOKENIZER = CompressiveVQConfig(
    block_out_channels=(8,),
    layers_per_block=1,
    latent_channels=4,
    num_vq_embeddings=16,
    norm_num_groups=2,
    stem_stride=2,
    num_dyn_embeddings=12,
    resolution=4,
    patch_size=1,
)


def fast_and_reference(kv_heads=4, heads=True, **metadata):
    torch.manual_seed(0)
    layout = TokenLayout.of(TOKENIZER)
    config = llama.LlamaConfig(layout.vocab_size, 24, 40, 2, 4, kv_heads, head_dim=8, rms_norm_eps=0.01)
    dynamics = Dynamics(config, layout, action_size=2, reward=heads, termination=heads)
    for parameter in dynamics.parameters():  # the gains too, and the action layer, which starts at zero
        torch.nn.init.normal_(parameter, std=0.3 if parameter.ndim == 2 else 1.0)
    dataset = DatasetInfo(action_size=2, action_mean=[0.0] * 2, action_std=[1.0] * 2, rewards=heads, terminations=heads)
    metadata = Metadata(horizon=4, datasets={"toy": dataset}, **metadata)
    tokenizer = CompressiveVQ(TOKENIZER).eval()
    return [WorldModel(tokenizer, dynamics.eval(), metadata, tuned=tuned) for tuned in (True, False)]


def assert_same(got, want):
    assert torch.equal(got.codes, want.codes)
    assert_close((got.rewards, got.terminated), (want.rewards, want.terminated), atol=1e-4, rtol=1e-4)


def session(model, temperature):
    """Return the steps of a rollout with observations, resets, forks and forks of forks, past the horizon."""
    generator = torch.Generator().manual_seed(1)
    steps = []

    def frames(*leading):
        return torch.rand(*leading, 3, 4, 4, generator=generator)

    def advance(state, count):
        for _ in range(count):
            steps.append(state.step(torch.randn(*state.shape, 2, generator=generator), decode=False))

    state = model.start(frames(3, 1), temperature=temperature, top_k=5)
    advance(state, 1)
    steps.append(state.observe(frames(3), torch.ones(3, 2)))
    state.reset([1], frames(1, 1))
    fork = state.fork(2)
    advance(fork, 1)
    advance(fork.fork(3, 1), 2)
    advance(state, 3)
    return steps


@pytest.mark.parametrize(
    ("options", "temperature", "chunk", "window"),
    [
        ({}, 1.0, 100, 0),
        ({"heads": False, "kv_heads": 2}, 0.7, 4, 0),
        ({"overlap": 2, "kv_heads": 1}, 0.0, 2, 0),
        ({"overlap": 2}, 1.0, 100, 9),
        ({"heads": False, "kv_heads": 2}, 0.0, 100, 2),
        ({"decoding": "maskgit", "passes": 2, "kv_heads": 2}, 1.0, 100, 0),
    ],
)
def test_a_fused_model_gives_the_reference_results(options, temperature, chunk, window, monkeypatch):
    monkeypatch.setattr(fused_sampler, "CHUNK_ROWS", (chunk, chunk))
    monkeypatch.setattr(fused_sampler, "JACOBI_LEAST_WINDOW", 1)
    monkeypatch.setattr(fused_sampler.FusedSampler, "jacobi_window", lambda *_: window)
    fast, reference = fast_and_reference(**options)
    assert isinstance(fast.networks(thorough=True)[1].transformer, FusedTransformer)
    for got, want in zip(session(fast, temperature), session(reference, temperature), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_bundled_model_takes_a_frame_in_a_few_passes(temperature, monkeypatch):
    passes = []
    run = FusedTransformer.run
    monkeypatch.setattr(FusedTransformer, "run", lambda *arguments: passes.append(1) or run(*arguments))
    clips = Clips(pushing_sources(1, 9, 32, held_out=True), 9)
    context = clips.pixels([0])[:, :1]
    actions, *_ = clips.steps([0])
    fast, reference = [WorldModel.from_pretrained(DEMO_MODEL, tuned=tuned) for tuned in (True, False)]
    assert_same(*[model.rollout(context, actions, temperature=temperature) for model in (fast, reference)])
    assert 8 < len(passes) < 8 * 8  # a code at a time takes 17 for each of the 8 frames


def test_a_state_goes_on_whichever_path_filled_its_cache():
    switching, reference = fast_and_reference(heads=False)
    context = torch.rand(2, 1, 3, 4, 4)
    states = [model.start(context, samples=2) for model in (switching, reference)]
    for action in torch.randn(4, 2, 2):
        with torch.autocast("cpu", enabled=switching.tuned):
            got = states[0].step(action * 0, decode=False)
        assert torch.equal(got.codes, states[1].step(action * 0, decode=False).codes)
        switching.tuned = not switching.tuned


def test_chunks_cover_the_rows_and_keep_their_prefixes():
    rng = random.Random(0)
    config = llama.LlamaConfig(4, 2, 2, 1, 1)
    for _ in range(40):
        cache = llama.KVCache.empty(config, rng.randint(1, 7), 4, torch.zeros(1))
        for end in range(1, rng.randint(1, 4)):
            cache.layers[0].keys.normal_()
            cache = cache.fork(rng.randint(1, 7), end, 4)
        B = len(cache.layers[0].keys)
        size = rng.randint(1, 30)
        chunks = row_chunks(cache, size)
        assert [row for rows in chunks for row in range(B)[rows]] == list(range(B))
        for rows in chunks:
            count = rows.stop - rows.start
            assert 0 < count <= size
            for (part, _), (whole, _) in zip(
                cache_rows(cache, rows).layers[0].shared, cache.layers[0].shared, strict=True
            ):
                by_row = whole.repeat_interleave(B // len(whole), dim=0)
                assert torch.equal(part.repeat_interleave(count // len(part), dim=0), by_row[rows])


@pytest.mark.parametrize("codes", [1, 7, 128, 1000, 2500])
def test_sampling_by_sorting_draws_the_same_codes(codes):
    generator = torch.Generator().manual_seed(codes)
    distinct = torch.randn(16, codes, generator=generator) * 3
    uniform = torch.rand(16, generator=generator)
    uniform[:2] = torch.tensor([0, 1 - 2**-24])
    for logits in (distinct, distinct.round(), distinct * 0):
        for temperature, top_k in ((0, None), (1.0, 100), (0.01, 1), (5.0, None), (0.5, 0), (2.0, 300)):
            want = llama.sample(logits, uniform, temperature, top_k)
            assert torch.equal(fused_sampler.sample_by_sorting(logits, uniform, temperature, top_k), want)


@pytest.mark.skipif(not layers.available(), reason="this torch has no oneDNN")
@torch.no_grad()
def test_a_small_convolution_does_not_convert_its_weight_at_every_call(capfd):
    conv = torch.nn.Conv2d(64, 192, 3, padding=1)  # the last of the bundled model's decoder
    packed_conv = layers.PackedConv(conv)
    for frames in (1, 64, 3, 1):
        x = torch.randn(frames, 64, 4, 4)
        assert_close(packed_conv(x), conv(x), atol=1e-4, rtol=1e-4)
        with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
            packed_conv(x)
        log = capfd.readouterr().out
        assert ",convolution," in log and ",reorder," not in log
