"""Two cameras and a state: collect from a MuJoCo arm (arm_env.py), train `lerobot`, and score unseen episodes.

    MUJOCO_GL=osmesa PYTHONPATH=tests python -m bench.robot [VARIANT ...] [--out FOLDER]

The variants are the recipe as it is, the same without the state, and the same with one camera. What exists is kept.
"""

import argparse
import json
import os
import shutil
import time
from pathlib import Path

from nanovwm import collect, train
from nanovwm.cli.main import main as command

CAMERAS = ["front", "wrist"]
RECIPE = {"data.camera": CAMERAS, "data.stride": 2}  # the stride that it chooses for the default


def variants(out):
    tokenizer = out / "default/stages/tokenizer"  # it never sees the state, so it need not be trained again
    return {
        "default": {},
        "no-state": {"model.states": False, "model.tokenizer": str(tokenizer)},
        "one-camera": {"data.camera": "front"},
    }


def collected(folder, count, seed):
    if not folder.exists():
        os.environ.setdefault("MUJOCO_GL", "osmesa")
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        collect("bench.arm_env:Arm-v0", partial, count, "bench.arm_env:explore", (48, 64), seed, camera=CAMERAS)
        partial.rename(folder)
    return folder


def scored(run, episodes, unseen, overrides):
    if not (run / "model").exists():
        began = time.perf_counter()
        train(
            "lerobot", {"data.path": str(episodes), "train.out": str(run), **RECIPE, **overrides}, resume=run.exists()
        )
        print(f"Trained {run} in {(time.perf_counter() - began) / 60:.1f} min")
    flags = ["--frames", "8", "--examples", "192", "--lpips", "off", "--fvd", "off", "--out", str(run / "eval")]
    assert command("eval", ["--model", str(run), "--data", str(unseen), *flags]) == 0
    report = json.loads((run / "eval/metrics.json").read_text())

    repeated = report["baselines"]["repeat_last"]
    views = report.get("views", {"front": {"model": report, "repeat_last": repeated}})
    cells = dict.fromkeys([*CAMERAS, "state"], "")
    for camera, scores in views.items():
        psnr = scores["model"]["psnr"]
        cells[camera] = f"{psnr:.2f} ({psnr - scores['repeat_last']['psnr']:+.2f})"
    if report["state_error"] is not None:
        cells["state"] = f"{report['state_error']:.4f} ({report['state_error'] / repeated['state_error']:.0%})"
    return cells.values()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="*", metavar="VARIANT")
    parser.add_argument("--out", type=Path, default=Path("runs/bench/robot"))
    args = parser.parse_args()
    known = variants(args.out)
    if not set(args.variants) <= known.keys():
        parser.error(f"the variants are {', '.join(known)}")

    episodes = collected(args.out / "episodes", 150, seed=0)
    unseen = collected(args.out / "unseen", 24, seed=1)
    rows = {name: scored(args.out / name, episodes, unseen, known[name]) for name in args.variants or known}
    print("\nIn brackets: against repeating the last frame (target: +5 dB) or the last state (target: under 50%)")
    print("| Model | PSNR, front | PSNR, wrist | State error |\n|---|---|---|---|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
