"""Small conversations for the text tests: as files to read, as our batches, and as transformers' inputs."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from transformers.models.idefics import processing_idefics

from nanovwm.formats.schema import build
from nanovwm.text.chat import Conversation, Turn, padded
from nanovwm.text.data.conversations import ChatDataConfig, Conversations, Examples
from tiny_families import noise

PROMPTS = {"<COLOR>": "Color", "<LIGHTING_TYPE>": "Lighting Type"}


def opened(**keys):
    return Conversations(build(ChatDataConfig, {"holdout": 0} | keys, "data"))


def png(value):
    """Return a PNG of noise whose top row has the shade `value`, by which a test can tell it from the others."""
    top_row = np.full((1, 28, 3), value, np.uint8)
    file = io.BytesIO()
    Image.fromarray(np.concatenate([top_row, noise(value)])).save(file, "PNG")
    return file.getvalue()


def write_mimicit():
    encoded = {f"i{n}": (base64.urlsafe_b64encode if n % 2 else base64.b64encode)(png(n)).decode() for n in range(6)}
    Path("images.json").write_text(json.dumps(encoded | {"i1": encoded["i1"].rstrip("=")}))
    pq.write_table(pa.table({"base64": list(encoded.values()), "__index_level_0__": list(encoded)}), "images.parquet")
    shown = {"a": ["i0"], "b": ["i1"], "c": ["i2", "i3", "i4", "i5"]}
    data = {n: {"instruction": f"{n}:  é?", "answer": n.upper(), "image_ids": ids} for n, ids in shown.items()}
    data["b"]["rel_ins_ids"] = ["a"]
    Path("ins.json").write_text(json.dumps({"meta": {}, "data": data}))
    Path("train.json").write_text('{"c": ["a", "b"]}')
    return {"name": "x", "path": "ins.json", "images": "images.json"}


def conversations(kind, answered=True):
    """Of unequal lengths, with unequal numbers of pictures, and one picture twice."""
    shared = [] if kind == "llama" else [[noise(0)]]
    first = [Turn("what is this?", "It is red", shared)]
    second = [Turn("Say hello to the world, and name it!", "green", shared)]
    third = [Turn("hi", "a blue picture, or a red picture", [] if kind != "florence" else [[noise(3)]])]
    if kind not in ("llama", "florence"):
        second.append(Turn("and this?", "blue", [[noise(1, 31, 12), noise(2, 31, 12)]]))
    turns = [[*rest, last if answered else last._replace(answer=None)] for *rest, last in (first, second, third)]
    return [Conversation(own) for own in turns]


def batch_of(parts, kind):
    data = type("Data", (), {"groups": []})
    asked = conversations(kind)
    rows = parts.chat.encode(asked)
    return Examples(data, np.zeros(0), parts.chat, 999).collate(list(zip(asked, rows, strict=True)))[0], rows


def stacked(rows):
    """Each row's pictures [B, most, 3, H, W], padded with zeros."""
    like = rows[0].media[0][:0]
    return torch.nn.utils.rnn.pad_sequence([torch.cat([like, *row.media]) for row in rows], True)


def their_inputs(kind, parts, rows, ids):
    if kind == "smolvlm":
        return {"pixel_values": stacked(rows)}
    if kind == "fuyu":
        return {"image_patches": torch.cat([medium for row in rows for medium in row.media])[None]}
    if kind == "idefics":
        words = type("T", (), {"convert_tokens_to_ids": parts.chat.tokenizer.ids.get, "eos_token_id": 2})
        latest, _ = processing_idefics.image_attention_mask_for_packed_input_ids_pt(ids, words)
        pixels = stacked(rows)
        return {"pixel_values": pixels, "image_attention_mask": latest[..., None] == torch.arange(pixels.shape[1])}
    return {}


def florence_inputs(rows, vectors=17):
    ids = padded([[4] * vectors + row.prompt for row in rows], 1)
    return {"input_ids": ids, "attention_mask": ids != 1, "pixel_values": stacked(rows)[:, 0]}


def close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
