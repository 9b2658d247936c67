import pytest
import torch
import transformers
from scipy import stats
from torch.testing import assert_close

from nanovwm.models.llama import KVCache, Llama, LlamaConfig, sample

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
VARIANTS = {
    "plain": {},
    "grouped": {"num_key_value_heads": 2, "rope_theta": 500.0},
    "tied": {"num_key_value_heads": 1, "tie_word_embeddings": True, "head_dim": 16},
}


@pytest.fixture(params=VARIANTS)
def pair(request):
    """Our model, token ids, and transformers' logits for them."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, **VARIANTS[request.param])
    theirs = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for parameter in theirs.parameters():
        parameter.normal_(std=0.3)
    ours = Llama(LlamaConfig.from_dict(config.to_dict())).eval().requires_grad_(False)
    ours.load_state_dict(theirs.state_dict())
    ids = torch.randint(50, (4, 12))
    ids[1::2, :6] = ids[::2, :6]  # pairs of rows share a past
    return ours, ids, theirs(ids).logits


def test_uncached(pair):
    model, ids, want = pair
    assert_close(model(ids), want)


@pytest.mark.parametrize("chunks", [[1] * 12, [5, 1, 4, 2], [12]])
@pytest.mark.parametrize("windowed", [False, True])
def test_cached_in_chunks(pair, chunks, windowed):
    model, ids, want = pair
    cache = KVCache.empty(model.config, 4, 20, want)
    for positions in torch.arange(12).split(chunks):
        window = cache.upto(int(positions[-1]) + 1) if windowed else cache
        assert_close(model(ids[:, positions], positions, window), want[:, positions])


def test_forks_share_their_past(pair):
    model, ids, want = pair
    trunk = KVCache.empty(model.config, 2, 12, want)
    model(ids[::2, :6], None, trunk)
    branches = trunk.fork(2, 6, 12)
    assert branches.layers[0].shared[0][0].data_ptr() == trunk.layers[0].keys.data_ptr()
    assert_close(model(ids[:, 6:9], torch.arange(6, 9), branches), want[:, 6:9])
    twigs = branches.fork(3, 9, 12)
    assert_close(model(ids[:, 9:].repeat_interleave(3, 0), torch.arange(9, 12), twigs)[2::3], want[:, 9:])


@pytest.mark.parametrize("option", [{"hidden_act": "gelu"}, {"rope_scaling": {"type": "yarn"}}, {"mlp_bias": True}])
def test_options_that_change_the_maths_are_refused(option):
    with pytest.raises(ValueError, match="supported"):
        LlamaConfig.from_dict(SIZES | option)


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, None), (0.6, 4), (3.0, 100)])
def test_draws_follow_the_distribution(temperature, top_k):
    logits, draws = torch.randn(9), 20_000
    counts = sample(logits.expand(draws, -1), torch.rand(draws), temperature, top_k).bincount(minlength=9)
    kept = logits.argsort(descending=True)[:top_k]
    assert counts[kept].sum() == draws
    assert stats.chisquare(counts[kept], (logits[kept].double() / temperature).softmax(0) * draws).pvalue > 1e-3


@pytest.mark.parametrize("temperature", [0, 1e-30, 1.0, 1e30])
def test_extreme_noise_never_draws_an_impossible_token(temperature):
    logits = torch.randn(200, 7) * 30
    logits[:, 2] = -torch.inf
    for uniform in (0.0, 1 - 2**-24):
        drawn = sample(logits, torch.full((200,), uniform), temperature, None)
        assert logits.gather(1, drawn[:, None]).isfinite().all()
