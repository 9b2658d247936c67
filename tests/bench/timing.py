"""What the benchmarks share: a clock, peak memory, and the peers' models."""

import multiprocessing
import platform
import re
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

ROUNDS, ENOUGH_SECONDS = 5, 25


def race(*, rounds=ROUNDS, **runs):
    """The median seconds of each function. They take turns, so that a drift in the machine's speed hits all alike."""
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            if sum(times[name]) < ENOUGH_SECONDS:
                began = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - began)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def row(what, ours, peer, theirs, target):
    verdict = f" (target {target}x{', MISSED' * (theirs / ours < target)})" if target else ""
    print(f"| {what} | {ours:.3g} s | {peer} | {theirs:.3g} s | {theirs / ours:.2f}x{verdict} |")


def header():
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    cpu, isa = names[0] if names else platform.processor(), torch.backends.cpu.get_cpu_capability()
    print(f"{cpu}, {isa}, {torch.get_num_threads()} threads, torch {torch.__version__}, float32\n")
    print("| Work | nanovwm | Peer | Its time | Ratio |\n|---|---|---|---|---|")


def measured(function, *arguments):
    function(*arguments)
    # Not getrusage, whose figure a new process inherits from its parent.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def measured_private(function, *arguments):
    """The kernel keeps no peak of this, so a thread watches it. A mapped file's pages are the kernel's, not ours."""
    seen = []

    def watch():
        while True:
            seen.append(int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]))
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    function(*arguments)
    return max(seen) * 1024 / 1e9


def peak_gigabytes(function, *arguments, private=False):
    """The peak resident memory of a new process that calls `function`. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured_private if private else measured, function, *arguments).result()


def transformers_llama(llama, **options):
    """transformers' model with the sizes and weights of ours."""
    import transformers

    transformers.logging.set_verbosity_error()
    sizes = {key: value for key, value in vars(llama.config).items() if value is not None} | options
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, bos_token_id=None, eos_token_id=None))
    theirs.load_state_dict(llama.state_dict())
    return theirs
