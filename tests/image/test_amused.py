"""aMUSEd against diffusers and transformers, and through train.py and sample.py."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from diffusers.loaders import AmusedLoraLoaderMixin
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import forms
from nanovwm import ImageModel
from nanovwm.arguments import seeded_rngs
from nanovwm.data import shapes
from nanovwm.formats.schema import build
from nanovwm.image import amused
from nanovwm.image.data import ImageDataConfig, Images
from nanovwm.image.tasks.amused import Config, Task
from nanovwm.messages import InputError
from nanovwm.training.recipe import read_settings
from tiny_amused import tiny_pipeline, with_our_draws
from tiny_runs import SHORT, assert_same_run, logged, on_ranks, perform, weights

CLOSE = {"atol": 1e-4, "rtol": 0}
PROMPTS = ["a red circle!", "the blue square and all these other things, cut short"]


@pytest.fixture(scope="module", params=[False, True], ids=["256", "512"])
def both(request, tmp_path_factory):
    """A pipeline of diffusers', and the folder that it saved."""
    pipeline, folder = tiny_pipeline(request.param), tmp_path_factory.mktemp("amused")
    pipeline.save_pretrained(folder)
    return pipeline, folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("amused")
    tiny_pipeline(False).save_pretrained(folder)
    return folder


@pytest.fixture
def tuning(folder):
    """The arguments of a short run on three pictures."""
    Path("pictures").mkdir()
    for number in range(3):
        pixels, prompt = shapes.picture(number, 24)
        Image.fromarray(pixels[:, : 24 - 3 * number]).save(f"pictures/{prompt}.png")
    return ["--config", "amused", f"model.pretrained={folder}", "data.path=pictures", *SHORT, "train.lr=1e-2"]


@torch.no_grad()
def their_logits(pipeline, codes, prompts, micro):
    ids = pipeline.tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt").input_ids
    text = pipeline.text_encoder(ids, output_hidden_states=True)
    return pipeline.transformer(codes, text.hidden_states[-2], text.text_embeds, micro).movedim(1, 3), text


@torch.no_grad()
def assert_same_model(parts, pipeline):
    codes, micro = torch.randint(40, (2, 8, 6)), torch.tensor([[512, 300, 7, 0, 6.0], [16, 16, 0, 0, 6]])
    want, text = their_logits(pipeline, codes, PROMPTS, micro)
    hidden, pooled = parts.text_encoder(parts.prompts(PROMPTS))
    assert_close((hidden, pooled), (text.hidden_states[-2], text.text_embeds), **CLOSE)
    condition = parts.transformer.condition(hidden, pooled, micro, reuse=True)
    for _ in range(2):  # the second pass takes the text's keys from the first
        assert_close(parts.transformer(codes, condition), want, **CLOSE)


@torch.no_grad()
def test_every_part_matches(both):
    pipeline, parts, pixels = both[0], amused.load(both[1]), torch.rand(2, 3, 16, 12)
    assert_same_model(parts, pipeline)
    decoded, quantized = parts.vqvae(pixels)
    assert torch.equal(quantized.codes.flatten(), pipeline.vqvae.quantize(pipeline.vqvae.encode(pixels).latents)[2][2])
    assert_close(decoded, pipeline.vqvae(pixels).sample, **CLOSE)


@pytest.mark.parametrize("chunk", [1, 2])
def test_the_training_loss_matches(both, tuning, chunk):
    options = [f"model.pretrained={both[1]}", "data.path=pictures", f"model.vq_batch_size={chunk}"]
    table = read_settings("amused", options)
    del table["task"]
    task = Task(build(Config, table), torch.device("cpu"))
    batch, count = task.examples.load([0, 1, 2], [np.random.default_rng(n) for n in range(3)])
    vqvae = both[0].vqvae
    codes = vqvae.quantize(vqvae.encode(batch.pixels).latents)[2][2].view(3, 8, 8)
    logits, _ = their_logits(both[0], codes.masked_fill(batch.hidden, 39), task.examples.images.prompts, batch.micro)
    want = torch.nn.functional.cross_entropy(logits[batch.hidden], codes[batch.hidden])
    assert_close(task.losses(task.model, batch)["loss"], want, **CLOSE)
    assert count == batch.hidden.sum() and batch.micro[1, :2].tolist() == [21, 24]


