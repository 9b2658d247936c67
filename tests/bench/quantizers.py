"""FSQ beside a learned codebook of the same size, in the tokenizers of the recipes `demo-tokenizer` and `world`.

    PYTHONPATH=tests python -m bench.quantizers [--world RUN ...] [--rollouts RUN ...]

Each RUN is a finished run of `world model.decoding=autoregressive`. Its tokenizer is trained again with a codebook.
With --rollouts its transformer is too, and the scores are those of its rollouts.
"""

import argparse
import json
import math
from pathlib import Path

from nanovwm import train


def scores(run):
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return f"{last['val_psnr']:.2f} | {last['val_motion']:.3f}"


def trained(recipe, out, overrides):
    return train(recipe, {"train.out": str(out), **overrides}, resume=out.exists())


def demo(out):
    fsq = json.loads((trained("demo-tokenizer", out / "demo-codebook", {}) / "config.json").read_text())
    for key in ("num_vq_embeddings", "num_dyn_embeddings", "vq_embed_dim"):
        del fsq["model"]["vq"][key]
    trained(fsq, out / "demo-fsq", {"model.vq.fsq_levels": [5, 3, 3, 3], "loss.vq": 0.01})  # 135 codes against 128
    return out / "demo-fsq", out / "demo-codebook"


def world(run, out):
    fsq = run / "stages/tokenizer"
    recipe = json.loads((fsq / "config.json").read_text())
    levels = recipe["model"]["vq"].pop("fsq_levels")
    codes = math.prod(levels)
    sizes = {"num_vq_embeddings": codes, "num_dyn_embeddings": codes, "vq_embed_dim": len(levels)}
    recipe["model"]["vq"] |= sizes
    return fsq, trained(recipe, out, {"loss.vq": 0.1, "loss.revive_every": 20})  # as in demo-tokenizer


def rollouts(run, tokenizer, out):
    fsq = run / "stages/dynamics"
    return fsq, trained(fsq / "config.json", out, {"model.tokenizer": str(tokenizer)})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--world", type=Path, nargs="*", default=[], metavar="RUN")
    parser.add_argument("--rollouts", type=Path, nargs="*", default=[], metavar="RUN")
    parser.add_argument("--out", type=Path, default=Path("runs/bench/quantizers"))
    args = parser.parse_args()
    pairs = {"demo": demo(args.out)}
    for run in args.world + args.rollouts:
        pairs[str(run)] = world(run, args.out / f"{run.parent.name}-{run.name}")
    for run in args.rollouts:
        _, tokenizer = pairs[str(run)]
        pairs[f"{run}, rollouts"] = rollouts(run, tokenizer, tokenizer.with_name(f"{tokenizer.name}-dynamics"))
    print("\n| Data | FSQ: PSNR | Motion | Codebook: PSNR | Motion |\n" + "|---" * 5 + "|")
    for name, (fsq, codebook) in pairs.items():
        print(f"| {name} | {scores(fsq)} | {scores(codebook)} |")


if __name__ == "__main__":
    main()
