"""aMUSEd pipelines with random weights, built and saved by diffusers and transformers."""

import json

import diffusers
import tokenizers
import torch
import transformers

from nanovwm.formats.splitting import BYTES
from nanovwm.image.prompts import CLIP_END, CLIP_START

TEXT = "A photo of the red circle, and it's a blue square: 12 naïve cafés! Σίσυφος 東京 the theme of these things"


def clip_tokenizer(**options):
    """With merges learned from a little text."""
    learner = transformers.CLIPTokenizer().backend_tokenizer
    alphabet = [*BYTES, *(f"{character}</w>" for character in BYTES)]
    learner.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False))
    merges = [tuple(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]
    tokens = dict.fromkeys([*alphabet, *map("".join, merges), CLIP_START, CLIP_END])
    return transformers.CLIPTokenizer({token: n for n, token in enumerate(tokens)}, merges, **options)


def tiny_pipeline(downsample):
    """As the 256 px model, or with `downsample` as the 512 px one; that one takes the other branch of each option."""
    torch.manual_seed(1)
    tokenizer = clip_tokenizer(pad_token="!", model_max_length=12)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"vocab_size": len(tokenizer), "projection_dim": 12, "max_position_embeddings": 12, "bos_token_id": 0}
    text |= {"eos_token_id": tokenizer.eos_token_id, "hidden_act": "gelu"} if downsample else {"eos_token_id": 2}
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vq = {"block_out_channels": [8, 16], "norm_num_groups": 4, "latent_channels": 4, "num_vq_embeddings": 32}
    uvit = {
        "in_channels": 10,
        "block_out_channels": 16 if downsample else 12,
        "block_num_heads": 2,
        "num_res_blocks": 2,
    }
    uvit |= {"cond_embed_dim": 12, "encoder_hidden_size": 16, "micro_cond_encode_dim": 4, "micro_cond_embed_dim": 20}
    uvit |= {"vocab_size": 40, "codebook_size": 32, "sample_size": 8}
    models = {
        "vqvae": diffusers.VQModel(**blocks, **vq, mid_block_add_attention=False, lookup_from_codebook=True),
        "text_encoder": transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**sizes, **text)),
        "transformer": diffusers.UVit2DModel(
            **sizes, **uvit, **dict.fromkeys(("downsample", "upsample", "use_bias"), downsample)
        ),
    }
    for model in models.values():
        for parameter in model.eval().parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)  # so that no norm or gate is left at 0 or 1
    pipeline = diffusers.AmusedPipeline(tokenizer=tokenizer, scheduler=diffusers.AmusedScheduler(39), **models)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def with_our_draws(monkeypatch, uniform, first_pass=0):
    """Make diffusers' scheduler take its randomness from `uniform` [passes, 2, B, N]."""
    passes, current = iter(uniform[first_pass:]), []

    def multinomial(probabilities, *_, **__):
        current[:] = next(passes)
        cumulative = probabilities.cumsum(1)
        return torch.searchsorted(cumulative, current[0].reshape(-1, 1) * cumulative[:, -1:], right=True)

    monkeypatch.setattr(torch, "multinomial", multinomial)
    monkeypatch.setattr(
        diffusers.schedulers.scheduling_amused, "gumbel_noise", lambda *_, **__: -(-current[1].log()).log()
    )
