"""Our BPE against `tokenizers`, on seeded random Unicode text."""

import json
import random
import sys
import unicodedata
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from nanovwm.formats import amused, bpe
from nanovwm.messages import InputError
from tiny_amused import TEXT, clip_tokenizer

BITS = [
    *TEXT.split(),
    *" \t\n\r\x1c\x85\xa0\u3000!'²½٣Σİß\u0301😀\0",
    "  ",
    "'S",
    "'ll",
    "2024",
    "<|endoftext|>",
    "<|im_start|>",
]


def texts(count):
    rng = random.Random(0)

    def character():
        while unicodedata.category(found := chr(rng.randrange(rng.choice([128, 0x3000, sys.maxunicode])))) in (
            "Cn",
            "Cs",
        ):
            pass
        return found

    yield from ("", " ", "a" * 20_000)
    for _ in range(count):
        yield "".join(rng.choice(BITS) if rng.random() < 0.7 else character() for _ in range(rng.randrange(25)))


@pytest.mark.parametrize("pad", ["!", "<|endoftext|>"])
@pytest.mark.parametrize("files", ["tokenizer.json", "vocab.json"])
def test_clip_prompts_equal_transformers(pad, files):
    oracle = clip_tokenizer(pad_token=pad, model_max_length=40)
    oracle.save_pretrained("t")
    if files == "vocab.json":
        oracle.backend_tokenizer.model.save("t")
        Path("t/tokenizer.json").unlink()
    samples = list(texts(1500))
    got = amused.PromptEncoder(amused.load_prompts(Path("t")), 77)(samples).tolist()
    for text, ids, want in zip(
        samples, got, oracle(samples, padding="max_length", truncation=True).input_ids, strict=True
    ):
        assert ids == want, repr(text)


@pytest.mark.parametrize(
    "model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/bart-large-cnn"]
)
def test_published_tokenizers_equal_tokenizers(model):
    try:
        path = hf_hub_download(model, "tokenizer.json")
    except Exception as error:
        pytest.skip(f"the Hub didn't give {model}: {type(error).__name__}")
    ours, oracle = bpe.read_bpe(Path(path)), tokenizers.Tokenizer.from_file(path)
    for text in [*texts(1500), "a <mask> b"]:
        assert (ids := ours.encode(text)) == oracle.encode(text, add_special_tokens=False).ids, repr(text)
        assert ours.decode(ids[:-1]) == oracle.decode(ids[:-1], skip_special_tokens=False)


def test_another_kind_of_tokenizer_is_refused():
    spec = json.loads(clip_tokenizer().backend_tokenizer.to_str())
    for change in ({"normalizer": {"type": "Precompiled"}}, {"pre_tokenizer": None}, {"model": {}}):
        Path("tokenizer.json").write_text(json.dumps(spec | change))
        with pytest.raises(InputError, match="can't be read as a tokenizer"):
            bpe.read_bpe(Path("tokenizer.json"))