@pytest.mark.parametrize("mode", ["text", "unguided", "image", "inpaint"])
def test_the_three_pipelines_give_the_same_pictures(both, mode, monkeypatch):
    ours, theirs, image = {}, {}, torch.rand(3, 16, 16)
    kind = {"image": "AmusedImg2ImgPipeline", "inpaint": "AmusedInpaintPipeline"}.get(mode, "AmusedPipeline")
    pipeline = getattr(diffusers, kind)(**both[0].components | {"scheduler": diffusers.AmusedScheduler(39)})
    uniform = torch.from_numpy(np.stack([stream.random((8, 2, 64), np.float32) for stream in seeded_rngs(3, 1)], 2))
    if mode == "unguided":
        ours, theirs = {"guidance": 1}, {"guidance_scale": 1}
    elif mode == "image":
        ours, theirs = {"image": image, "strength": 0.6}, {"image": image[None], "strength": 0.6}
    elif mode == "inpaint":
        mask = torch.zeros(16, 16)
        mask[4:, :10] = 1
        ours, theirs = {"image": image, "mask": mask}, {"image": image[None], "mask_image": mask[None, None]}
    got = ImageModel.from_pretrained(both[1]).generate(PROMPTS[0], negative_prompt="blue", steps=7, seed=3, **ours)
    with_our_draws(monkeypatch, uniform, first_pass=3 * (mode == "image"))
    monkeypatch.setattr(torch, "rand", lambda shape, **_: uniform[-1, 0].view(shape))
    want = pipeline(PROMPTS[0], negative_prompt="blue", num_inference_steps=7, output_type="pt", **theirs).images
    assert_close(got, want, **CLOSE)


def test_a_picture_depends_only_on_its_own_seed(folder):
    model = ImageModel.from_pretrained(folder)
    together = model.generate(PROMPTS, seed=[5, 6], size=(8, 12))
    assert_close(model.generate(PROMPTS[1], seed=6, size=(8, 12)), together[1:], **CLOSE)
    assert not torch.allclose(*model.generate(PROMPTS[:1] * 2))


def test_half_precision_pickled_and_sharded_files_load_and_misfits_are_named(folder):
    copy = Path(shutil.copytree(folder, "copy"))
    file = copy / "transformer/diffusion_pytorch_model.safetensors"
    tensors = load_file(file)
    save_file({name: t.half() for name, t in tensors.items()}, file.with_suffix(".fp16.safetensors"))
    file.unlink()
    file = copy / "text_encoder/model.safetensors"
    torch.save(load_file(file), file.with_name("pytorch_model.bin"))
    file.unlink()
    vqvae = diffusers.VQModel.from_pretrained(folder / "vqvae")
    shutil.rmtree(copy / "vqvae")
    vqvae.save_pretrained(copy / "vqvae", max_shard_size="30KB")
    assert_close(amused.load_vq(copy).state_dict(), vqvae.state_dict())
    assert_close(amused.load(copy).transformer.state_dict(), tensors, atol=3e-3, rtol=0)
    (copy / "scheduler/scheduler_config.json").write_text('{"mask_token_id": 7}')
    with pytest.raises(InputError, match="mask_token_id is 7"):
        amused.load(copy)
    next(copy.glob("vqvae/*.index.json")).write_text('{"weight_map": {"x": "../text_encoder/pytorch_model.bin"}}')
    with pytest.raises(InputError, match="only files beside it"):
        amused.load(copy)


TUNINGS = {
    "full": ([], {"transformer"}),
    "text encoder": (["model.train_text_encoder=true", "train.ema_decay=0.9"], {"transformer", "text_encoder"}),
    "lora": (["lora.rank=2", "train.gradient_checkpointing=true"], {"transformer"}),
    "both loras": (["lora.rank=2", "text_lora.rank=3", "text_lora.alpha=5"], {"transformer", "text_encoder"}),
}
SLOW_TUNINGS = [pytest.param(name, marks=pytest.mark.slow) for name in ("full", "lora")]


