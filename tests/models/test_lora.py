"""LoRA against peft, in both directions."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

from nanovwm import WorldModel
from nanovwm.formats.adapters import read_adapter, write_adapter
from nanovwm.messages import InputError
from nanovwm.models import lora
from nanovwm.models.dynamics import Sampler
from nanovwm.models.lora import LoRAConfig, Rows, add_lora, merge_lora
from nanovwm.models.masked_dynamics import MaskedSampler
from tiny_runs import perform

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(40).view(2, 20)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv, self.head = nn.Embedding(40, 8), nn.Conv2d(8, 8, 3, 2, 1), nn.Linear(8, 40)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.conv(self.table(ids).mT.unflatten(2, (4, 5))).flatten(2).mT)


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-4, rtol=1e-4)


def shake(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    return model.eval()


@pytest.mark.parametrize("rslora", [False, True])
def test_every_kind_of_layer_matches_peft_and_merges_though_tied(rslora, tmp_path):
    config, plain = LoRAConfig(3, 7, 0.5, ("table", "conv", "head"), rslora), Layers().eval()
    ours = copy.deepcopy(plain)
    add_lora(ours, config)
    assert torch.equal(ours(IDS), plain(IDS))
    want = shake(ours)(IDS)
    assert not torch.equal(ours.train()(IDS), want)  # dropout
    write_adapter(tmp_path, ours.eval(), config, "a/b")
    close(peft.PeftModel.from_pretrained(copy.deepcopy(plain), tmp_path)(IDS), want)
    merge_lora(ours)
    close(ours(IDS), want)
    close(read_adapter(tmp_path).merged(plain.state_dict()), dict(ours.state_dict()))


@pytest.mark.parametrize("init", ["uniform", "gaussian"])
def test_initial_values_are_spread_as_pefts(init):
    ours = nn.Sequential(nn.Linear(500, 4))
    options = peft.LoraConfig(r=8, target_modules=["0"], init_lora_weights=init == "uniform" or init)
    theirs = peft.get_peft_model(copy.deepcopy(ours), options).base_model.model[0].lora_A.default.weight
    add_lora(ours, LoRAConfig(8, targets=("0",), init=init))
    assert ours[0].A.std().item() == pytest.approx(theirs.std().item(), rel=0.05)


def test_a_bfloat16_model_runs_as_in_peft_and_merges_in_its_own_dtype(tmp_path):
    config = LoRAConfig(3, targets=("table", "conv", "head"))
    plain = Layers().bfloat16()
    ours = copy.deepcopy(plain)
    add_lora(ours, config)
    want = shake(ours)(IDS)
    want.sum().backward()
    assert want.dtype == torch.bfloat16 and ours.conv.A.grad.dtype == torch.float32
    write_adapter(tmp_path, ours, config, "a/b")
    rounding = {"atol": 0.02 * want.abs().max().item(), "rtol": 0}
    torch.testing.assert_close(peft.PeftModel.from_pretrained(copy.deepcopy(plain), tmp_path)(IDS), want, **rounding)

    exact = copy.deepcopy(ours)
    merge_lora(ours)
    assert {parameter.dtype for parameter in ours.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(ours(IDS), want, **rounding)
    merge_lora(exact, torch.float32)
    assert exact.head.weight.equal(read_adapter(tmp_path).merged(plain.state_dict())["head.weight"])


def test_a_second_call_leaves_the_first_adapters_training():
    model = Layers()
    add_lora(model, LoRAConfig(2, targets=("conv",)))
    add_lora(model, LoRAConfig(4, targets=("head",)))
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert trained == ["conv.A", "conv.B", "head.A", "head.B"]
    with pytest.raises(ValueError, match="conv, which already has an adapter"):
        add_lora(model, LoRAConfig(2, targets=("conv",)))
    with pytest.raises(ValueError, match=r"Choose from: table\."):
        add_lora(model, LoRAConfig(2, targets=("base",)))


def test_a_rank_of_zero_is_refused_before_anything_changes():
    model = Layers()
    with pytest.raises(ValueError, match="rank is 0"):
        add_lora(model, LoRAConfig(targets=("conv",)))
    assert all(parameter.requires_grad for parameter in model.parameters()) and LoRAConfig().scale == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrapped_layer_has_the_effective_weight_bias_and_sizes(dtype):
    model = Layers().to(dtype)
    add_lora(model, LoRAConfig(3, 7, targets=("table", "conv", "head")))
    rows = nn.Parameter(torch.zeros(2, 8))
    model.table = Rows(model.table, [3, 9], rows)
    model.head = Rows(model.head, [3, 9], rows)
    table, conv, head = shake(model).children()
    assert (table.num_embeddings, table.embedding_dim, conv.in_channels, head.out_features) == (40, 8, 8, 40)

    x = torch.randn(2, 8, 4, 8, dtype=dtype)
    rounding = {"atol": 1e-5 if dtype == torch.float32 else 0.1, "rtol": 0}
    torch.testing.assert_close(table.weight[IDS], table(IDS), **rounding)
    torch.testing.assert_close(torch.conv2d(x, conv.weight, conv.bias, conv.stride, conv.padding), conv(x), **rounding)
    torch.testing.assert_close(x @ head.weight.T + head.bias, head(x), **rounding)


def test_torchs_transformer_layer_trains_and_runs_with_adapters():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    add_lora(layer, LoRAConfig(2, targets=("out_proj", "linear1", "linear2")))
    x = torch.randn(2, 5, 8)
    trained = shake(layer).train()(x)
    trained[..., 0].sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters() if parameter.requires_grad)
    with torch.no_grad():  # torch's fused kernel reads the weights, and calls no layer
        close(layer.eval()(x), trained)
        merge_lora(layer)
        close(layer(x), trained)


def attach_everywhere(model):
    targets = ("q_proj", "o_proj", "up_proj", "embed_tokens", "lm_head", "action_linear", "reward_linear")
    add_lora(model.dynamics, LoRAConfig(2, targets=targets))
    add_lora(model.tokenizer, LoRAConfig(2, targets=("conv", "conv1", "out_proj", "quant_linear")))
    shake(model.dynamics)
    shake(model.tokenizer)


def roll_out(model):
    generator = torch.Generator().manual_seed(0)
    context = torch.rand(1, model.context_frames, 3, model.resolution, model.resolution, generator=generator)
    return model.rollout(context, torch.randn(1, 2, model.action_size, generator=generator))


@pytest.mark.parametrize(("tuned", "decoding"), [(True, "autoregressive"), (False, "maskgit")])
def test_a_world_model_with_adapters_rolls_out_trains_on_and_saves(tiny, tuned, decoding):
    tiny.tuned = tuned
    tiny.metadata = replace(tiny.metadata, decoding=decoding)
    attach_everywhere(tiny)
    before = roll_out(tiny)

    adapters = [parameter for parameter in tiny.dynamics.parameters() if parameter.requires_grad]
    tiny.dynamics.llm(IDS).square().mean().backward()
    torch.optim.Adam(adapters, lr=0.1, fused=True).step()
    after = roll_out(tiny)
    assert not after.codes.equal(before.codes)

    tiny.save_pretrained("saved")
    assert isinstance(tiny.dynamics.llm.lm_head, lora.LoRA)
    merge_lora(tiny.dynamics)
    merge_lora(tiny.tokenizer)
    for model in (tiny, WorldModel.from_pretrained("saved", tuned=tuned)):
        torch.testing.assert_close(tuple(roll_out(model)), tuple(after), atol=0 if tuned else 1e-4, rtol=0)


@torch.no_grad()
def test_no_step_merges_a_weight(tiny, monkeypatch):
    attach_everywhere(tiny)
    want = roll_out(tiny)
    samplers = [Sampler(tiny.dynamics), MaskedSampler(tiny.dynamics, 2, 1.0)]  # as in a copy of models/
    monkeypatch.setattr(lora, "merged_weight", lambda *_: pytest.fail("merged again"))
    assert roll_out(tiny).codes.equal(want.codes)
    layout = tiny.dynamics.layout
    for sampler in samplers:
        past = sampler.start(torch.zeros(1, layout.context_frames, layout.context_tokens, dtype=torch.long), 1, 1)
        sampler.next_frame(past, torch.zeros(1, tiny.action_size), torch.rand(sampler.noise_size, 1), 1.0, None)


def test_a_target_that_matches_nothing_is_an_error(base, dynamics, refusal):
    said = refusal("train", *dynamics, f"model.pretrained={base}/dynamics", "lora.rank=2", "lora.targets=q_proj,proj")
    assert "lora.targets ['proj'] match no layer" in said and "v_proj" in said
    assert "no model.pretrained" in refusal("train", *dynamics, "lora.rank=2")


@pytest.fixture(params=["untied", "tied"])
def published(request, case_folder):
    """An action-free checkpoint."""
    folder = Path(shutil.copytree(case_folder("ivideogpt-tiny-action-free"), "published")).resolve()
    if request.param == "tied":
        llama = transformers.LlamaForCausalLM.from_pretrained(folder / "transformer", dtype=torch.float32)
        llama.config.tie_word_embeddings, llama.lm_head.weight = True, llama.model.embed_tokens.weight
        llama.save_pretrained("tied")
        shutil.copytree("tied", folder / "transformer", dirs_exist_ok=True)
    return folder


def test_a_runs_adapter_loads_in_peft_and_here(published):
    options = ["data.path=pushing", "data.max_episodes=4", "data.clip_frames=3", "data.val_examples=1", "train.steps=3"]
    options += ["train.batch_size=2", "train.lr=0.02", "train.warmup_steps=0", "model.context_frames=1", "lora.rank=4"]
    perform(["--config", "finetune", f"model.pretrained={published}", *options])
    merged, adapted = (WorldModel.from_pretrained(f"runs/finetune/{part}") for part in ("model", "adapter"))
    close(dict(adapted.dynamics.state_dict()), dict(merged.dynamics.state_dict()))
    close(dict(adapted.tokenizer.state_dict()), dict(merged.tokenizer.state_dict()))
    assert adapted.metadata == merged.metadata and merged.dynamics.action_linear.weight.any()

    llama = transformers.LlamaForCausalLM.from_pretrained(published / "transformer", dtype=torch.float32)
    assert (llama(IDS).logits - merged.dynamics.llm(IDS)).abs().max() > 0.1
    close(peft.PeftModel.from_pretrained(llama, "runs/finetune/adapter")(IDS).logits, merged.dynamics.llm(IDS))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "down_proj", "embed_tokens", "lm_head"], "use_rslora": True},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_pefts_adapter_loads_here(published, options):
    llama = transformers.LlamaForCausalLM.from_pretrained(published / "transformer", dtype=torch.float32)
    theirs = shake(peft.get_peft_model(llama, peft.LoraConfig(r=4, lora_alpha=6, **options)))
    theirs.save_pretrained("adapter")
    close(WorldModel.from_pretrained("adapter").dynamics.llm(IDS), theirs(IDS).logits)

    path = Path("adapter/adapter_config.json")
    config = json.loads(path.read_text())
    for change, message in [
        ({"use_dora": True}, "use_dora"),
        ({"r": 5}, "rank 4"),
        ({"base_model_name_or_path": "gone"}, "gone"),
    ]:
        path.write_text(json.dumps(config | change))
        with pytest.raises(InputError, match=message):
            WorldModel.from_pretrained("adapter")
