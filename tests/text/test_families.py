"""Each family's logits and generation, against transformers and against Otter's recorded outputs."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import load_file, save_file

from nanovwm import TextModel
from nanovwm.fast import layers
from nanovwm.formats.tokenizer import read_tokenizer
from nanovwm.formats.weights import read_weights
from nanovwm.messages import InputError
from nanovwm.text import generation
from nanovwm.text.chat import padded
from nanovwm.text.families import Files, florence
from nanovwm.text.metrics import answer_losses
from nanovwm.text.network import Media
from recorded import CASES, weight
from tiny_chats import batch_of, close, conversations, florence_inputs, their_inputs
from tiny_families import FAMILIES, from_hub, load, noise, shaken, write_family
from tiny_runs import ROOT

pytestmark = pytest.mark.usefixtures("no_grad")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def labels_of(rows):
    return padded([[n if scored else -100 for n, scored in zip(r.ids, r.scored, strict=True)] for r in rows], -100)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("llama", {"head_dim": 16, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
        ("smolvlm", {}),
        ("fuyu", {}),
        ("idefics", {}),
        (
            "idefics",
            {"use_resampler": False, "qk_layer_norms": False, "alpha_type": "vector", "cross_layer_interval": 1},
        ),
    ],
)
def test_logits_and_loss_equal_transformers(kind, options):
    theirs, parts = write_family(kind, Path("m"), **options), load("m")
    batch, rows = batch_of(parts, kind)
    if kind == "idefics":  # a text ends, and what follows no longer sees its picture
        batch.ids[1, 12] = 2
    want = theirs(input_ids=batch.ids, **their_inputs(kind, parts, rows, batch.ids)).logits
    close(parts.family.model(batch.ids, batch.media), want)
    loss = F.cross_entropy(want[:, :-1].mT, labels_of(rows)[:, 1:])
    close(answer_losses(parts.family.model, batch, [])["loss"], loss)


def test_a_published_llama_config_and_pickled_shards_load():
    theirs = write_family("llama", Path("m"), rope_parameters=LLAMA3 | {"original_max_position_embeddings": 64})
    config, index = (
        json.loads(Path("m", name).read_text()) for name in ("config.json", "model.safetensors.index.json")
    )
    config["rope_scaling"] = config.pop("rope_parameters")
    Path("m/config.json").write_text(json.dumps(config | {"rope_theta": config["rope_scaling"].pop("rope_theta")}))
    for shard in list(Path("m").glob("*.safetensors")):
        torch.save({name: tensor.half() for name, tensor in load_file(shard).items()}, shard.with_suffix(".bin"))
        shard.unlink()
    Path("m/model.safetensors.index.json").unlink()
    Path("m/pytorch_model.bin.index.json").write_text(json.dumps(index).replace(".safetensors", ".bin"))
    ids = torch.randint(300, (2, 40))
    for parameter in theirs.parameters():
        parameter.copy_(parameter.half())
    close(load("m").family.model(ids, None), theirs(ids).logits)


def test_otter_equals_its_recorded_outputs():
    shapes, want = (
        json.loads((CASES / "otter-tiny/tensors.json").read_text()),
        load_file(CASES / "otter-tiny/expected.safetensors"),
    )
    Path("m").mkdir()
    save_arrays({name: weight(name, shape) for name, shape in shapes.items()}, "m/model.safetensors")
    shutil.copy(CASES / "otter-tiny/config.json", "m")
    with pytest.raises(InputError, match="needs a tokenizer"):
        load("m")
    words = {"added_tokens": [], "model": {"vocab": {chr(65 + n): n for n in range(60)}, "merges": []}}
    Path("m/tokenizer.json").write_text(json.dumps(words))
    parts = load("m")
    assert [parts.chat.tokenizer.ids[t] for t in ("<|endofchunk|>", "<image>", "<answer>", "<PAD>")] == [60, 61, 62, 63]
    model, real = parts.family.model, want["attention_mask"].bool()
    media = Media(want["vision_x"].flatten(0, 2), torch.arange(4)[:, None], torch.arange(4).view(2, 2), None)
    close(model.encode_media(media)[0][:, :4], want["perceiver_first_latents"].flatten(0, 1))
    close((logits := model(want["input_ids"], media))[real], want["logits"][real])
    close(F.cross_entropy(logits[:, :-1].mT, want["labels"][:, 1:]), want["loss"])


def test_otter_with_shut_gates_is_transformers_mpt():
    write_family("otter-mpt", Path("m"))
    tensors = load_file("m/model.safetensors")
    size = len(tensors["lang_encoder.transformer.wte.weight"])
    theirs = shaken(
        transformers.MptForCausalLM(transformers.MptConfig(d_model=48, n_layers=2, n_heads=6, vocab_size=size))
    )
    for name, tensor in theirs.transformer.state_dict().items():
        tensors["lang_encoder.transformer." + re.sub(r"(blocks\.\d)", r"\1.decoder_layer", name)] = tensor
    save_file({name: t * (not name.endswith("_gate")) for name, t in tensors.items()}, "m/model.safetensors")
    batch, _ = batch_of(parts := load("m"), "otter")
    close(parts.family.model(batch.ids, batch.media), theirs(batch.ids).logits)


def test_flamingo_in_training_looks_ahead_in_about_half_of_its_passes():
    write_family("flamingo", Path("m"))
    batch, _ = batch_of(parts := load("m"), "flamingo")
    model, plain = parts.family.model, parts.family.model(batch.ids, batch.media)
    model.otter = replace(model.otter, use_media_placement_augmentation=True)
    assert torch.equal(model(batch.ids, batch.media), plain)
    assert 10 < sum(torch.equal(model.train()(batch.ids, batch.media), plain) for _ in range(40)) < 30


@pytest.mark.parametrize("kind", FAMILIES)
def test_cached_left_padded_generation_equals_each_row_uncached(kind):
    write_family(kind, Path("m"))
    parts = load("m")
    model, rows = parts.family.model, parts.chat.encode(conversations(kind, answered=False))
    reader = generation.DecodeState(model, [row.ids for row in rows], model.encode_media(parts.chat.media(rows)), 5)
    steps, padding = [], [reader.ids.shape[1] - len(row.ids) for row in rows]
    for _ in range(5):
        steps.append(reader.logits())
        reader.append(parts.rules.apply(steps[-1], reader.ids, 1).argmax(1))
    for number, row in enumerate(rows):
        alone = model(reader.ids[None, number, padding[number] : -1], parts.chat.media([row]))
        close(torch.stack(steps, 1)[number], alone[0, -5:])
    if kind != "llama":  # and the picture mattered
        blind = (media := parts.chat.media(rows[:1]))._replace(pixels=media.pixels * 0)
        assert (model(reader.ids[None, 0, padding[0] : -1], blind)[0, -1] - steps[-1][0]).abs().max() > 1e-3


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_beam_search_is_the_same_alone_and_in_a_batch(kind):
    write_family(kind, Path("m"))
    model, prompts = TextModel.from_pretrained("m"), ["hi", "what is this picture?"]
    images = [None, None] if kind == "llama" else [noise(0), noise(1, 30, 9)]
    alone = [model.generate(*asked, beams=3, max_tokens=6)[0] for asked in zip(prompts, images, strict=True)]
    assert model.generate(prompts, images, beams=3, max_tokens=6) == alone != ["", ""]


def test_llamas_beams_and_draws():
    theirs, parts = write_family("llama", Path("m")), load("m")
    ids, rules = (
        torch.randint(3, 300, (3, 6)),
        generation.GenerationConfig(12, (2, 50, 51, 52), num_beams=4, length_penalty=0.7),
    )
    got = generation.beam_search(generation.DecodeState(parts.family.model, ids.tolist(), None, 12), rules)
    options = {"max_new_tokens": 12, "eos_token_id": [2, 50, 51, 52], "num_beams": 4, "length_penalty": 0.7}
    assert got == [theirs.generate(row[None], **options)[0, 6:].tolist() for row in ids]

    model, hot = TextModel.from_pretrained("m"), {"temperature": 1.0, "max_tokens": 12}
    drawn = model.generate(["hi", "what is this?", "hi"], seed=[1, 2, 3], **hot)
    assert drawn[0] != drawn[2] and model.generate("what is this?", seed=[2], **hot) == drawn[1:2]
    for seed in range(20):  # random bytes, so that characters span tokens, and some never end
        assert "".join(model.stream("hi", seed=seed, **hot)) == model.generate("hi", seed=seed, **hot)[0]


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_the_packed_model_gives_the_plain_ones_logits(precision, monkeypatch):
    monkeypatch.setattr("nanovwm.fast.language.PACKED_FROM_WIDTH", 0)
    write_family("llama", Path("unused")).to(precision).save_pretrained("m")
    shutil.copy("unused/tokenizer.model", "m")
    fast, plain = (TextModel.from_pretrained("m", tuned=tuned)._parts.family.model for tuned in (True, False))
    halved = precision == torch.bfloat16 and layers.can_halve(torch.ones(1, 1))
    assert (
        type(fast.lm_head)
        is type(fast.model.layers[0].layers[0])
        is (layers.HalfLinear if halved else layers.PackedLinear)
    )
    close(fast(ids := torch.randint(300, (2, 9)), None), plain(ids, None))


def as_microsofts(folder):
    """Rewrite a Florence-2 folder with the older names, going by the table of them and not by our own patterns."""
    tensors, config = {}, json.loads((folder / "config.json").read_text())
    for name, tensor in read_weights(folder, "model")[0].items():
        name = name.replace("model.language_model.", "language_model.model.").replace(
            "model.vision_tower", "vision_tower"
        )
        name = name.removeprefix("model.multi_modal_projector.").replace("image_position_embed", "image_pos_embed")
        if name.startswith("vision_tower"):
            attention = "window_attn" if "spatial" in name else "channel_attn"
            for new, old in {".conv.": ".proj.", "_attn.": "_attn.fn.", "ffn.": "ffn.fn.net."}.items():
                name = name.replace(new, old)
            name = name.replace("norm1", f"{attention}.norm").replace("norm2", "ffn.norm")
            name = re.sub(r"(conv[12])", r"\1.fn.dw", name)
        tensors |= {"image_projection": tensor.T.contiguous()} if name == "image_projection.weight" else {name: tensor}
    tensors["language_model.final_logits_bias"] = torch.zeros(1, config["text_config"]["vocab_size"])
    for name in ("lm_head", "model.encoder.embed_tokens"):
        tensors[f"language_model.{name}.weight"] = tensors["language_model.model.shared.weight"]
    assert "vision_tower.blocks.1.0.channel_block.ffn.fn.net.fc1.bias" in tensors
    torch.save(tensors, folder / "pytorch_model.bin")
    for file in [*folder.glob("model*"), folder / "generation_config.json"]:
        file.unlink()
    vision = config["vision_config"]
    vision |= {"dim_embed": vision.pop("embed_dim")}
    vision |= {"image_pos_embed": {"max_pos_embeddings": vision.pop("max_position_embeddings")}}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("naming", ["native", "microsoft"])
def test_florence_equals_transformers(naming):
    theirs = write_family("florence", Path("m"))
    if naming == "microsoft":
        as_microsofts(Path("m"))
    batch, rows = batch_of(parts := load("m"), "florence")
    model, inputs, labels = parts.family.model, florence_inputs(rows), labels_of(rows)[:, 1:].contiguous()
    assert len(batch.pixels) == 2 and labels[1].tolist()[:8] == [0, *rows[1].ids[2:-1], 2, -100]
    want = theirs(**inputs, labels=labels).logits
    close(model(batch.ids, batch.media)[:, :-1][labels >= 0], want[labels >= 0])
    close(answer_losses(model, batch, [])["loss"], F.cross_entropy(want.mT, labels))

    lengths, settings = set(), [(1, False, 3), (3, False, 3), (3, True, 3), (4, False, 0), (2, True, 1)]
    for beams, early, gram in settings * 6:
        for twin in (model, theirs):  # each search is a little likelier to end than the last
            twin.model.language_model.decoder.layers[-1].final_layer_norm.bias += twin.lm_head.weight[2] * 0.15
        options = {"num_beams": beams, "early_stopping": early, "no_repeat_ngram_size": gram, "max_new_tokens": 14}
        options |= {"forced_bos_token_id": 0, "forced_eos_token_id": 2}
        rules = replace(parts.rules, **options)
        reader = generation.DecodeState(model, batch.ids[:, :1].tolist(), model.encode_media(batch.media), 14)
        greedy = generation.tokens(reader, rules, lambda: None, 0, None)
        got = generation.beam_search(reader, rules) if beams > 1 else list(greedy)[-1]
        wanted = theirs.generate(**inputs, **options, pad_token_id=1)
        assert got == [row[1 : row.index(2, 1) + 1] for row in wanted.tolist()]
        lengths.update(map(len, got))
    assert len(lengths) > 2


@pytest.mark.parametrize(
    ("layout", "settings", "want"),
    [
        ("native", "as saved", (1, 0, None)),
        ("native", "{}", (1, 0, None)),
        ("native", '{"num_beams": 2}', (2, 0, None)),
        ("native", None, (3, 3, 0)),
        ("microsoft", None, (3, 3, 0)),
        ("microsoft", '{"num_beams": 2}', (2, 3, 0)),
    ],
)
def test_microsofts_generation_settings_are_for_its_layout_or_a_folder_with_none(layout, settings, want):
    write_family("florence", Path("m"))
    if layout == "microsoft":
        as_microsofts(Path("m"))
    if settings is None:
        Path("m/generation_config.json").unlink(missing_ok=True)
    elif settings != "as saved":
        Path("m/generation_config.json").write_text(settings)
    rules = load("m").rules
    assert (rules.num_beams, rules.no_repeat_ngram_size, rules.forced_bos_token_id) == want


def test_a_florence_that_transformers_saved_answers_as_it_does_there():
    write_family("florence", Path("m"))
    theirs = transformers.AutoModelForImageTextToText.from_pretrained("m")
    model = TextModel.from_pretrained("m")
    chat = model._parts.chat
    inputs = florence_inputs(chat.encode(model._asked("<C>", noise(0), None)))
    want = theirs.generate(**inputs, max_new_tokens=12)[0].tolist()
    assert model.generate("<C>", noise(0), max_tokens=12) == [chat.tokenizer.decode(want, special=False).strip()]


def test_florences_prompts_on_barts_real_tokenizer():
    bart = from_hub("facebook/bart-large-cnn")
    write_family("florence", Path("m"))
    config = json.loads(Path("m/config.json").read_text())
    config["text_config"]["vocab_size"] = 51289
    florence.read(files := Files(config, {}, read_tokenizer(bart)), 0)
    ours, oracle = files.tokenizer, transformers.AutoTokenizer.from_pretrained(bart)
    assert [ours.ids[t] for t in ("<od>", "<loc_0>", "<cap>", "<sep>", "<and>")] == [50265, 50269, 51269, 51279, 51288]
    oracle.add_tokens(florence.TOKENS)
    oracle.image_token, oracle.image_token_id = "<mask>", 50264
    processor = transformers.Florence2Processor(transformers.CLIPImageProcessor(image_seq_length=1), oracle)
    prompts = [tag + " a cat<loc_5><loc_999>" * ("{}" in text) for tag, text in florence.TASKS.items()] + ["<COLOR>"]
    for prompt, sentence in zip(prompts, processor._construct_prompts(prompts), strict=True):
        ids = ours.encode(florence.expand_task_tag(prompt), special=False)
        assert ids == oracle.encode(sentence, add_special_tokens=False) and ours.decode(ids, special=False) == sentence
    assert len(florence.TASKS) == len(processor.task_prompts_with_input | processor.task_prompts_without_inputs)


@pytest.mark.parametrize("size", [(20, 28), (75, 31), (9, 140), (33, 33)])
def test_pictures_are_prepared_as_transformers_does(size, tmp_path):
    picture, t = Image.fromarray(noise(0, *size)), transformers

    def shown(kind):
        write_family(kind, tmp_path / kind)
        return load(tmp_path / kind).chat.preprocess([[picture]], None)[1][0]

    tiles = t.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    close(shown("smolvlm"), tiles([[picture]], return_tensors="pt").pixel_values[0])
    square = t.CLIPImageProcessor(size={"height": 32, "width": 32}, do_center_crop=False, **florence.IMAGENET)
    close(shown("florence"), square(picture, return_tensors="pt").pixel_values)
    clip = t.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    torch.testing.assert_close(shown("otter"), clip(picture, return_tensors="pt").pixel_values, atol=0.02, rtol=0)
    patches = t.FuyuImageProcessor(patch_size={"height": 10, "width": 10}, size={"height": 1080, "width": 1920})
    whole = torch.as_tensor(patches(picture).images[0][0])[
        None, :, : size[0] + -size[0] % 10, : size[1] + -size[1] % 10
    ]
    close(shown("fuyu"), torch.as_tensor(patches.patchify_image(whole.numpy())).view(-1, 300))


def test_smollm2_answers_as_transformers_does():
    folder = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    prompts, words = (
        ["Name three colours.", "What is 2 + 2? Réponds."],
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    theirs, want = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for prompt in prompts:
        inputs = words.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = theirs.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        want.append(words.decode(ids, skip_special_tokens=True).strip())
    assert TextModel.from_pretrained(folder).generate(prompts, max_tokens=20) == want


@pytest.mark.slow
@pytest.mark.parametrize("resolution", [256, None])
def test_smolvlm_answers_as_transformers_does(resolution):
    folder = from_hub("HuggingFaceTB/SmolVLM-256M-Instruct", "model.safetensors")
    picture, prompt, edge = Image.open(ROOT / "docs/shapes.png").convert("RGB"), "Describe it.", {"longest_edge": 256}
    small = {"size": edge, "max_image_size": edge, "do_image_splitting": False, "image_seq_len": 16}
    processor = transformers.AutoProcessor.from_pretrained(folder, **small if resolution else {})
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ids = theirs.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    ours = TextModel.from_pretrained(folder, resolution=resolution)
    (row,) = ours._parts.chat.encode(ours._asked(prompt, picture, None))
    assert row.ids == inputs["input_ids"][0].tolist()
    assert ours.generate(prompt, picture, max_tokens=20) == [processor.decode(ids, skip_special_tokens=True).strip()]
