"""Hooks and edits show in the next rollout, though the fast path is on."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from nanovwm import WorldModel
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.fast import watch
from nanovwm.fast.sampler import FusedSampler
from nanovwm.models import llama
from tiny_runs import ROOT


@pytest.fixture
def model():
    """The bundled model, whose fast path has been built."""
    model = WorldModel.from_pretrained(DEMO_MODEL)
    assert isinstance(model.networks()[1], FusedSampler)
    return model


def roll_out(model):
    context = torch.rand(1, 1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    return model.rollout(context, torch.ones(1, 2, 2), temperature=0)


def test_the_fast_path_was_written_for_this_reference():
    """If this fails, make fast/ compute what the edited function now does, and then record its checksum."""
    found = {key: f"0x{watch.checksum(getattr(*key)):08X}" for key in watch.MIRRORED}
    assert found == {key: f"0x{expected:08X}" for key, expected in watch.MIRRORED.items()}


@pytest.mark.parametrize(
    "name",
    [
        "dynamics.llm.model",
        "dynamics.llm.model.embed_tokens",
        "dynamics.llm.model.layers.1.self_attn",
        "dynamics.llm.model.layers.2.mlp.up_proj",
        "dynamics.llm.lm_head",
        "dynamics.reward_linear",
        "tokenizer.cond_decoder.conv_out",
    ],
)
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_fires_on_its_own_layer_until_it_is_removed(model, name, register):
    network, _, path = name.partition(".")
    layer = getattr(model, network).get_submodule(path)
    want = roll_out(model)
    state = model.start(torch.rand(1, 1, 3, 32, 32))
    called = []
    with getattr(layer, register)(lambda module, *_: called.append(module)):
        state.step(torch.ones(1, 2))  # a state that is running sees it too
        assert set(called) == {layer}
        assert torch.equal(roll_out(model).codes, want.codes)
    assert isinstance(model.networks()[1], FusedSampler)


class Silent(nn.Linear):
    def forward(self, x):
        return 0 * super().forward(x)


def without_attention(model, monkeypatch, way):
    attentions = [layer.self_attn for layer in model.dynamics.llm.model.layers]
    if way == "class":
        monkeypatch.setattr(llama.Attention, "forward", lambda self, x, *_: 0 * x)
    elif way == "function":
        monkeypatch.setattr(llama, "attend", lambda q, *_: 0 * q)
    for attention in attentions:
        if way == "instance":
            attention.forward = lambda x, *_: 0 * x
        elif way == "layer":
            attention.o_proj = Silent(64, 64, bias=False)
        elif way == "hook":
            attention.register_forward_hook(lambda module, inputs, output: 0 * output)
        elif way == "weights":
            attention.o_proj.weight.data.zero_()


@pytest.mark.parametrize("way", ["class", "function", "instance", "layer", "hook"])
def test_an_edit_changes_the_next_rollout(model, monkeypatch, way):
    before = roll_out(model)
    zeroed = WorldModel.from_pretrained(DEMO_MODEL)
    without_attention(zeroed, monkeypatch, "weights")
    want = roll_out(zeroed)
    without_attention(model, monkeypatch, way)
    assert torch.equal(roll_out(model).codes, want.codes) and not torch.equal(want.codes, before.codes)


def test_an_edit_to_the_source_runs_and_is_named():
    shutil.copytree(ROOT / "nanovwm", "nanovwm", ignore=shutil.ignore_patterns("__pycache__"))
    file = Path("nanovwm/models/llama.py")
    file.write_text(file.read_text().replace("return self.o_proj(out)", "return print('edited') or self.o_proj(out)"))
    code = "import torch, nanovwm; model = nanovwm.WorldModel.from_pretrained('nanovwm/demo_model')\n"
    code += "model.rollout(torch.rand(1, 1, 3, 32, 32), torch.ones(1, 1, 2))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.count("edited") >= 3 * 17 and done.stderr.count("Attention.forward was edited") == 1
