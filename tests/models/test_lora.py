"""LoRA against peft, in both directions."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

from nanovwm import WorldModel
from nanovwm.formats.adapters import read_adapter, write_adapter
from nanovwm.messages import InputError
from nanovwm.models.lora import LoRAConfig, add_lora, merge_lora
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
