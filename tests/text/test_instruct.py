"""Instruction tuning through train.py, and its results through sample.py, eval.py, transformers and peft."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file

from nanovwm import TextModel
from nanovwm.formats import weights
from nanovwm.text.chat import Conversation, Turn
from nanovwm.text.data.conversations import ChatDataConfig, Conversations, Examples
from nanovwm.text.families.florence import Florence
from tiny_chats import batch_of, close, florence_inputs, their_inputs
from tiny_families import COLOURS, FAMILIES, chat, families, load, write_colours, write_family, write_lines
from tiny_runs import SHORT, assert_same_run, logged, on_ranks, perform, torchrun

EVERYTHING = "model.train=vision,connector,language,embeddings,head"
PROMPTS = 'data.prompts={"<C>"="Color", "<LIGHT>"="Lighting"}'


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for kind in FAMILIES:
        write_family(kind, root / kind)
    write_colours(root / "pictures")
    write_colours(root / "words", pictures=False)
    (root / "tune.toml").write_text(
        'task = "instruct"\ndata.holdout = 0\ntrain = {lr = 1e-2, batch_size = 3, steps = 3}'
    )
    return root


@pytest.fixture(scope="module")
def tune(root):
    def arguments(kind, *more):
        data = root / ("words" if kind == "llama" else "pictures") / "chat.jsonl"
        return ["--config", root / "tune.toml", f"model.pretrained={root / kind}", f"data.path={data}", *more]

    return arguments


@torch.no_grad()
def logits_of(folder, kind):
    batch, _ = batch_of(parts := load(folder), kind)
    return parts.family.model(batch.ids, batch.media)


@pytest.mark.parametrize("kind", families("llama", "smolvlm", "idefics", "fuyu", "florence"))
def test_each_family_overfits_saves_reloads_and_answers(kind, root, tune, run):
    more = ["data.resolution=16"] if kind == "smolvlm" else []
    run("train", *tune(kind, *more, "train.steps=70", "train.lr=6e-3", "train.out=run"))
    for name in COLOURS:
        asked = (
            ["--prompt", f"{name[0]}?"]
            if kind == "llama"
            else ["--prompt", "what?", "--image", root / f"pictures/{name}.png"]
        )
        assert run("sample", "--model", "run", *asked) == f"{name}\n"
    assert Path("run/adapter").exists() == (kind not in ("llama", "fuyu"))  # which train in full
    if Path("run/adapter").exists():
        assert not any("vision" in name for name in load_file("run/adapter/adapter_model.safetensors"))
        close(logits_of("run/adapter", kind), logits_of("run/model", kind))
    run("eval", "--model", "run", "--data", tune(kind)[3].partition("=")[2], "--all", "--out", "scores")
    report = json.loads(Path("scores/metrics.json").read_text())
    assert (
        report["exact_match"] == 1
        and report["answers"] == 3
        and report["loss"] == pytest.approx(logged("run")[-1], abs=0.1)
    )
    assert "⟦" in Path("run/preview.txt").read_text()


@pytest.mark.parametrize("kind", ["llama", "smolvlm", "idefics", "fuyu", "florence"])
@pytest.mark.parametrize("options", [[EVERYTHING, "model.added_tokens=robot"], ["lora.rank=2"]])
def test_an_export_loads_in_transformers(kind, options, tune):
    perform(tune(kind, *options, "train.out=run"))
    loader = (
        transformers.AutoModelForCausalLM if kind in ("llama", "fuyu") else transformers.AutoModelForImageTextToText
    )
    theirs, info = loader.from_pretrained("run/model", output_loading_info=True)
    assert not any(info.values())
    batch, rows = batch_of(parts := load("run"), kind)
    inputs = {"input_ids": batch.ids} | their_inputs(kind, parts, rows, batch.ids)
    with torch.no_grad():
        want = theirs(**florence_inputs(rows), decoder_input_ids=batch.ids) if kind == "florence" else theirs(**inputs)
    close(logits_of("run/model", kind), want.logits)
    if Path("run/adapter").exists():
        close(logits_of("run/adapter", kind), want.logits)
    if kind == "florence":
        picture, processor = (
            Image.effect_noise((40, 30), 50).convert("RGB"),
            transformers.AutoProcessor.from_pretrained("run/model"),
        )
        (row,) = parts.chat.encode(TextModel(parts)._asked("<C> robot", picture, None))
        made = processor(text="<C> robot", images=picture, return_tensors="pt")
        assert made["input_ids"].tolist() == florence_inputs([row])["input_ids"].tolist()
        close(made["pixel_values"], row.media[0])


@pytest.mark.parametrize("kind", ["llama", "smolvlm", "florence"])
def test_an_adapter_gives_the_same_logits_in_peft_and_back(kind, root, tune):
    perform(
        tune(kind, "lora.rank=4", "lora.alpha=8", "lora.rslora=true", "lora.targets=q_proj,v_proj", "train.out=run")
    )
    loader = transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModelForImageTextToText
    theirs = peft.PeftModel.from_pretrained(loader.from_pretrained(root / kind), "run/adapter").eval()
    batch, rows = batch_of(parts := load(root / kind), kind)
    inputs = {"input_ids": batch.ids} | their_inputs(kind, parts, rows, batch.ids)
    with torch.no_grad():
        want = theirs(**florence_inputs(rows), decoder_input_ids=batch.ids) if kind == "florence" else theirs(**inputs)
    close(logits_of("run/adapter", kind), want.logits)
    assert (logits_of(root / kind, kind) - want.logits).abs().max() > 0.01
    assert not any("vision" in name for name in load_file("run/adapter/adapter_model.safetensors"))
    theirs.save_pretrained("theirs")
    close(logits_of("theirs", kind), want.logits)


def changed(before, after):
    old, new = (load(folder).family.model.state_dict() for folder in (before, after))
    moved = {name: (new[name][: len(t)] != t).reshape(len(t), -1).any(1) for name, t in old.items()}
    return {name: rows.nonzero()[:, 0].tolist() for name, rows in moved.items() if rows.any()}


@pytest.mark.parametrize("kind", ["otter", "otter-mpt", "fuyu"])
def test_only_the_answers_row_learns(kind, root, tune):
    perform(tune(kind, "model.train=answer_row", "train.weight_decay=0.5", "train.out=run"))
    parts = load("run")
    row, model = parts.chat.tokenizer.ids["<0x04>" if kind == "fuyu" else "<answer>"], parts.family.model
    assert changed(root / kind, "run/adapter") == {f"{model.table}.weight": [row], f"{model.head}.weight": [row]}
    assert Path("run/adapter/adapter_model.safetensors").stat().st_size < 2000


def test_new_tokens_get_rows_and_an_adapter_can_rest_on_another(root, tune):
    first = ["data.format=llama2", "lora.rank=2", "lora.targets=q_proj,lm_head,embed_tokens", "model.merge=false"]
    perform(tune("llama", *first, "train.out=one"))
    assert not Path("one/model").exists() and len(load("one").family.model.lm_head.weight) == 342
    perform(
        tune(
            "llama",
            "model.pretrained=one",
            "lora.rank=2",
            "model.added_tokens=red",
            "model.train=head",
            "train.out=two",
        )
    )
    close(logits_of("two/adapter", "llama"), logits_of("two/model", "llama"))
    assert load("two/adapter").metadata.format == "llama2" and len(changed("one", "two")) == 5
    Path("one/adapter/adapter_config.json").write_text(Path("two/adapter/adapter_config.json").read_text())
    with pytest.raises(ValueError, match="or on itself"):
        load("two/adapter")


def test_a_long_repetitive_answer_comes_back_whole(root, tune):
    answer = "red, red, red and one two three four five six seven eight nine ten; that is all"
    data = write_lines("c.jsonl", [chat("<LONG>", answer, str(root / "pictures/red.png"))])
    perform(tune("florence", f"data.path={data}", "train.steps=110", "train.batch_size=1", "train.out=run"))
    assert TextModel.from_pretrained("run").generate("<LONG>", root / "pictures/red.png") == [answer]


def test_a_step_with_nothing_to_score_is_no_nan(tune, run, refusal):
    data = write_lines("c.jsonl", [chat("é" * 99, "a"), chat("q", "a")])
    options = [f"data.path={data}", "train.batch_size=1", "train.log_every=1", "train.steps=4"]
    assert "c.jsonl, line 1: none of its answer" in run(
        "train", *tune("llama", *options, "data.max_length=40", "train.out=run")
    )
    assert sorted(logged("run", "skipped_share")) == [0, 0, 1, 1] and logged("run", "skipped_steps")[-1] == 0
    assert "raise data.max_length" in refusal("train", *tune("llama", *options, "data.max_length=4", "train.out=x"))


def test_a_tables_loss_is_the_mean_of_its_tasks_and_a_picture_is_encoded_once(root, tune, monkeypatch):
    rows = [
        {"image": str(root / f"pictures/{name}.png"), "Color": name, "Lighting": ["a"] * len(name)} for name in COLOURS
    ]
    table, encoded, see = write_lines("t.jsonl", rows), [], Florence.encode_media
    monkeypatch.setattr(
        Florence, "encode_media", lambda self, media: encoded.append(len(media.pixels)) or see(self, media)
    )
    perform(
        tune(
            "florence", f"data.path={table}", PROMPTS, "train.micro_batch_size=2", "train.log_every=1", "train.out=run"
        )
    )
    assert encoded == [2, 1] * 3
    theirs, parts, losses = (
        transformers.AutoModelForImageTextToText.from_pretrained(root / "florence"),
        load(root / "florence"),
        [],
    )
    for prompt, column in {"<C>": "Color", "<LIGHT>": "Lighting"}.items():
        media = [TextModel(parts)._asked("", row["image"], None)[0].turns[0].media for row in rows]
        answers = [row[column] if column == "Color" else ", ".join(row[column]) for row in rows]
        made = parts.chat.encode([Conversation([Turn(prompt, *both)]) for both in zip(answers, media, strict=True)])
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row.ids[1:]) for row in made], True, -100)
        losses.append(F.cross_entropy(theirs(**florence_inputs(made), labels=labels).logits.mT, labels).item())
        assert logged("run", f"loss_{column}")[0] == pytest.approx(losses[-1], abs=1e-4)
    assert logged("run")[0] == pytest.approx(sum(losses) / 2, abs=1e-4)


@pytest.mark.parametrize("kind", [pytest.param("florence", marks=pytest.mark.slow), "smolvlm"])
def test_labelling_a_picture_and_a_folder(kind, root, tune, run, refusal):
    shutil.copytree(root / "pictures", "p")
    Path("p/t.csv").write_text('image,Color,Lighting\nred.png,red,\ngreen.png,green,"a, b"\nblue.png,blue,a\n')
    options = ["data.path=p/t.csv", PROMPTS, "data.resolution=16", "train.steps=120", "train.lr=6e-3", EVERYTHING]
    run("train", *tune(kind, *options, "train.out=run"))
    green = {"image": "p/green.png", "Color": "green", "Lighting": "a, b"}
    assert json.loads(run("sample", "--model", "run", "--image", "p/green.png")) == green
    Path("p/broken.jpg").touch()
    run("sample", "--model", "run", "--image", "p", "--out", "labels.jsonl")
    lines = [json.loads(line) for line in Path("labels.jsonl").read_text().splitlines()]
    assert "error" in lines[1] and lines[2] == green and lines[3]["Lighting"] == "unspecified lighting"
    assert "must be a new file" in refusal("sample", "--model", "run", "--image", "p", "--out", "labels.jsonl")
    Path("p/other.csv").write_text("image,Color,Lighting\ngreen.png,green,a\n")
    run("eval", "--model", "run", "--data", "p/other.csv", "--out", "scores")
    scores = json.loads(Path("scores/metrics.json").read_text())["groups"]
    assert scores["Color"]["f1"] == 1 and [scores["Lighting"][key] for key in ("precision", "recall", "iou")] == [
        0.5,
        1,
        0.5,
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sample llama", "Give it a --prompt"),
        ("sample llama --prompt a --image pictures/red.png", "reads only text"),
        ("sample llama --prompt a --frames 3", "--frames has no use with a model that answers in text"),
        ("sample llama --prompt a --format chatm", "Did you mean chatml"),
        ("sample llama --prompt a --format chatml", "needs the token <|im_start|>"),
        ("sample llama --prompt a --beams 2 --temperature 1", "beam search"),
        ("sample llama --prompt a --temperature nan", "temperature"),
        (f"sample llama --prompt {'é' * 2000}", "must have 1 to 2047 tokens"),
        ("sample florence --prompt a", "one picture and one prompt"),
        ("sample florence --prompt <OD>cat --image pictures/red.png", "takes no other text"),
        (f"sample florence --prompt {'a' * 200} --image pictures/red.png", "only 143 fit"),
        ("sample otter --prompt a --image pictures/red.png --resolution 32", "takes only 16"),
        ("sample smolvlm --prompt a --image pictures/red.png --resolution 12", "multiple of 8"),
        ("sample smolvlm --prompt a --image missing.png", "missing.png"),
        ("eval llama", "--data is missing"),
        ("eval llama --data pictures/chat.jsonl", "chat.jsonl, line"),
        ("train llama model.train=vision", "nothing would train"),
        ("train llama model.train=answer_row", "marks no answer"),
        ("train florence lora.rank=2 lora.targets=o_proj", "match no layer"),
        ("train florence data.format=simple", "doesn't suit"),
        ("train otter data.random_resolutions=16,32", "is for Fuyu"),
    ],
    ids=lambda text: text[:50],
)
def test_mistakes_are_named(command, message, root, tune, refusal):
    Path("pictures").symlink_to(root / "pictures")
    name, kind, *words = command.split()
    assert message in refusal(name, *(tune(kind, *words) if name == "train" else ["--model", root / kind, *words]))


@pytest.mark.parametrize("kind", families("llama", "otter-mpt", "fuyu"))
def test_each_family_trains_and_answers_in_bfloat16(kind, root, tune):
    options = [*tune(kind, EVERYTHING, "lora.rank=2", "train.steps=1")]
    for precision in ("fp32", "bf16"):
        perform([*options, f"train.precision={precision}", f"train.out={precision}"])
    assert logged("bf16") != logged("fp32") == pytest.approx(logged("bf16"), rel=0.02)
    model, picture = TextModel.from_pretrained("bf16", dtype=torch.bfloat16), root / "pictures/red.png"
    assert all(model.generate(["a", "b c"], None if kind == "llama" else picture, max_tokens=9, beams=2))


@pytest.mark.parametrize("kind", FAMILIES)
def test_examples_can_be_sent_to_spawned_workers(kind, root):
    data = Conversations(ChatDataConfig(str(root / ("words" if kind == "llama" else "pictures") / "chat.jsonl")))
    examples = Examples(data, data.all, load(root / kind, new=()).chat, 999)
    batches = [source.load([0, 1], [None] * 2)[0] for source in (examples, pickle.loads(pickle.dumps(examples)))]
    torch.testing.assert_close(*batches)


def test_varying_lengths_stop_recompiling(tune, monkeypatch):
    graphs, compile_module = [], torch.nn.Module.compile
    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda self: compile_module(self, backend=lambda g, _: graphs.append(g) or g)
    )
    data = write_lines("c.jsonl", [chat("é" * n, "é" * (n % 5 + 1)) for n in range(1, 25)])
    torch._dynamo.reset()
    perform(
        tune("llama", f"data.path={data}", "train.compile=true", "train.batch_size=2", "train.steps=12", "train.out=r")
    )
    assert 1 <= len(graphs) <= 3


@pytest.mark.slow
def test_ranks_and_accumulation_train_as_one_process_does(root, tune, tmp_path):
    pictures = [str(root / f"pictures/{name}.png") for name in COLOURS]
    write_lines("a.jsonl", [chat(f"q{n}", "red " * (n % 3 + 1), pictures[n % 3]) for n in range(6)])
    write_lines("b.jsonl", [chat(f"{n}?" * (99 if n == 1 else 1), "blue") for n in range(8)])
    write_lines("t.jsonl", [{"image": pictures[n % 3], "Color": "r" * (n + 1), "Lighting": "a"} for n in range(6)])
    mixed = 'data.mixture=[{name="a", path="a.jsonl"}, {name="b", path="b.jsonl"}]'
    short = [*SHORT, "train.steps=3", "train.lr=1e-3", "data.holdout=0.4", "data.max_length=90"]
    short.append("train.validate_every=2")  # so that a step follows a pass with no backward
    recipes = {
        "otter": tune("otter-mpt", *short, mixed, EVERYTHING, "train.decay_only=gated_cross_attn"),
        "idefics": tune("idefics", *short, mixed, "lora.rank=2", "model.train=connector"),
        "fuyu": tune("fuyu", *short, mixed, "data.random_resolutions=10,20"),
        "florence": tune("florence", *short, "data.path=t.jsonl", PROMPTS, "lora.rank=2", "model.train=connector"),
    }
    modes = {"ddp": ["train.micro_batch_size=2"], "fsdp": ["train.parallel=fsdp", "train.micro_batch_size=1"]}
    modes["fsdp"].append("train.gradient_checkpointing=true")
    jobs = [
        ([*recipe, *flags, f"train.out={n}-{mode}"],) for n, recipe in recipes.items() for mode, flags in modes.items()
    ]
    again = [*recipes["idefics"], *modes["fsdp"], "train.out=resumed"]
    on_ranks(2, [*jobs, (again, 2), ([*again, "--resume"],)], tmp_path)
    assert_same_run("resumed", "idefics-fsdp")
    for name, recipe in recipes.items():
        perform([*recipe, f"train.out={name}"])
        for mode in modes:
            assert_same_run(f"{name}-{mode}", name, 5e-5)
            for key in ("val_loss", "loss_Color" if name == "florence" else "loss_b"):
                assert logged(f"{name}-{mode}", key)[-1] - logged(name, key)[-1] == pytest.approx(0, abs=1e-4)


WATCHED = """
import re, sys, threading, time
from pathlib import Path
import nanovwm.api, nanovwm.text.task, torch._dynamo
from nanovwm.cli.main import main
from nanovwm.formats import weights

