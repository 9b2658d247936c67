"""A guided 12-step 256 px picture, at aMUSEd's published size with random weights, beside diffusers' pipeline."""

import tempfile
import warnings

import diffusers
import torch
import transformers

from bench.timing import header, race, row
from nanovwm import ImageModel
from tiny_amused import clip_tokenizer

PROMPT = "a photo of the red circle"


def published_size():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 5, "up_block_types": ["UpDecoderBlock2D"] * 5}
    vq = {"block_out_channels": [128, 256, 256, 512, 768], "layers_per_block": 2, "latent_channels": 64}
    vq |= {"num_vq_embeddings": 8192, "mid_block_add_attention": False, "lookup_from_codebook": True}
    text = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "projection_dim": 768}
    pipeline = diffusers.AmusedPipeline(
        diffusers.VQModel(**blocks, **vq).eval(),
        clip_tokenizer(model_max_length=77),
        transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**text, eos_token_id=2)).eval(),
        diffusers.UVit2DModel(sample_size=16).eval(),
        diffusers.AmusedScheduler(8255),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        theirs = published_size()
        theirs.save_pretrained(folder)
        ours = ImageModel.from_pretrained(folder)
        ours.generate(PROMPT, steps=1), theirs(PROMPT, num_inference_steps=1)
        times = race(ours=lambda: ours.generate(PROMPT), theirs=lambda: theirs(PROMPT))
        header()
        row("A 256 px picture in 12 steps", times["ours"], "diffusers' `AmusedPipeline`", times["theirs"], 1)
