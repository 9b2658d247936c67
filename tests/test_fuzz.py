"""A damaged file is read or refused with an InputError, and never crashes; absurd sizes are refused at once."""

import copy
import io
import json
import random
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nanovwm import ImageModel, TextModel, WorldModel, read_episode
from nanovwm.formats.pictures import read_picture
from nanovwm.formats.tokenizer import read_tokenizer
from nanovwm.messages import InputError
from recorded import CASES
from tiny_chats import PROMPTS, opened, write_mimicit
from tiny_families import chat, families, noise, write_colours, write_family
from tiny_runs import ROOT

ODD = [
    None,
    True,
    0,
    -1,
    3,
    2.5,
    10**12,
    float("nan"),
    "",
    "x",
    "../x",
    "\0",
    "\ud800",
    [],
    [None],
    [[1]],
    {},
    {"a": 1},
]


def edited(value, rng):
    """A copy of some JSON with one part removed or replaced."""
    whole = holder = [copy.deepcopy(value)]
    key = 0
    while isinstance(inner := holder[key], dict | list) and inner and (holder is whole or rng.random() < 0.85):
        holder, key = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
    if holder is not whole and rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD)
    return whole[0]


def scrambled(raw, rng):
    at = rng.randrange(min(len(raw), rng.choice([64, 1 << 30])))
    return (
        raw[:at]
        + rng.choice([b"", rng.randbytes(2), b'"', b"\n", b"[", b"\xff" * 4])
        + raw[at + rng.choice([0, 1, 4, len(raw)]) :]
    )


def fuzz(file, read, rounds):
    """Returns how many of the edits were refused."""
    path, rng, refused = Path(file), random.Random(str(file)), 0
    raw = path.read_bytes()
    read()
    for _ in range(rounds):
        is_json = path.suffix in (".json", ".jsonl") and rng.random() < 0.9
        path.write_bytes(json.dumps(edited(json.loads(raw), rng)).encode() if is_json else scrambled(raw, rng))
        try:
            read()
        except InputError:
            refused += 1
        except Exception as error:
            kept, clean = path.read_bytes(), json.dumps(json.loads(raw)).encode() if is_json else raw
            at = next((n for n, (a, b) in enumerate(zip(kept, clean, strict=False)) if a != b), 0)
            raise AssertionError(f"{path}: {kept[max(at - 60, 0) : at + 40]}") from error
    path.write_bytes(raw)
    return refused


@pytest.fixture(params=[1, pytest.param(10, marks=pytest.mark.slow)])
def scale(request):
    return request.param


def test_conversation_files(scale):
    def reader(**keys):
        def read():
            data = opened(**keys)
            return [data.sets[number].read(index, np.random.default_rng(0)) for number, index in data.all]

        return read

    write_colours(Path("d"))
    parts = [{"type": "image"}, {"type": "image", "path": "blue.png"}, {"type": "text", "text": "q"}]
    Path("d/c.jsonl").write_text(json.dumps(chat(parts, "a", "red.png") | {"video": ["red.png"]}))
    Path("d/t.jsonl").write_text(json.dumps({"image": "red.png", "Color": ["a", "b"], "Lighting Type": "['c']"}))
    Path("d/t.csv").write_text("image,Color,Lighting Type\nred.png,\"['a', 'b']\",c\nblue.png,,d\n")
    part = write_mimicit()
    Path("l.yaml").write_text(
        "IMAGE_TEXT:\n  a:\n    mimicit_path: ins.json\n    images_path: images.json\n    num_samples: 2\n"
    )
    readers = {"d/c.jsonl": reader(path="d/c.jsonl"), "l.yaml": reader(path="l.yaml")}
    readers |= {name: reader(path=name, prompts=PROMPTS) for name in ("d/t.jsonl", "d/t.csv")}
    readers |= dict.fromkeys(("ins.json", "images.json"), reader(mixture=[part], related=True))
    readers["train.json"] = reader(mixture=[part | {"train_config": "train.json"}])
    readers["images.parquet"] = reader(mixture=[part | {"images": "images.parquet"}])
    assert all(fuzz(name, read, 100 * scale) for name, read in readers.items())


def test_pictures_and_episodes(scale):
    for kind in ("png", "jpg", "webp", "tif", "bmp"):
        Image.fromarray(noise(0)).save(path := Path(f"a.{kind}"))
        assert fuzz(path, lambda path=path: read_picture(path), 40 * scale)
    frames = [Image.fromarray(noise(seed)) for seed in range(3)]
    frames[0].save("e.gif", save_all=True, append_images=frames[1:], duration=50)
    Path("e.csv").write_text("x,y,reward\n0.5,1,0\n-1,2e-3,1\n")
    np.savez("f.npz", image=np.stack(frames), action=np.ones((2, 2)))
    for file, episode in (("e.gif", "e.gif"), ("e.csv", "e.gif"), ("f.npz", "f.npz")):
        assert fuzz(file, lambda episode=episode: read_episode(episode), 100 * scale)


