"""Models that answer in text: SmolLM2's generation and LoRA step, and Florence-2's step on four columns of labels."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import peft
import torch
import transformers
from huggingface_hub import snapshot_download

from bench.timing import header, race, row
from bench.training import stepper
from nanovwm import TextModel
from nanovwm.formats.schema import build
from nanovwm.text.chat import padded
from nanovwm.text.task import Config, Task
from nanovwm.training.batches import StepDataset
from nanovwm.training.recipe import read_settings
from nanovwm.training.trainer import Trainer
from tiny_families import chat, write_lines

SMOLLM2, TOKENS, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 4
STORY = "The robot pushed the block across the table, and then it stopped to look at what it had done. "


def make_trainer(recipe, *overrides):
    table = read_settings(recipe, [*overrides, "train.workers=0", "data.holdout=0"])
    del table["task"]
    config, cpu = build(Config, table), torch.device("cpu")
    return Trainer(Task(config, cpu))


def optimizing(model, losses):
    trained = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-6, fused=True)

    def step():
        for loss in losses():
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def generation():
    ours, words = TextModel.from_pretrained(SMOLLM2), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    ours._parts.rules, prompt = replace(ours._parts.rules, eos_token_id=()), "Write a long story about a robot."
    for rows in (1, 8):
        asked = [[{"role": "user", "content": prompt}]] * rows
        inputs = words.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        times = race(
            ours=lambda rows=rows: ours.generate([prompt] * rows, max_tokens=TOKENS),
            theirs=lambda inputs=inputs: theirs.generate(**inputs, max_new_tokens=TOKENS, min_new_tokens=TOKENS),
        )
        row(
            f"SmolLM2, {TOKENS} tokens, {rows} at once",
            times["ours"],
            "transformers",
            times["theirs"],
            rows == 1 and 1.5,
        )


def lora_step(folder):
    data = write_lines(folder / "chat.jsonl", [chat(f"{n}. {STORY * 2}", STORY * 3) for n in range(BATCH)])
    trainer = make_trainer("instruct", f"data.path={data}", f"train.batch_size={BATCH}")
    batch = StepDataset(trainer.task.examples, trainer.config)[1][0][0]
    labels = torch.full_like(batch.ids, -100).flatten().index_copy(0, batch.scored + 1, batch.labels).view_as(batch.ids)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"]))
    peer = optimizing(theirs, lambda: [theirs(batch.ids, labels=labels, use_cache=False).loss])
    times = race(ours=stepper(trainer), theirs=peer)
    row(f"SmolLM2, a LoRA step on {BATCH} × {batch.ids.shape[1]} tokens", times["ours"], "peft", times["theirs"], 1.0)


def florence_step(folder):
    text = {"d_model": 768, "vocab_size": 51289, "model_type": "bart", "dropout": 0.1}
    for stack in ("encoder", "decoder"):
        text |= {f"{stack}_layers": 6, f"{stack}_attention_heads": 12, f"{stack}_ffn_dim": 3072}
    config = transformers.Florence2Config(text_config=text, vision_config={"projection_dim": 768}, image_token_id=50264)
    theirs = transformers.Florence2ForConditionalGeneration(config)
    theirs.save_pretrained(folder)
    shutil.copy(Path(snapshot_download("facebook/bart-large-cnn", allow_patterns=["*.json"]), "tokenizer.json"), folder)
    trainer = make_trainer("shot-categorizer", f"model.pretrained={folder}", "data.path=shots", "train.batch_size=2")
    theirs.model.vision_tower.requires_grad_(False)
    tasks = []
    for pair in zip(*(trainer.task.examples.read(index, None) for index in range(2)), strict=True):
        rows = [encoded for _, encoded in pair]
        inputs = {"input_ids": padded([[50264] * 577 + r.prompt for r in rows]), "use_cache": False}
        inputs |= {"pixel_values": torch.cat([r.media[0] for r in rows])}
        tasks.append(inputs | {"labels": padded([r.ids[1:] for r in rows], -100)})
    times = race(ours=stepper(trainer), theirs=optimizing(theirs, lambda: (theirs(**task).loss / 4 for task in tasks)))
    row(
        "Florence-2-base, a step on 2 pictures × 4 tasks",
        times["ours"],
        "transformers, a pass a task",
        times["theirs"],
        1.5,
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    header()
    with tempfile.TemporaryDirectory() as scratch:
        generation()
        lora_step(Path(scratch))
        florence_step(Path(scratch, "florence"))
