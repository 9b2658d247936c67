"""`make gpu-check`: prove the GPU path in ten minutes, with no network, and print a table. See docs/speed.md.

Each check has a process of its own and a time limit, so a crash or a hang costs only that check. A check is a function
that yields lines for the table, and raises if it fails. This file imports no torch, so it can say if that is missing.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOTAL_SECONDS = 590
STAND_IN_SLOWNESS = 5  # they run every operator through Python, perhaps on a busy laptop, so they get longer
RESULT = "result: "
# Each check's module, and its limit in seconds. The limits allow for a slow start, so they add up to over the total.
CHECKS = {
    "machine": ("setup", 60),
    "recorded": ("decoding", 60),
    "graphs": ("decoding", 120),
    "text": ("decoding", 45),
    "fallback": ("decoding", 30),
    "seeds": ("decoding", 30),
    "planning": ("decoding", 60),
    "attention": ("decoding", 30),
    "speed": ("speed", 120),
    "commands": ("runs", 60),
    "training": ("runs", 120),
    "options": ("runs", 60),
    "control": ("runs", 60),
    "parallel": ("runs", 60),
    "compiled": ("runs", 150),
}


def command_for(name, stand_ins):
    module, _ = CHECKS[name]
    code = f"from gpu_check import setup, {module}; setup.run({module}.{name}, {stand_ins})"
    return [sys.executable, "-u", "-c", code]


def run_check(command, seconds, log):
    """Run `command` in an empty folder, with its output in the file `log`. Return a verdict, and lines to show."""
    if seconds <= 0:
        return "NOT RUN", ["the time for all checks was over"]
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory() as folder, log.open("w") as file:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file, process_group=0)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any workers that it started
            process.wait()

    lines = log.read_text(errors="replace").strip().splitlines()
    results = [line.partition(RESULT)[2] for line in lines if RESULT in line]
    if status == 0:
        return "passed", results
    if status is None:
        return "FAILED", [*results, f"it was stopped after {seconds:.0f} s"]
    if status < 0 or not lines:
        return "FAILED", [*results, f"it died with status {status}"]
    if RESULT not in lines[-1]:  # it failed before it could say why, such as at an import
        results.append(lines[-1])
    return "FAILED", results


def main(argv=None):
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--stand-ins", action="store_true", help="use a pretend GPU and graphs, and small models")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="the folder for the table and logs")
    args = parser.parse_args(argv)
    for name in args.checks:
        if name not in CHECKS:
            parser.error(f"there is no check called {name!r}. The checks are {', '.join(CHECKS)}.")
    names = [name for name in CHECKS if name == "machine" or name in args.checks or not args.checks]

    args.out.mkdir(parents=True, exist_ok=True)
    slowness = STAND_IN_SLOWNESS if args.stand_ins else 1
    deadline = time.monotonic() + TOTAL_SECONDS * slowness
    failed = []
    with (args.out / "results.md").open("w") as table:

        def show(row):
            print(row, flush=True)
            print(row, file=table, flush=True)

        show("| Check | Result | Seconds | Details |\n|---|---|---|---|")
        for name in names:
            _, limit = CHECKS[name]
            limit *= slowness
            began = time.monotonic()
            command = command_for(name, args.stand_ins)
            verdict, lines = run_check(command, min(limit, deadline - began), args.out / f"{name}.log")
            details = "<br>".join(lines).replace("|", "\\|")
            show(f"| `{name}` | {verdict} | {time.monotonic() - began:.0f} | {details} |")
            if verdict != "passed":
                failed.append(name)
            if "machine" in failed:  # every other check would fail for the same reason
                break

    outcome = f"Not passed: {', '.join(failed)}" if failed else "All passed"
    print(f"\n{outcome}. The table and each check's log are in {args.out}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