@pytest.mark.parametrize("kind", families("llama", "otter", "florence"))
def test_each_familys_files(kind, scale):
    write_family(kind, Path("m"))

    def answer():
        return TextModel.from_pretrained("m").generate("hi é", None if kind == "llama" else noise(0), max_tokens=2)

    def tokenize():
        words = read_tokenizer(Path("m"))
        return words.decode(words.encode("hi <s> é")), words.role("eos")

    refused = 0
    for file in sorted([*Path("m").glob("*.json"), *Path("m").glob("*.model")]):
        is_tokenizer = "token" in file.name
        refused += fuzz(file, tokenize if is_tokenizer else answer, (40 if is_tokenizer else 12) * scale)
    assert refused


def test_our_own_saved_files(scale):
    shutil.copytree(CASES / "v1", ".", dirs_exist_ok=True)
    readers = {
        "dynamics/model": lambda: WorldModel.from_pretrained("dynamics").rollout(
            np.zeros((1, 1, 3, 16, 16)), np.zeros((1, 1, 2))
        ),
        "amused/model": lambda: ImageModel.from_pretrained("amused").generate("a", steps=1),
        "adapter/adapter": lambda: TextModel.from_pretrained("adapter").generate("a", noise(0), max_tokens=2),
    }
    for folder, read in readers.items():
        assert sum(fuzz(file, read, 3 if scale == 1 else 100) for file in sorted(Path(folder).rglob("*.*")))


@pytest.mark.parametrize(
    "shard", ["../outside.safetensors", "/tmp/outside.safetensors", "..", "a/../../outside.safetensors", "..\\o"]
)
def test_a_shards_name_stays_in_the_models_folder(shard):
    write_family("llama", Path("m"))
    index = Path("m/model.safetensors.index.json")
    content = json.loads(index.read_text())
    Path("m", name := content["weight_map"]["lm_head.weight"]).rename("outside.safetensors")
    index.write_text(index.read_text().replace(f'"{name}"', json.dumps(shard)))
    with pytest.raises(InputError, match="names only files beside it"):
        TextModel.from_pretrained("m")


CAPPED = """
import json, resource, sys
from nanovwm.cli.main import main
import nanovwm.api, torch._dynamo
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
print(json.dumps([main(argv=words.split()) for words in sys.argv[1:]]))
"""


def claiming(path, shape, size):
    """An archive whose array claims `shape`, and whose directory claims `size` bytes of it."""
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("image.npy", header.getvalue() + bytes(1 << 16))
        archive.getinfo("image.npy").file_size = size


@pytest.mark.skipif(sys.platform != "linux", reason="other systems don't enforce the cap")
def test_absurd_sizes_are_refused_under_a_memory_cap(monkeypatch):
    claiming("huge.npz", (10**6, 8000, 8000, 3), 1 << 17)
    claiming("wide.npz", (1, 40_000, 40_000, 3), 5 << 30)
    claiming("hollow.npz", (2000, 1000, 1000, 3), 7 << 30)
    Image.new("1", (1, 1)).save("huge.png")
    raw, header = Path("huge.png").read_bytes(), b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0)
    Path("huge.png").write_bytes(raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:])
    write_family("llama", Path("m"))
    Path("m/config.json").write_text(
        Path("m/config.json").read_text().replace('"hidden_size": 32', '"hidden_size": 8000000')
    )
    demo = f"train --config demo model.tokenizer={ROOT}/nanovwm/demo_model data.max_episodes=4"
    refusals = {
        "sample --input huge.npz": "over the limit of 8 GiB",
        "sample --input wide.npz": "8192 pixels a side",
        "sample --input hollow.npz": "holds less",
        f"sample --model {CASES}/v1/labels --image huge.png": "over the limit of 120,000,000 pixels",
        "sample --model m --prompt a": "config.json gives",
        "sample --samples 60000 --frames 1000": "over the limit",
        "sample --start 999999999": "limit",
        f"{demo} model.llama.hidden_size=96000": "the limit is 10,000,000,000",
        f"{demo} model.llama.num_hidden_layers=99999": "the limit is 1024",
        f"{demo} data.clip_frames=99999": "from 2 to 1024",
        f"{demo} data.stride=9999999": "from 1 to 1024",
        "train --config demo-tokenizer model.vq.resolution=65536": "at most 4096",
        "train --config shots model.bart.d_model=1000000": "the limit is",
    }
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "-c", CAPPED, *refusals], capture_output=True, text=True, timeout=120)
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert json.loads(done.stdout) == [2] * len(refusals), done.stderr
    assert [error for error, part in zip(errors, refusals.values(), strict=True) if part not in error] == []