def private():
    return int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

def watch():
    while True:
        seen.append(private())
        time.sleep(0.002)

seen, weights.SHARD_VALUES = [private()], 5_000_000
threading.Thread(target=watch, daemon=True).start()
assert main("train") == 0
print("grew", max(seen) - seen[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_under_fsdp_no_rank_holds_the_whole_model(tune, tmp_path, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 32, "num_attention_heads": 4}
    theirs = write_family("llama", Path("m"), **sizes).bfloat16()
    for file in Path("m").glob("model*"):
        file.unlink()
    theirs.save_pretrained("m", max_shard_size="100MB")
    Path("watched.py").write_text(WATCHED)
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1000000")  # so that what is freed leaves the count
    options = ["model.pretrained=m", "lora.rank=2", "lora.targets=v_proj", "data.holdout=0.4", "train.parallel=fsdp"]
    said = torchrun(4, "watched.py", *tune("llama", *options, "train.steps=1", "train.out=run"), cwd=tmp_path)
    grown, whole = [float(word) for word in said.replace("grew", " ").split()], theirs.num_parameters() * 4 / 1e6
    assert len(grown) == 4 and max(grown) < 0.6 * whole and logged("run", "val_loss")[-1]
    close(logits_of("run/model", "llama"), logits_of("run/adapter", "llama"))


def test_a_large_model_is_written_in_shards(root, tune, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_VALUES", 12_000)
    perform(tune("llama", "train.out=run"))
    assert len(list(Path("run/model").glob("model-*.safetensors"))) > 2
    batch, _ = batch_of(load("run"), "llama")
    close(logits_of("run", "llama"), transformers.AutoModelForCausalLM.from_pretrained("run/model")(batch.ids).logits)


@pytest.mark.parametrize(
    ("recipe", "kind", "data"),
    [
        ("instruct", "llama", ["data.path=ROOT/words/chat.jsonl"]),
        ("otter", "otter", ["data.path=ROOT/pictures/chat.jsonl"]),
        (
            "otterhd",
            "fuyu",
            ["data.path=ROOT/pictures/chat.jsonl", "data.random_resolutions=10,20", "data.resolution=20"],
        ),
        ("pushing-questions", "smolvlm", ["data.resolution=16"]),
        ("shot-categorizer", "florence", ["data.path=shots"]),
        ("shots", None, []),
    ],
)
def test_each_recipe_trains_at_a_small_size(recipe, kind, data, root):
    small = ["train.steps=1", "train.batch_size=2", "train.workers=0", "data.val_examples=1"]
    small += [f"model.pretrained={root / kind}"] if kind else []
    perform(["--config", recipe, *small, *(word.replace("ROOT", str(root)) for word in data)])
    assert logged(f"runs/{recipe}")[0] > 0 and load(f"runs/{recipe}").metadata.split.fingerprint


@pytest.mark.slow
def test_a_new_florence_learns_four_columns_across_a_resume(run):
    perform(["--config", "shots"], stop_at=100)
    perform(["--config", "shots", "--resume"])
    run("eval", "--model", "runs/shots", "--data", "shots")
    groups = json.loads(Path("runs/eval/metrics.json").read_text())["groups"]
    assert len(groups) == 4 and min(scores["f1"] for scores in groups.values()) >= 0.9
