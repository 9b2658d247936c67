"""The text family's checks on arguments and on resumed data, and the options that change a model or its loss."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from nanovwm import TextModel
from nanovwm.api import load_config
from nanovwm.data import contents
from nanovwm.formats.weights import read_weights
from nanovwm.messages import InputError
from nanovwm.text.task import Task
from tiny_chats import PROMPTS, opened, png, write_mimicit
from tiny_families import chat, load, noise, write_colours, write_family, write_lines
from tiny_runs import perform


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("options")
    write_family("llama", root / "llama")
    write_family("smolvlm", root / "smolvlm")
    write_colours(root / "words", pictures=False)
    (root / "tune.toml").write_text('task = "instruct"\ndata.holdout = 0\ntrain = {batch_size = 2, steps = 1}')
    return root


@pytest.fixture
def tune(root):
    data = root / "words/chat.jsonl"
    return ["--config", str(root / "tune.toml"), f"model.pretrained={root}/llama", f"data.path={data}", "train.out=run"]


def task_of(tune, *more):
    _, config = load_config(tune[1], [*tune[2:], *more])
    return Task(config, torch.device("cpu"))


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_a_fine_tune_scores_no_record_that_its_base_trained_on(tune):
    def records(*parts):
        return {tuple(row) for part in parts for row in part.tolist()}

    write_lines(Path("many.jsonl"), [chat(f"question {number}", "red") for number in range(20)])
    tune = [*tune, "data.path=many.jsonl"]
    perform([*tune, "data.holdout=0.1", "data.test=0.1"])
    trained = records(task_of(tune, "data.holdout=0.1", "data.test=0.1").data.train)
    for keys, count in (("holdout=0.5", 4), ("holdout=0.1", 2), ("test=0.3", 4), ("split_seed=1", 0)):
        task = task_of(tune, "model.pretrained=run", "data.holdout=0.2", f"data.{keys}")
        scored = records(task.data.validation, task.data.test)
        assert len(scored) == count and not scored & trained
        recorded = task.parts.metadata.split  # which eval.py and the next fine-tune go by
        assert recorded.holdout + recorded.test == pytest.approx(count / 20)


def test_resuming_notices_an_edited_answer_or_image_but_not_a_move(root, tune, refusal, run):
    write_colours(Path("d"))
    recipe = [*tune, f"model.pretrained={root}/smolvlm", "data.resolution=16", "data.holdout=0.4"]
    perform([*recipe, "data.path=d/chat.jsonl"])
    again = [*recipe, "data.path=copy/chat.jsonl", "train.steps=2", "--resume"]

    shutil.copytree("d", "copy")
    edit("copy/chat.jsonl", '"content": "red"', '"content": "pink"')
    assert "trained with other questions, answers or images" in refusal("train", *again)
    assert "only the 1 held out" in run("eval", "--model", "run", "--data", "copy/chat.jsonl")

    shutil.copy("d/chat.jsonl", "copy")
    shutil.copy("d/blue.png", "copy/red.png")
    assert "trained with other questions, answers or images" in refusal("train", *again)
    shutil.copy("d/red.png", "copy")
    assert "resuming from" in run("train", *again)


@pytest.mark.parametrize(
    ("keys", "file", "old", "new"),
    [
        ({"path": "c.jsonl"}, "c.jsonl", '"content": "a"', '"content": "a", "weight": 0'),
        ({"path": "c.jsonl"}, "c.jsonl", '"images"', '"system": "Be brief.", "images"'),
        ({"path": "c.jsonl"}, "1.png", None, None),
        ({"path": "c.jsonl"}, "clip/0.png", None, None),
        ({"path": "t.csv", "prompts": PROMPTS}, "t.csv", "red", "tan"),
        ({"path": "t.csv", "prompts": PROMPTS}, "1.png", None, None),
        ("mimicit", "ins.json", '"B"', '"Z"'),
        ("mimicit", "train.json", '"a", ', ""),
        ("mimicit", "images.json", '"i5": "iVB', '"i5": "AVB'),
    ],
)
def test_the_hash_of_each_kind_of_data_covers_what_trains(keys, file, old, new):
    Path("clip").mkdir()
    for name in ("0.png", "1.png", "clip/0.png"):
        Path(name).write_bytes(png(0))
    write_lines("c.jsonl", [chat("q", "a", "0.png", "1.png") | {"video": "clip"}])
    Path("t.csv").write_text("image,Color,Lighting Type\n1.png,red,sun\n")
    if keys == "mimicit":
        keys = {"mixture": [write_mimicit() | {"train_config": "train.json"}]}
    before = opened(**keys)
    before_hash = before.content_hash()
    if old is None:
        Path(file).write_bytes(png(0)[:-1] + b"x")  # of the same size
    else:
        edit(file, old, new)
    os.utime(file, (1, 1))
    after = opened(**keys)
    assert after.fingerprint == before.fingerprint and after.content_hash() != before_hash


def test_a_run_that_began_without_symbols_resumes_without_them(tune, run):
    perform([*tune, "data.keep_symbols=false"])  # the default of earlier releases
    assert "resuming from" in run("train", *tune, "train.steps=2", "--resume")
    assert json.loads(Path("run/config.json").read_text())["data"]["keep_symbols"] is False


def test_a_large_set_is_hashed_from_its_sizes_and_a_bounded_read(monkeypatch):
    files = [Path(f"{number}.png") for number in range(20)]
    for file in files:
        file.write_bytes(bytes(100))
    monkeypatch.setattr(contents, "MAX_READ_BYTES", 500)
    before = contents.hash_contents(files)

    def noticed(content):
        count = 0
        for file in files:
            file.write_bytes(content)
            count += contents.hash_contents(files) != before
            file.write_bytes(bytes(100))
        return count

    assert noticed(bytes(101)) == 20 and noticed(b"x" * 100) == 5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", 3),
        ("max_tokens", "3"),
        ("temperature", None),
        ("temperature", "hot"),
        ("top_k", np.array([1, 2])),
        ("beams", 1.5),
        ("system", 3),
        ("seed", None),
        ("image", {"a": 1}),
        ("image", np.zeros((4, 4), np.uint8)),
        ("prompt", None),
    ],
)
def test_a_wrong_argument_is_a_value_error_that_names_it(root, name, value):
    model = TextModel.from_pretrained(root / "smolvlm")
    arguments = {"prompt": "a", "max_tokens": 1} | {name: value}
    with pytest.raises(ValueError, match=name):
        model.generate(**arguments)
    with pytest.raises(ValueError, match=name):
        list(model.stream(**arguments))


def test_from_pretrained_takes_a_dtypes_name_and_names_a_wrong_argument(root):
    model = TextModel.from_pretrained(root / "llama", dtype="bfloat16")
    assert {parameter.dtype for parameter in model._parts.family.model.parameters()} == {torch.bfloat16}
    for name, value in {"dtype": torch.int8, "format": 3, "resolution": "big", "device": 1.5, "source": None}.items():
        with pytest.raises(ValueError, match=name):
            TextModel.from_pretrained(**{"source": root / "llama", name: value})


def test_a_huge_batch_is_refused_before_any_work(root, monkeypatch):
    model = TextModel.from_pretrained(root / "smolvlm")
    monkeypatch.setattr(model._parts.chat, "encode", None)
    with pytest.raises(ValueError, match=r"number of prompts .* 65536, not 1048576"):
        model.generate(["a"] * 2**20)
    with pytest.raises(ValueError, match=r"number of images .* 1024, not 2000"):
        model.generate("a", [noise(0)] * 2000)


@pytest.mark.parametrize("file", ["w.safetensors", "w.pt"])
def test_training_starts_from_a_file_of_trained_weights(root, tune, file):
    name = "model.layers.1.mlp.up_proj.weight"
    base, _ = read_weights(root / "llama", "model")
    trained = torch.randn_like(base[name])
    save_file({name: trained}, "w.safetensors")
    torch.save({"epoch": 3, "model_state_dict": {f"module.{name}": trained}}, "w.pt")
    perform([*tune, f"model.trained_weights={file}", "model.train=head"])
    result = load("run").family.model.state_dict()
    assert torch.equal(result[name], trained) and torch.equal(result["model.norm.weight"], base["model.norm.weight"])
    assert not Path("run/adapter").exists()  # it would lack the file's tensor


def test_a_trained_embedding_replaces_the_head_that_is_tied_to_it(tune):
    theirs = write_family("llama", Path("m"), tie_word_embeddings=True)
    for file in Path("m").glob("model*"):
        file.unlink()
    torch.save(theirs.state_dict(), "m/pytorch_model.bin")
    trained = torch.randn_like(theirs.lm_head.weight)
    torch.save({"model.embed_tokens.weight": trained}, "w.bin")
    model = task_of(tune, "model.pretrained=m", "model.trained_weights=w.bin").model
    assert model.lm_head.weight is model.get_parameter("model.embed_tokens.weight")
    assert torch.equal(model.lm_head.weight, trained)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"other.weight": torch.ones(2)}, r"w\.pt has the unexpected tensor other\.weight"),
        ({"model.norm.weight": torch.ones(2)}, r"w\.pt: model\.norm\.weight has shape \[2\]"),
        ({"epoch": 3}, r"w\.pt holds no tensors"),
        ({"where": Path("x")}, r"w\.pt is damaged, or holds more than tensors"),
    ],
)
def test_a_file_of_weights_that_does_not_fit_is_named(tune, stored, message):
    torch.save(stored, "w.pt")
    with pytest.raises(InputError, match=message):
        task_of(tune, "model.trained_weights=w.pt")


@torch.no_grad()
def test_an_overridden_config_is_the_one_that_trains_and_is_saved(root, tune):
    options = ["model.config.rope_parameters.rope_theta=50.0", "model.config.rms_norm_eps=0.5"]
    rope = {"rope_type": "default", "rope_theta": 50.0}
    theirs = transformers.LlamaForCausalLM.from_pretrained(root / "llama", rope_parameters=rope, rms_norm_eps=0.5)
    task = task_of(tune, *options)
    batch, _ = task.examples.load([0, 1], [None, None])
    torch.testing.assert_close(task.model(batch.ids, batch.media), theirs(batch.ids).logits, atol=1e-4, rtol=0)
    task.export(task.model, Path("out"))
    assert json.loads(Path("out/model/config.json").read_text())["rope_parameters"] == rope
    with pytest.raises(InputError, match=r"model\.config.* has shape"):
        task_of(tune, "model.config.intermediate_size=8")


def test_endofchunk_can_be_left_out_of_the_loss(tune):
    messages = chat("q", "a")["messages"] + chat("r", "b")["messages"]
    options = [f"data.path={write_lines('c.jsonl', [{'messages': messages}])}", "data.endofchunk_loss=false"]
    task_of(tune, *options, "data.format=simple").preview(Path("p.png"))
    text = Path("p.txt").read_text().replace(" ", "")
    assert text == "<s>User:qGPT:<answer>⟦a⟧<|endofchunk|>User:rGPT:<answer>⟦b⟧<|endofchunk|>⟦</s>⟧\n"
    with pytest.raises(InputError, match=r"data\.endofchunk_loss is false, but the format llama2-chat has no"):
        task_of(tune, *options)
