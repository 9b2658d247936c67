"""Tiny random models of each family that answers in text, saved as transformers saves them, and data for them."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import save_file

from nanovwm.formats.tokenizer import byte_tokenizer, read_tokenizer
from nanovwm.text import loading
from nanovwm.text.families import Files, otter

FAMILIES = ("llama", "smolvlm", "otter", "otter-mpt", "flamingo", "idefics", "fuyu", "florence")
WORDS = "User: Assistant: GPT: what is this? It is a red, green or blue picture. Say hello to the world, and name it!"
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = {"intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 40}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "max_position_embeddings": 160}
DAVIT = {"embed_dim": [8, 16], "depths": [1, 1], "num_heads": [2, 2], "num_groups": [2, 4], "window_size": 3}
DAVIT |= {"patch_size": [7, 3], "patch_stride": [4, 2], "patch_padding": [3, 1], "patch_prenorm": [False, True]}
COLOURS = {"red": (230, 30, 30), "green": (30, 230, 30), "blue": (30, 30, 230)}


def families(*quick):
    """Every family as a parameter, with all but the `quick` ones marked slow."""
    return [kind if kind in quick else pytest.param(kind, marks=pytest.mark.slow) for kind in FAMILIES]


def from_hub(name, *patterns):
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.model", "*.txt", *patterns]))
    except Exception as error:
        pytest.skip(f"the Hub didn't give {name}: {type(error).__name__}")


def train_sentencepiece(folder, added=(), **settings):
    """LLaMA's kind: BPE, with bytes for what it lacks."""
    folder.mkdir(parents=True, exist_ok=True)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([WORDS] * 5),
        model_writer=model,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "added_tokens.json").write_text(json.dumps({token: 340 + n for n, token in enumerate(added)}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **settings}))
    return 340 + len(added)


def write_bytes_tokenizer(folder, special, **settings):
    tokenizer = byte_tokenizer(special)
    tokenizer.settings = settings
    tokenizer.save(folder)
    return len(tokenizer)


@torch.no_grad()
def shaken(model):
    """So that no gate is shut, no norm is the identity, and every part moves the logits."""
    for name, p in model.named_parameters():
        if p.ndim == 1 or "alpha" in name:
            p.copy_(torch.randn_like(p) * 0.2 + (name.endswith("weight") or "alpha" in name or "_gate" in name))
        else:
            p.copy_(torch.randn_like(p) * p[0].numel() ** -0.5)
    return model.eval()


def write_otter(kind, folder):
    """Otter's code isn't at hand, so the tensors' names are ours. cases/otter-tiny holds those to the original's."""
    config = {"model_type": kind.removesuffix("-mpt"), "cross_attn_every_n_layers": 2, "max_num_frames": 4}
    config["vision_config"] = VISION | {"hidden_size": 16}
    if kind == "otter-mpt":
        write_bytes_tokenizer(folder, ["<|endoftext|>"], bos_token="<|endoftext|>", eos_token="<|endoftext|>")
        config["text_config"] = {"model_type": "mpt", "d_model": 48, "n_layers": 2, "n_heads": 6}
    else:
        train_sentencepiece(folder)
        config["text_config"] = TEXT | {"model_type": "llama"}
    tensors = shaken(otter.read(Files(config, {}, read_tokenizer(folder)), 0).model).state_dict()
    if kind == "otter-mpt":
        del tensors["lang_encoder.lm_head.weight"]
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def write_family(kind, folder, **options):
    """Returns transformers' model, if it has one."""
    torch.manual_seed(0)
    t = transformers
    if kind == "llama":
        size = train_sentencepiece(folder, chat_template="[INST]")
        model = t.LlamaForCausalLM(t.LlamaConfig(vocab_size=size, num_key_value_heads=2, **TEXT | options))
    elif kind == "smolvlm":
        special = ["<|im_start|>", "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
        size = write_bytes_tokenizer(folder, special, bos_token=special[0], eos_token=special[3])
        text, vision = TEXT | {"vocab_size": size, "model_type": "llama"}, VISION | {"hidden_size": 16}
        config = t.Idefics3Config(text_config=text, vision_config=vision, image_token_id=2, pad_token_id=0)
        model = t.Idefics3ForConditionalGeneration(config)
        (folder / "preprocessor_config.json").write_text('{"size": {"longest_edge": 32}}')
    elif kind == "idefics":
        train_sentencepiece(folder, ["<fake_token_around_image>", "<image>", "<end_of_utterance>"])
        perceiver = {"resampler_n_latents": 3, "resampler_depth": 2, "resampler_n_heads": 2, "resampler_head_dim": 6}
        sizes = TEXT | {"vocab_size": 340, "additional_vocab_size": 3, "vision_config": VISION | {"embed_dim": 16}}
        sizes |= {"perceiver_config": perceiver | {"qk_layer_norms_perceiver": True}, "use_resampler": True}
        sizes |= {"qk_layer_norms": True, "cross_layer_interval": 2}
        model = t.IdeficsForVisionText2Text(t.IdeficsConfig(**sizes | options))
    elif kind == "fuyu":
        size = train_sentencepiece(folder, ["|SPEAKER|", "|NEWLINE|"])
        rope = {"rope_type": "default", "rope_theta": 25000.0, "partial_rotary_factor": 0.5}
        text = TEXT | {"vocab_size": size, "model_type": "persimmon", "rope_parameters": rope}
        model = t.FuyuForCausalLM(t.FuyuConfig(text_config=text, patch_size=10, image_token_id=340))
    elif kind == "florence":
        size = write_bytes_tokenizer(folder, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
        text, vision = BART | {"vocab_size": size, "model_type": "bart"}, DAVIT | {"projection_dim": 32}
        config = t.Florence2Config(text_config=text, vision_config=vision, image_token_id=4)
        model = t.Florence2ForConditionalGeneration(config)
        (folder / "preprocessor_config.json").write_text('{"size": {"height": 32, "width": 32}}')
    else:
        return write_otter(kind, folder)
    shaken(model).save_pretrained(folder, max_shard_size="40KB")
    return model


def load(folder, **options):
    parts = loading.load(loading.find(folder), **options)
    parts.family.model.float().eval()
    return parts


def noise(seed, height=20, width=28):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(question, answer, *images):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]} | (
        {"images": list(images)} if images else {}
    )


def write_colours(folder, pictures=True):
    """A chat file in which only the picture, if there is one, says which answer is right."""
    folder.mkdir(exist_ok=True)
    for name, colour in COLOURS.items():
        Image.new("RGB", (20, 20), colour).save(folder / f"{name}.png")
    records = [chat("what?", name, f"{name}.png") if pictures else chat(f"{name[0]}?", name) for name in COLOURS]
    return write_lines(folder / "chat.jsonl", records)
