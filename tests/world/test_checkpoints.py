"""Model folders: the published layout in and out, and what a damaged one says."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nanovwm
from nanovwm import WorldModel
from nanovwm.formats import weights
from nanovwm.formats.weights import assign, find_folder, read_json, read_tensors
from nanovwm.messages import InputError
from nanovwm.models.llama import Llama, LlamaConfig
from nanovwm.world.files import TOKENIZER, TRANSFORMER
from recorded import CASES


@pytest.mark.parametrize("case", ["ivideogpt-tiny-actions", "ivideogpt-tiny-action-free"])
def test_saving_gives_back_the_published_files(case, case_folder, tmp_path):
    model = WorldModel.from_pretrained(case_folder(case), horizon=5)
    model.save_pretrained(tmp_path)
    for file in (TOKENIZER, TRANSFORMER):
        torch.testing.assert_close(load_file(tmp_path / file), load_file(case_folder(case) / file), atol=0, rtol=0)
    assert (tmp_path / TOKENIZER).stat().st_mode == (tmp_path / "nanovwm.json").stat().st_mode
    again = WorldModel.from_pretrained(tmp_path)
    assert again.horizon == 16 - model.context_frames  # the published models' own, and not the override
    assert again.tokenizer.config == model.tokenizer.config


def test_a_model_can_be_saved_over_the_folder_it_came_from(case_folder, tmp_path):
    folder = shutil.copytree(case_folder("ivideogpt-tiny-actions"), tmp_path / "copy")
    before, model = load_file(case_folder("ivideogpt-tiny-actions") / TRANSFORMER), WorldModel.from_pretrained(folder)
    model.save_pretrained(folder)
    torch.testing.assert_close(load_file(folder / TRANSFORMER), before, atol=0, rtol=0)
    torch.testing.assert_close(dict(model.dynamics.state_dict()), before, atol=0, rtol=0)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    ("folder", "held"),
    [
        ("dynamics", "model/, which would be loaded"),
        ("adapter", "adapter/, which would be loaded"),
        ("adapter/adapter", "an adapter"),
        ("dynamics/checkpoints/step-000040", "a training run's files"),
        ("unfinished", "a training run's files"),
        ("amused/model", "a text-to-image model"),
        ("labels/model", "a model that answers in text"),
        ("losses.json", "is a file"),
    ],
)
def test_saving_refuses_a_folder_that_would_load_as_another_model(folder, held, tiny, base):
    shutil.copytree(CASES / "v1", ".", dirs_exist_ok=True)
    shutil.copytree(base / "dynamics", "unfinished", ignore=shutil.ignore_patterns("model", "step-*"))
    before = contents(".")
    with pytest.raises(InputError, match=held):
        tiny.save_pretrained(folder)
    assert contents(".") == before


@pytest.fixture
def good():
    """A model's folder that also has its owner's files."""
    folder = shutil.copytree(CASES / "v1/dynamics/model", Path("good"))
    (folder / "tokenizer/notes.txt").write_text("mine")
    (folder / "checkpoints").mkdir()
    return folder


def test_a_save_that_fails_at_any_point_leaves_the_old_model(good, monkeypatch):
    before = contents(good)
    model = WorldModel.from_pretrained(good)
    for parameter in (*model.tokenizer.parameters(), *model.dynamics.parameters()):
        parameter.data += 1
    calls = {"left": 0}

    def failing(function):
        def call(*arguments, **options):
            calls["left"] -= 1
            if calls["left"] == 0:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(weights, "save_file", failing(weights.save_file))
    monkeypatch.setattr(os, "rename", failing(os.rename))
    for point in range(1, 13):  # two files of weights are written, five files leave, and five arrive
        calls["left"] = point
        with pytest.raises(KeyboardInterrupt):
            model.save_pretrained(good)
        assert contents(good) == before

    model.save_pretrained(good)
    assert contents(good).keys() == before.keys() and (good / "tokenizer/notes.txt").read_text() == "mine"
    torch.testing.assert_close(WorldModel.from_pretrained(good).dynamics.state_dict(), model.dynamics.state_dict())


def test_a_model_that_would_not_load_replaces_no_other(good, tiny):
    before = contents(good)
    tiny.dynamics.llm.model.norm.weight.data[0] = torch.nan
    with pytest.raises(InputError, match=r"left as it was.*norm\.weight holds NaN"):
        tiny.save_pretrained(good)
    assert contents(good) == before


def test_the_demo_models_name_works_from_any_folder(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("it went to the Hub"))
    bundled = Path(nanovwm.__file__).parent / "demo_model"
    assert WorldModel.from_pretrained("nanovwm/demo_model").metadata == WorldModel.from_pretrained(bundled).metadata
    Path("nanovwm").mkdir()  # as in the folder above a checkout
    assert find_folder("nanovwm/demo_model/", []) == bundled
    Path("nanovwm/demo_model").mkdir()  # a real folder of that name wins
    assert find_folder("nanovwm/demo_model", []) == Path("nanovwm/demo_model")


@torch.no_grad()
def test_an_action_free_model_opens_in_transformers(case_folder, tmp_path):
    model = WorldModel.from_pretrained(case_folder("ivideogpt-tiny-action-free"))
    model.save_pretrained(tmp_path)
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "transformer"), torch.randint(9, (2, 30))
    torch.testing.assert_close(model.dynamics.llm(ids), theirs(ids).logits, atol=1e-4, rtol=0)


def test_a_hub_id_fetches_only_the_models_files(case_folder, monkeypatch):
    folder, calls = case_folder("ivideogpt-tiny-actions"), []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: calls.append((a, k)) or str(folder))
    assert WorldModel.from_pretrained("owner/name").action_size
    ((arguments, options),) = calls
    files = TOKENIZER, TRANSFORMER, "optimizer.bin", "checkpoint-1/model.safetensors"
    assert arguments == ("owner/name",)
    assert list(huggingface_hub.utils.filter_repo_objects(files, **options)) == [TOKENIZER, TRANSFORMER]


@pytest.mark.slow
@torch.no_grad()
def test_a_real_llama_from_the_hub():
    try:
        folder = find_folder("HuggingFaceTB/SmolLM2-135M-Instruct", ["config.json", "model.safetensors"])
    except InputError as error:
        pytest.skip(f"the Hub can't be reached: {error}")
    with torch.device("meta"):
        model = Llama(LlamaConfig.from_dict(read_json(folder / "config.json")))
    assign(model, read_tensors(folder / "model.safetensors"), folder)
    theirs, ids = (
        transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32),
        torch.randint(999, (1, 40)),
    )
    torch.testing.assert_close(model(ids), theirs(ids).logits, atol=1e-3, rtol=0)


def edit_tensors(change):
    def damage(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / TRANSFORMER).items()}
        change(tensors)
        save_file(tensors, folder / TRANSFORMER)

    return damage


def edit_config(part, **keys):
    def damage(folder):
        path = folder / part / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))

    return damage


NORM = "llm.model.norm.weight"
DAMAGE = {
    "no such folder": shutil.rmtree,
    "no tokenizer/ folder": lambda f: shutil.rmtree(f / "tokenizer"),
    "no transformer/": lambda f: shutil.rmtree(f / "transformer"),
    "model.safetensors is missing": lambda f: (f / TRANSFORMER).unlink(),
    "model.safetensors is damaged": lambda f: (f / TOKENIZER).write_bytes((f / TOKENIZER).read_bytes()[:-99]),
    "git lfs pull": lambda f: (f / TRANSFORMER).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "not readable JSON": lambda f: (f / "tokenizer/config.json").write_text("{"),
    "lacks the key": lambda f: (f / "transformer/config.json").write_text("{}"),
    "Upgrade nanovwm": lambda f: (f / "nanovwm.json").write_text('{"format_version": 99}'),
    f"lacks the tensor {NORM}": edit_tensors(lambda t: t.pop(NORM)),
    "unexpected tensor extra": edit_tensors(lambda t: t.update(extra=torch.ones(1))),
    f"{NORM} has shape [3]": edit_tensors(lambda t: t.update({NORM: torch.ones(3)})),
    f"{NORM} holds NaN": edit_tensors(lambda t: t[NORM].fill_(torch.nan)),
    "vocab_size is 7": edit_config("transformer", vocab_size=7),
    "hidden_size must be a positive integer": edit_config("transformer", hidden_size="wide"),
    "patch_size must be a positive integer": edit_config("tokenizer", patch_size=0),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_gets_a_short_error(message, case_folder, tmp_path, refusal):
    folder = shutil.copytree(case_folder("ivideogpt-tiny-actions"), tmp_path / "copy")
    DAMAGE[message](folder)
    said = refusal("sample", "--model", folder, "--input", "pushing")
    assert message in said and str(folder) in said


def test_sample_takes_an_adapter_that_peft_saved_for_a_world_model(case_folder, episode_file, run):
    llama = transformers.AutoModelForCausalLM.from_pretrained(case_folder("ivideogpt-tiny-action-free") / "transformer")
    peft.get_peft_model(llama, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained("adapter")
    assert "wrote rollout.gif" in run("sample", "--model", "adapter", "--input", episode_file(), "--frames", 1)


@torch.no_grad()
def test_saving_in_place_on_a_gpu_keeps_every_bit_and_every_edit(monkeypatch):
    shutil.copytree(CASES / "v1/dynamics/model", "m")
    want = load_file("m/transformer/model.safetensors")
    want = {name: tensor.clone() for name, tensor in want.items()}
    monkeypatch.setattr("nanovwm.devices.fastest_dtype", lambda _: torch.bfloat16)
    model = WorldModel.from_pretrained("m")
    model.dynamics.action_linear.weight[0] = want["action_linear.weight"][0] = 3
    model.save_pretrained("m")
    torch.testing.assert_close(load_file("m/transformer/model.safetensors"), want, atol=0, rtol=0)
    assert model.dtype == torch.bfloat16
