"""Our tokenizers against `tokenizers`, transformers and SentencePiece, on seeded random Unicode text."""

import json
import pickle
import random
import sys
import unicodedata
from pathlib import Path

import pytest
import tokenizers
import transformers
from sentencepiece import SentencePieceProcessor

from nanovwm.formats.tokenizer import Tokenizer, read_tokenizer
from nanovwm.image.prompts import load_prompts
from nanovwm.messages import InputError
from tiny_amused import TEXT, clip_tokenizer
from tiny_families import WORDS, from_hub, train_sentencepiece

BITS = [
    *TEXT.split(),
    *WORDS.split(),
    "</s>",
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
    got = load_prompts(Path("t"), 77)(samples).tolist()
    for text, ids, want in zip(
        samples, got, oracle(samples, padding="max_length", truncation=True).input_ids, strict=True
    ):
        assert ids == want, repr(text)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "facebook/bart-large-cnn",
    ],
)
def test_published_tokenizers_equal_tokenizers(model):
    folder = from_hub(model)
    ours, oracle = read_tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in [*texts(1500), "a <mask> b"]:
        assert (ids := ours.encode(text)) == oracle.encode(text, add_special_tokens=False).ids, repr(text)
        assert ours.decode(ids[:-1]) == oracle.decode(ids[:-1], skip_special_tokens=False)


def test_another_kind_of_tokenizer_is_refused():
    spec = json.loads(clip_tokenizer().backend_tokenizer.to_str())
    for change in ({"normalizer": {"type": "Precompiled"}}, {"model": {"type": "WordPiece"}}, {"model": {}}):
        Path("tokenizer.json").write_text(json.dumps(spec | change))
        with pytest.raises(InputError, match="can't be read as a tokenizer"):
            read_tokenizer(Path())


def assert_equals_tokenizers(spec):
    ours, oracle = Tokenizer(spec), tokenizers.Tokenizer.from_str(json.dumps(spec))
    for text in texts(800):
        assert ours.encode(text) == oracle.encode(text, add_special_tokens=False).ids, repr(text)


SPACED = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
OLD_STEPS = {"normalizer": {"type": "Sequence", "normalizers": SPACED}, "pre_tokenizer": None}


def test_a_real_sentencepiece_file_and_a_real_unigram_vocabulary():
    folder = from_hub("google/flan-t5-small")
    ours, oracle = read_tokenizer(folder), SentencePieceProcessor(str(folder / "spiece.model"))
    assert ours.proto  # as tokenizer.json has a normalizer that only SentencePiece runs
    for text in texts(500):
        assert ours.encode(text, special=False) == oracle.encode(text), repr(text)
    text, theirs = (
        "Translate <extra_id_3> to German: très bien!</s>",
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)

    spec = json.loads((folder / "tokenizer.json").read_text())
    assert_equals_tokenizers(spec | {"normalizer": None})
    spec["model"]["vocab"] += [[f"<0x{byte:02X}>", 0.0] for byte in range(256)]
    assert_equals_tokenizers(spec | OLD_STEPS | {"model": spec["model"] | {"byte_fallback": True}})  # Fuyu's kind


@pytest.mark.parametrize("legacy", [True, False])
def test_llamas_kind_from_either_file(legacy):
    train_sentencepiece(Path("t"), ["<image>"], legacy=legacy)
    ours, oracle = read_tokenizer(Path("t")), SentencePieceProcessor("t/tokenizer.model")
    for text in texts(500):
        assert (ids := ours.encode(text, special=False)) == oracle.encode(text) and ours.decode(ids) == text
    theirs, text = transformers.AutoTokenizer.from_pretrained("t"), "what<image>is é this?</s>Say"
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    spec = json.loads(theirs.backend_tokenizer.to_str())
    assert_equals_tokenizers(spec)
    assert_equals_tokenizers(spec | OLD_STEPS)
    assert_equals_tokenizers(
        spec | OLD_STEPS | {"added_tokens": [t | {"normalized": True} for t in spec["added_tokens"]]}
    )

    assert ours.add(["<answer>", "<image>"]) + ours.add(["robot"], special=False) == [341, 342]
    ours.save(Path("saved"))
    text = "a robot<answer>b"
    for again in (read_tokenizer(Path("saved")), pickle.loads(pickle.dumps(ours))):
        assert again.encode(text) == transformers.AutoTokenizer.from_pretrained("saved").encode(
            text, add_special_tokens=False
        )
        assert 342 in (plain := again.encode(text, special=False)) and 341 not in plain


def test_llama_3s_kind():
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(words + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    oracle = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    oracle.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, level])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=level.alphabet(), special_tokens=["</s>"])
    oracle.train_from_iterator(list(texts(300))[3:], trainer)
    assert_equals_tokenizers(json.loads(oracle.to_str()))
