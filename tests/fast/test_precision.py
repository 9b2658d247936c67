"""`quantize="int8"` and `dtype="bfloat16"`, on world and text models, against the same models in float32."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from nanovwm import TextModel, WorldModel
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.cli.main import main
from nanovwm.fast import int8, layers
from nanovwm.fast.block import InferenceBlock
from tiny_families import write_family

INT8 = {"quantize": "int8"}
BFLOAT16 = {"dtype": "bfloat16"}
needs_int8 = pytest.mark.skipif(int8.input_bits() == 0, reason="torch has no int8 kernels for this processor")
BOTH = [pytest.param(INT8, marks=needs_int8, id="int8"), pytest.param(BFLOAT16, id="bfloat16")]


def error(got, want):
    return float((got - want).norm() / want.norm())


def clip_and_actions(model):
    generator = torch.Generator().manual_seed(0)
    clip = torch.rand(2, model.context_frames + 2, 3, model.resolution, model.resolution, generator=generator)
    return clip, torch.rand(2, 2, model.action_size, generator=generator)


@torch.no_grad()
def logits(model, ids):
    _, sampler = model.networks(thorough=True)
    context, future = model.dynamics.layout.split(ids)
    past = sampler.start(context, samples=1, frames=1)
    hidden, _ = sampler.read(past, sampler.transformer.embed_tokens(future[:, 0] + sampler.layout.context_codes))
    return sampler.head(hidden)


@pytest.fixture(scope="module")
def plain():
    return WorldModel.from_pretrained(DEMO_MODEL, tuned=False)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision") / "llama"
    write_family("llama", folder, hidden_size=128, intermediate_size=192)
    return folder


@pytest.mark.parametrize("options", BOTH)
def test_a_world_model_keeps_its_codes_and_stays_close(plain, options):
    model = WorldModel.from_pretrained(DEMO_MODEL, **options)
    clip, _ = clip_and_actions(model)
    ids = plain.tokenize(clip)
    assert torch.equal(model.tokenize(clip), ids)
    assert 1e-4 < error(logits(model, ids), logits(plain, ids)) < 0.1
    pixel_error = error(model.detokenize(ids), plain.detokenize(ids))
    assert pixel_error < 0.03
    if options == INT8 or layers.bfloat16_available():
        assert pixel_error > 1e-4  # so the decoders really ran in low precision


@pytest.mark.parametrize("options", BOTH)
@pytest.mark.parametrize(("decoding", "samples"), [("autoregressive", 1), ("autoregressive", 6), ("maskgit", 2)])
def test_a_rollout_is_the_same_whatever_the_other_context_is(options, decoding, samples):
    model = WorldModel.from_pretrained(DEMO_MODEL, **options)
    model.metadata = replace(model.metadata, decoding=decoding, passes=2)
    clip, actions = clip_and_actions(model)
    context = clip[:, : model.context_frames]
    first = model.rollout(context, actions, samples=samples, seed=[1, 2])
    context[1] = 0
    second = copy.deepcopy(model).rollout(context, actions, samples=samples, seed=[1, 3])
    assert torch.equal(first.codes[0], second.codes[0])
    assert torch.equal(first.frames[0], second.frames[0])
    assert not torch.equal(first.codes[1], second.codes[1])


@pytest.mark.parametrize("options", BOTH)
def test_a_text_model_stays_close(llama, options):
    ids = torch.randint(200, (2, 12), generator=torch.Generator().manual_seed(0))
    outputs = []
    for keywords in (options, {"tuned": False}):
        model = TextModel.from_pretrained(llama, **keywords)
        assert len(model.generate(["a", "b c"], max_tokens=2)) == 2
        answerer = model._parts.family.model
        assert isinstance(answerer.model.layers[0], InferenceBlock) == (keywords == options)
        outputs.append(answerer.lm_head(answerer.decode(ids, None)).float())
    assert error(*outputs) < 0.08


@pytest.mark.parametrize(("options", "words"), [(INT8, "no fast int8"), (BFLOAT16, "lacks bfloat16")])
def test_a_processor_without_the_instructions_says_so_and_runs_float32(llama, options, words, monkeypatch, capsys):
    monkeypatch.setattr(int8, "input_bits", lambda: 0)
    monkeypatch.setattr(layers, "bfloat16_available", lambda: False)
    model = WorldModel.from_pretrained(DEMO_MODEL, **options)
    widened = WorldModel(model.tokenizer, copy.deepcopy(model.dynamics).float(), model.metadata)
    clip, actions = clip_and_actions(model)
    ids = model.tokenize(clip)
    assert torch.equal(logits(model, ids), logits(widened, ids))
    assert torch.equal(model.detokenize(ids), widened.detokenize(ids))
    assert model.rollout(clip[:, : model.context_frames], actions).rewards.isfinite().all()
    assert words in capsys.readouterr().err

    text = TextModel.from_pretrained(llama, **options)
    assert words in capsys.readouterr().err
    assert text.generate("a", max_tokens=3) == TextModel.from_pretrained(llama).generate("a", max_tokens=3)


@pytest.mark.parametrize("kind", [WorldModel, TextModel])
def test_bad_arguments_are_refused_by_name(kind):
    for options, words in [
        ({"quantize": "int4"}, "quantize must be None or 'int8', not 'int4'"),
        ({"quantize": True}, "not True"),
        (INT8 | BFLOAT16, "Leave out dtype"),
        (INT8 | {"tuned": False}, "tuned=False"),
    ]:
        with pytest.raises(ValueError, match=words):
            kind.from_pretrained(DEMO_MODEL, **options)


def test_a_quantised_model_is_not_saved_or_trained(llama, plain, tmp_path, capsys):
    model = WorldModel.from_pretrained(DEMO_MODEL, **INT8)
    with pytest.raises(ValueError, match="can't be saved"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    for quantised in (model, TextModel.from_pretrained(llama, **INT8)):
        with pytest.raises(ValueError, match="can't be saved"):
            quantised.push_to_hub("not a repository")

    clip, actions = clip_and_actions(model)
    with pytest.raises(ValueError, match="can't be trained"):
        model.tokenizer(clip)
    with pytest.raises(ValueError, match="can't be trained"):
        model.dynamics(plain.tokenize(clip), actions)
    with pytest.raises(SystemExit):
        main("train", ["--config", "demo", "--quantize", "int8"])
    assert "can't be trained" in capsys.readouterr().err


def test_a_family_without_llama_blocks_is_refused(tmp_path):
    write_family("fuyu", tmp_path / "fuyu")
    with pytest.raises(ValueError, match="this fuyu model has none"):
        TextModel.from_pretrained(tmp_path / "fuyu", **INT8)


@pytest.mark.parametrize(("flag", "recorded"), [("--quantize=int8", "int8"), ("--dtype=bfloat16", "torch.bfloat16")])
def test_the_commands_take_the_flags(llama, flag, recorded, tmp_path):
    small = ["--data=pushing", "--examples=2", "--frames=1", "--lpips=off", "--fvd=off", "--device=cpu"]
    assert main("eval", [*small, f"--out={tmp_path}", flag]) == 0
    assert recorded in json.loads(Path(tmp_path, "metrics.json").read_text())["protocol"].values()
    assert main("sample", [f"--model={llama}", "--prompt=a", "--max-tokens=2", "--device=cpu", flag]) == 0
