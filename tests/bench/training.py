"""Training steps of the published 64 px transformer, through the trainer that train.py uses, with the recipe finetune.

A step is loading, forward, backward, clipping and AdamW, on 4 clips of 16 frames (512 tokens each).
"""

import itertools
import os
import sys
import tempfile
from pathlib import Path

import torch

from bench.timing import header, peak_gigabytes, race, row, transformers_llama
from nanovwm import ranks
from nanovwm.formats.schema import build
from nanovwm.training.batches import StepDataset
from nanovwm.training.recipe import read_settings
from nanovwm.training.trainer import Trainer
from nanovwm.world.tasks.dynamics import Config, Task
from recorded import write_case

CLIPS = 4


def make_trainer(folder, *overrides):
    data = ["data.path=pushing", f"data.max_episodes={CLIPS}", "data.val_examples=1", f"data.cache={folder}/cache"]
    options = [f"model.pretrained={folder}", "loss.reward=0", f"train.batch_size={CLIPS}", *data, *overrides]
    table = read_settings("finetune", [*options, "model.check_tokenizer=false"])  # its weights are random
    del table["task"]
    config, cpu = build(Config, table), torch.device("cpu")
    return Trainer(Task(config, cpu))


def stepper(trainer):
    shares, steps = StepDataset(trainer.task.examples, trainer.config), itertools.count(1)
    return lambda: trainer.step(shares[next(steps)])


def transformers_steppers(trainer):
    """The same tokens, dropout and optimizer with transformers' model: given the tokens, and tokenizing first."""
    llama = transformers_llama(trainer.task.model.llm, attention_dropout=trainer.task.config.model.dropout).train()
    optimizer = torch.optim.AdamW(llama.parameters(), 1e-6, fused=True)
    ids = trainer.task.examples.load(list(range(CLIPS)), [None] * CLIPS)[0].clips
    labels = ids.masked_fill(torch.arange(ids.shape[1]) <= trainer.task.layout.length(0), -100)

    def step():
        llama(ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(llama.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def tokenize_and_step():
        task = trainer.task
        with torch.no_grad():
            clips = task.mixture.datasets[0].train.pixels(range(CLIPS)).contiguous()
            task.tokenizer.encode_future(clips[:, 1:], task.tokenizer.encode_context(clips[:, :1])[1])
        step()

    return {"theirs": step, "original": tokenize_and_step}


def speed(folder):
    cached, uncached = make_trainer(folder), make_trainer(folder, "data.cache_tokens=false")
    steps = {"cached": stepper(cached), "uncached": stepper(uncached), **transformers_steppers(cached)}
    for step in steps.values():
        step()  # the first makes the optimizer's state
    times = race(**steps)
    header()
    row("A training step", times["cached"], "transformers' LLaMA", times["theirs"], 1)
    row("A training step", times["cached"], "ours, tokenizing each batch", times["uncached"], 1.8)
    row("A training step", times["cached"], "transformers' LLaMA after the plain tokenizer", times["original"], 1.8)


def two_steps(folder, *overrides):
    step = stepper(make_trainer(folder, *overrides))
    step(), step()


def held_gigabytes(folder, parallel):
    """Parameters and optimizer state on this rank, after a step."""
    trainer = make_trainer(folder, f"train.parallel={parallel}", "train.batch_size=2")
    stepper(trainer)()
    moments = [x for optimizer in trainer.optimizers for state in optimizer.state.values() for x in state.values()]
    tensors = [*trainer.task.model.parameters(), *moments]
    return sum((x.to_local() if hasattr(x, "to_local") else x).untyped_storage().nbytes() for x in tensors) / 1e9


def main():
    from tiny_runs import torchrun

    with tempfile.TemporaryDirectory() as scratch:
        folder = write_case("ivideogpt-64", Path(scratch))
        speed(folder)
        print("\n| Training | Peak memory |\n|---|---|")
        for flags in ([], ["train.gradient_checkpointing=true"], ["lora.rank=8"]):
            print(f"| {' '.join(flags) or 'In full'} | {peak_gigabytes(two_steps, folder, *flags):.2f} GB |")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        print(torchrun(2, "-m", "bench.training", folder, cwd=Path(__file__).parents[1]))


if __name__ == "__main__" and "RANK" not in os.environ:
    main()
elif __name__ == "__main__":
    with ranks.process_group("cpu"):
        ddp, fsdp = (held_gigabytes(sys.argv[1], parallel) for parallel in ("ddp", "fsdp"))
        if ranks.rank() == 0:
            print(f"\nParameters and optimizer on one of 2 ranks: DDP {ddp:.2f} GB, FSDP {fsdp:.2f} GB", end="")
            print(f", a ratio of {fsdp / ddp:.2f} (target: at most 0.6)")
