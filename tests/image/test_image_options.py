"""The image family's checks on arguments and on resumed data, weight variants, and scoring on held-out images."""

import fnmatch
import itertools
import json
import math
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from nanovwm import ImageModel
from nanovwm.data import shapes
from nanovwm.formats import weights
from nanovwm.image import amused
from nanovwm.image.data import ImageDataConfig, Images
from nanovwm.image.metrics import masked_losses
from tiny_amused import tiny_pipeline
from tiny_runs import logged, perform


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A pipeline, and beside its weights a variant whose U-ViT is sharded and whose VQ model is left out."""
    folder = tmp_path_factory.mktemp("amused")
    pipeline = tiny_pipeline(False)
    pipeline.save_pretrained(folder)
    for part in (pipeline.transformer, pipeline.text_encoder):
        for parameter in part.parameters():
            parameter.data *= 0.5
    pipeline.transformer.half().save_pretrained(folder / "transformer", variant="fp16", max_shard_size="30KB")
    pipeline.text_encoder.half().save_pretrained(folder / "text_encoder", variant="fp16")
    return folder


@pytest.fixture
def tuning(folder):
    Path("d").mkdir()
    for number in range(8):
        pixels, prompt = shapes.picture(number, 16)
        Image.fromarray(pixels).save(f"d/{number}.png")
        Path(f"d/{number}.txt").write_text(prompt)
    short = ["train.steps=1", "train.batch_size=2", "train.out=run", "data.validation_prompts=a"]
    return ["--config", "amused", f"model.pretrained={folder}", "data.path=d", *short]


@pytest.mark.parametrize("task", ["amused", pytest.param("vq", marks=pytest.mark.slow)])
def test_resuming_notices_an_edited_image_or_held_out_caption_but_not_a_move(tuning, task, run, refusal):
    if task == "vq":
        tuning = ["--config", "shapes-tokenizer", "data.resolution=16", *tuning[3:]]
    tuning.append("data.holdout=0.25")
    perform(tuning)
    again = ["train", *tuning, "data.path=copy", "train.steps=2", "--resume"]
    held_out_row = Images(ImageDataConfig("d", holdout=0.25), 16).held_out_rows[0]
    for edited, source in (("3.png", "4.png"), (f"{held_out_row}.txt", f"{(held_out_row + 1) % 8}.txt")):
        shutil.copytree("d", "copy", dirs_exist_ok=True)
        shutil.copy(f"d/{source}", f"copy/{edited}")
        assert "trained with other captions or images" in refusal(*again)
    shutil.copytree("d", "copy", dirs_exist_ok=True)
    assert "resuming from" in run(*again)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", 32),
        ("size", (16, 16, 3)),
        ("size", (16.0, 16)),
        ("size", (15, 16)),
        ("temperature", None),
        ("guidance", "high"),
        ("confidence_noise", math.inf),
        ("strength", "half"),
        ("steps", None),
        ("top_k", torch.tensor([1, 2])),
        ("seed", 1.5),
        ("prompt", None),
        ("prompt", itertools.repeat("a", 2**20)),
        ("negative_prompt", None),
        ("image", "file.png"),
        ("mask", "file.png"),
        ("guidance_scale", 3),
    ],
)
def test_a_wrong_argument_is_a_value_error_that_names_it(folder, name, value):
    arguments = {"prompt": "a"}
    if name in ("strength", "mask"):
        arguments["image"] = torch.zeros(3, 16, 16)
    with pytest.raises(ValueError, match=name):
        ImageModel.from_pretrained(folder).generate(**arguments | {name: value})


def test_from_pretrained_takes_a_dtypes_name_and_names_a_wrong_argument(folder):
    model = ImageModel.from_pretrained(folder, dtype="bfloat16")
    assert {parameter.dtype for parameter in model._parts.transformer.parameters()} == {torch.bfloat16}
    for name, value in [("dtype", "int8"), ("adapter", 3), ("variant", "bf16"), ("variant", "../x")]:
        with pytest.raises(ValueError, match=name):
            ImageModel.from_pretrained(folder, **{name: value})


def test_too_many_samples_are_refused_before_the_model_loads(folder, refusal, monkeypatch):
    monkeypatch.setattr(amused, "load", None)
    assert "--samples" in refusal("sample", "--model", folder, "--prompt", "a", "--samples", 65537)


def test_a_variant_loads_as_in_diffusers_and_its_adapter_keeps_to_it(folder, tuning):
    theirs = diffusers.AmusedPipeline.from_pretrained(folder, variant="fp16")
    ours = ImageModel.from_pretrained(folder, variant="fp16")._parts
    for part in amused.STEMS:
        assert_close(getattr(ours, part).state_dict(), getattr(theirs, part).float().state_dict())
    plain = amused.load(folder).transformer
    assert not torch.allclose(plain.encoder_proj.weight, ours.transformer.encoder_proj.weight)

    perform([*tuning, "model.variant=fp16", "lora.rank=2"])
    for result in ("run/model", "run/adapter"):
        assert_close(amused.load(Path(result)).transformer.encoder_proj.weight, ours.transformer.encoder_proj.weight)


@pytest.mark.parametrize(("variant", "fp16_parts"), [(None, set()), ("fp16", {"transformer", "text_encoder"})])
def test_only_one_copy_of_each_part_is_downloaded(folder, monkeypatch, variant, fp16_parts):
    def download(_source, allow_patterns):
        for file in folder.rglob("*.*"):
            name = file.relative_to(folder).as_posix()
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, Path("cache", name))
        return Path("cache")

    monkeypatch.setattr(weights, "download", download)
    ImageModel.from_pretrained("owner/model", variant=variant)
    fetched = {(file.parent.name, "fp16" in file.name) for file in Path("cache").rglob("*.safetensors")}
    assert fetched == {(part, part in fp16_parts) for part in amused.STEMS}


@torch.no_grad()
def test_the_loss_at_each_masking_rate_matches_diffusers(folder):
    pipeline = tiny_pipeline(False)
    images = Images(ImageDataConfig("shapes"), 16).spread(5)
    want = {25: [], 50: [], 75: [], 100: []}
    for index in range(5):
        rng = np.random.default_rng([7, index])
        pixels, prompt, _ = images.load(index, rng)
        order = torch.from_numpy(rng.permutation(64)).view(1, 8, 8)
        codes = pipeline.vqvae.quantize(pipeline.vqvae.encode(pixels[None]).latents)[2][2].view(1, 8, 8)
        ids = pipeline.tokenizer(prompt, padding="max_length", truncation=True, return_tensors="pt").input_ids
        text = pipeline.text_encoder(ids, output_hidden_states=True)
        condition = (text.hidden_states[-2], text.text_embeds, torch.tensor([[16, 16, 0, 0, 6.0]]))
        for percent, losses in want.items():
            masked = order < 0.64 * percent
            logits = pipeline.transformer(codes.masked_fill(masked, 39), *condition).movedim(1, 3)
            losses.append(torch.nn.functional.cross_entropy(logits[masked], codes[masked]).item())
    got = masked_losses(amused.load(folder), images, seed=7)
    for percent, losses in want.items():
        assert got[f"loss_masked_{percent}"] == pytest.approx(np.mean(losses), abs=1e-4)


def test_an_image_with_several_captions_stays_on_one_side(tuning):
    rows = [f"{number % 8}.png,caption {number}\n" for number in range(24)]
    Path("d/metadata.csv").write_text("file_name,text\n" + "".join(rows))
    images = Images(ImageDataConfig("d", holdout=0.25), 16)
    sides = []
    for side in (images, images.held_out()):
        sides.append({side.read(index)[0].tobytes() for index in range(len(side))})
    assert (len(images), len(sides[0]), len(sides[1])) == (18, 6, 2) and not sides[0] & sides[1]


def test_no_validation_score_is_of_training_images(tuning, run):
    assert "no picture is held out" in run("train", *tuning, "train.steps=1")
    assert logged("run", "val_loss") == [None] and list(Path("run/samples").iterdir())
    vq = ["model.vq.block_out_channels=[32]", "data.resolution=16", "train.steps=1", "train.batch_size=1"]
    for out, holdout in (("all", 0), ("held", 0.25)):
        perform(["--config", "shapes-tokenizer", "data.path=d", *vq, f"data.holdout={holdout}", f"train.out={out}"])
    assert logged("all", "val_psnr") == [None] and logged("held", "val_psnr")[0] > 0


def test_a_fine_tune_scores_no_image_that_its_base_trained_on(tuning, run):
    perform([*tuning, "data.holdout=0.25"])
    perform([*tuning, "data.holdout=0.5", "model.pretrained=run", "train.out=again", "train.lr=0"])
    assert logged("again", "val_loss") == pytest.approx(logged("run", "val_loss"))  # the same weights and images
    for flags in (["--data", "d"], ["--config", "again/config.json"]):
        assert "only the 2 pictures held out" in run("eval", "--model", "again", "--steps", 1, *flags)


def test_eval_scores_the_images_that_training_held_out(folder, tuning, run, refusal):
    def report(model, *flags):
        run("eval", "--model", model, "--out", "scores", "--steps", 1, *flags)
        return json.loads(Path("scores/metrics.json").read_text())

    perform([*tuning, "data.holdout=0.25", "data.prompt_prefix=a "])
    scores = report("run", "--data", "d")
    assert (scores["protocol"]["part"], scores["protocol"]["images"]) == ("validation", 2)
    assert scores["loss_masked_50"] == pytest.approx(logged("run", "val_loss_masked_50")[-1], abs=1e-5)
    assert scores["baselines"]["empty_prompt"]["loss"] != scores["loss"] and Path("scores/samples.png").exists()
    assert report(folder, "--config", "run/config.json")["protocol"]["images"] == 2
    assert report("run", "--data", "d", "--all")["protocol"]["images"] == 8
    assert report("run", "--data", "d/0.png")["protocol"]["part"] == "all"
    assert "held none of this data out" in refusal("eval", "--model", folder, "--config", "amused", "--data", "d")
    assert "no picture of d/0.png to train on" in refusal(
        "train", *tuning, "data.holdout=0.1", "data.path=d/0.png", "train.out=x"
    )