@pytest.mark.parametrize("name", [*SLOW_TUNINGS, "text encoder", "both loras"])
def test_a_tuned_model_resumes_and_loads_in_diffusers(folder, tuning, name):
    options, trained = TUNINGS[name]
    recipe = [*tuning, *options, "loss.condition_dropout=0.3", "model.dropout=0.1"]
    perform([*recipe, "train.out=run"])
    perform([*recipe, "train.out=parts"], stop_at=3)
    perform([*recipe, "train.out=parts", "--resume"])
    assert_same_run("parts", "run")
    before = {
        f"{file.parent.name}/{k}": t for file in folder.glob("*/*.safetensors") for k, t in load_file(file).items()
    }
    changed = {key for key, tensor in weights("run").items() if not torch.equal(tensor, before[key])}
    assert {key.split("/")[0] for key in changed} == trained
    assert Image.open("run/samples/step-000006.png").width > 3 * 128 and Path("run/preview.png").exists()

    parts = amused.load(Path("run/model"))
    assert_same_model(parts, diffusers.AmusedPipeline.from_pretrained("run/model"))
    assert Path("run/adapter").exists() == ("lora" in name)
    if "lora" in name:
        assert all(key.endswith(("to_q", "to_k", "to_v", "_proj"), 0, -len(".weight")) for key in changed)
        pipeline, stored = diffusers.AmusedPipeline.from_pretrained(folder), load_file(f"run/adapter/{amused.ADAPTER}")
        pipeline.transformer.load_lora_adapter("run/adapter", weight_name=amused.ADAPTER)
        AmusedLoraLoaderMixin.load_lora_into_text_encoder(stored, None, pipeline.text_encoder)
        assert_same_model(parts, pipeline)
        assert_same_model(amused.load(Path("run/adapter")), pipeline)


def test_an_adapter_that_diffusers_saved_loads(folder):
    pipeline = diffusers.AmusedPipeline.from_pretrained(folder)
    pipeline.transformer.add_adapter(
        peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q"], init_lora_weights=False)
    )
    layers = {f"transformer.{k}": t for k, t in peft.get_peft_model_state_dict(pipeline.transformer).items()}
    said = {"transformer.r": 2, "transformer.lora_alpha": 6}
    AmusedLoraLoaderMixin.write_lora_layers(layers, "lora", True, None, None, True, lora_adapter_metadata=said)
    assert_same_model(ImageModel.from_pretrained(folder, adapter="lora")._parts, pipeline)
    with pytest.raises(InputError, match="is an adapter"):
        ImageModel.from_pretrained("lora")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_and_accumulation_train_as_one_process_does(tuning, parallel, tmp_path):
    recipe = [*tuning, "model.train_text_encoder=true", "train.lr=1e-3"]
    perform([*recipe, "train.out=one"])
    on_ranks(2, [[[*recipe, "train.out=two", "train.micro_batch_size=2", f"train.parallel={parallel}"]]], tmp_path)
    assert_same_run("two", "one", 1e-4)


@pytest.mark.parametrize("rate", [0, 0.25, 1])
def test_condition_dropout_empties_that_share_of_the_prompts(tuning, rate):
    table = read_settings("amused", [*tuning[2:4], f"loss.condition_dropout={rate}", "loss.min_masking_rate=0.5"])
    del table["task"]
    examples = Task(build(Config, table), torch.device("cpu")).examples
    batch, _ = examples.load([0] * 200, [np.random.default_rng(n) for n in range(200)])
    assert (batch.ids == examples.encode([""])).all(1).float().mean() == pytest.approx(rate, abs=0.08 * (0 < rate < 1))
    assert batch.hidden.sum((1, 2)).min() == 32


@pytest.mark.parametrize("form", ["folder", "one", "t.csv", "t.jsonl", "t.parquet", "hub folder"])
def test_every_form_of_data_reads_the_same(form):
    pixels, prompt = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8), 'café, "hot"'
    Path("d").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    file = Path("d", f"{prompt}.png")
    Image.fromarray(np.rot90(pixels)).save(file, exif=exif)
    Path("t.csv").write_text('Image;Text\n"d/café, ""hot"".png";"café, ""hot"""\n', "utf-16")
    Path("t.jsonl").write_text(json.dumps({"file_name": str(file), "text": prompt}) + "\n\n")
    Path("hub folder/data").mkdir(parents=True)
    for path, text in {"t": prompt, "hub folder/data/train-0": prompt, "hub folder/data/test-0": "no"}.items():
        pq.write_table(pa.table({"image": [forms.png(pixels)], "text": [text]}), f"{path}.parquet")
    images = Images(ImageDataConfig({"folder": "d", "one": str(file)}.get(form, form), prompt_prefix="a "), 8)
    square, text, (width, height, top, left) = images.load(0, np.random.default_rng(0))
    assert (len(images), text, width, height, top) == (1, f"a {prompt}", 12, 8, 0) and left > 0
    assert np.array_equal((square * 255).round().movedim(0, 2), pixels[:, left : left + 8])


def test_bad_data_is_named(tuning, run, refusal):
    Path("pictures/broken.png").write_bytes(b"\x89PNG")
    assert "broken.png is not a readable picture" in run("train", *tuning)
    Path("t.csv").write_text("image,caption\npictures/red circle.png,red\n")
    assert "Its columns are: image, caption" in refusal("train", *tuning, "data.path=t.csv", "train.out=x")


def test_sample_makes_edits_and_inpaints_pictures(folder, run, refusal):
    command = ["sample", "--model", folder, "--prompt", "red"]
    run(*command, "--samples", 2, "--size", 24, 16, "--negative-prompt", "blue", "--guidance", 3, "--steps", 4)
    assert Image.open("image-2.png").size == (24, 16)
    Image.fromarray(np.uint8(np.tri(30) * 255)).save("mask.png")
    for name, flags in {"edit": ["--strength", 0.4], "inpaint": ["--mask", "mask.png"]}.items():
        run(*command, "--image", "image-1.png", *flags, "--out", f"new/{name}.jpg")
        assert Image.open(f"new/{name}.jpg").size == (16, 16)
    for flags, message in (
        (["--size", 15, 16], "multiples of 2"),
        (["--mask", "mask.png"], "need an image"),
        (["--image", "mask.png", "--strength", 0.01], "leave one of the 12 steps"),
        (["--image", "mask.png", "--out", "mask.png"], "written over"),
        (["--image", "gone.png"], "gone.png is not a readable"),
        (["--frames", 3], "no use with a text-to-image model"),
    ):
        assert message in refusal(*command, *flags)
    assert "Give it a --prompt" in refusal("sample", "--model", folder)
    assert "no use with a world model" in refusal("sample", "--prompt", "red")


def test_the_pixel_rule_passes_true_pictures_only():
    rng = np.random.default_rng(0)
    for number in range(160):
        (pixels, prompt), other = shapes.picture(number, 32), shapes.picture(number + 4, 32)[0]
        assert shapes.judge(pixels) == prompt
        assert shapes.judge(np.hstack([pixels[:, :16], other[:, 16:]])) is None  # two colours
        assert shapes.judge(rng.permutation(pixels.reshape(-1, 3)).reshape(32, 32, 3)) is None


@pytest.mark.parametrize("steps", [20, pytest.param(None, marks=pytest.mark.slow)])
def test_the_shapes_recipes_train_from_scratch(steps, monkeypatch):
    if steps:
        monkeypatch.setattr("nanovwm.image.tasks.amused.ACCURACY_SAMPLES", len(shapes.PROMPTS))
    for recipe in ("shapes-tokenizer", "shapes"):
        perform(["--config", recipe, *[f"train.steps={steps}", "train.warmup_steps=2"] * bool(steps)])
        assert logged(f"runs/{recipe}")[-1] < logged(f"runs/{recipe}")[0]
    assert logged("runs/shapes", "val_accuracy")[-1] >= (0 if steps else 0.9)
    pipeline, model = (
        diffusers.AmusedPipeline.from_pretrained("runs/shapes/model"),
        ImageModel.from_pretrained("runs/shapes"),
    )
    assert pipeline("red", num_inference_steps=1).images[0].size == (32, 32)
    ids = pipeline.tokenizer(PROMPTS, padding="max_length", truncation=True, return_tensors="pt").input_ids
    assert_close(
        model._parts.text_encoder(model._parts.prompts(PROMPTS))[1], pipeline.text_encoder(ids).text_embeds, **CLOSE
    )
