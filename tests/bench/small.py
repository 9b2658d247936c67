"""The bundled model's fast path against `tuned=False`."""

import statistics
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from bench.timing import header, race, row
from nanovwm import WorldModel
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.world.data.clips import Clips
from nanovwm.world.data.sources import pushing_sources

ROUNDS = 3
ROWS = 256
FRAMES = 10  # past the horizon of 8

clips = Clips(pushing_sources(ROWS, 1 + FRAMES, 32, held_out=True), 1 + FRAMES)
PIXELS = clips.pixels(range(ROWS))
ACTIONS = clips.steps(range(ROWS))[0]


def stepping(rows, frames, decode, resets=0):
    """Return a workload: it prepares a model's state, and yields the codes of each step that is to be timed."""

    def work(model):
        state = model.start(PIXELS[:rows, :1])
        yield
        for t in range(frames):
            yield state.step(ACTIONS[:rows, t], decode=decode).codes
            chosen = [(t * resets + i) % rows for i in range(resets)]
            if chosen:
                state.reset(chosen, PIXELS[chosen, :1])

    return work


def planning(model):
    state = model.start(PIXELS[:8, :1], temperature=0)
    for t in range(2):
        state.observe(PIXELS[:8, t + 1], ACTIONS[:8, t])
    yield
    branches = state.fork(64, 5)
    for t in range(5):
        yield branches.step(ACTIONS[:64, t].expand(8, -1, -1), decode=False).codes


def compare(what, work, ours, theirs, rounds=ROUNDS):
    """Print a row of the table. Return the seconds of both, and the share of frames whose codes are all the same."""
    times = ([], [])
    codes = [None, None]
    for _ in range(rounds):
        for i, model in enumerate((ours, theirs)):
            steps = work(model)
            next(steps)
            began = time.perf_counter()
            codes[i] = torch.stack(list(steps))
            times[i].append(time.perf_counter() - began)
    our_time, their_time = map(statistics.median, times)
    row(what, our_time, "`tuned=False`", their_time, None)
    return our_time, their_time, (codes[0] == codes[1]).all(dim=-1).float().mean().item()


def flops_per_frame(model, decode):
    """Return the arithmetic that a frame needs at the middle of the horizon, taken a code at a time."""
    config = model.dynamics.llm.config
    layout = model.dynamics.layout
    weights = sum(weight.numel() for weight in model.dynamics.llm.model.layers.parameters() if weight.ndim == 2)
    attention = 2 * config.num_hidden_layers * config.hidden_size * layout.length(model.horizon // 2)
    head = config.hidden_size * layout.dynamics_codes
    flops = 2 * ((1 + layout.frame_tokens) * (weights + attention) + layout.frame_tokens * head)
    if decode:
        tokenizer = model.tokenizer
        vectors = torch.zeros(1, 1, layout.frame_tokens, tokenizer.config.code_size)
        _, memory = tokenizer.decode_context(vectors)  # in this model, every frame has as many codes
        with FlopCounterMode(display=False) as counter:
            tokenizer.decode_future(vectors, memory)
        flops += counter.get_total_flops()
    return flops


def untrained(model):
    """Return `model` with new random weights in its transformer's matrices, so that Jacobi's guesses are wrong."""
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.dynamics.llm.named_parameters()):
        if weight.ndim == 2:
            weight.normal_(std=0.08, generator=generator)
    return model


def main():
    def both(prepare=lambda model: model):
        return [prepare(WorldModel.from_pretrained(DEMO_MODEL, tuned=tuned)) for tuned in (True, False)]

    models = both()
    header()
    one = compare(f"{FRAMES} steps of 1 row, with pixels", stepping(1, FRAMES, True), *models, rounds=7)
    many = compare(f"{FRAMES} steps of {ROWS} rows, without", stepping(ROWS, FRAMES, False), *models)
    results = [
        one,
        many,
        compare("8 contexts forked into 64 plans of 5 steps", planning, *models),
        compare("8 steps of 64 rows with pixels, 4 reset at each", stepping(64, 8, True, resets=4), *models),
        compare("An untrained transformer: 8 steps of 1 row", stepping(1, 8, False), *both(untrained)),
    ]
    print("\nFrames with the same codes, row by row: " + ", ".join(f"{same:.2%}" for _, _, same in results))

    square = torch.randn(1024, 1024)
    peak = 2 * 1024**3 / race(product=lambda: square @ square)["product"]
    print(f"A large matrix product reaches {peak / 1e9:.0f} GFLOP/s.")
    for name, rows, decode, (ours, theirs, _) in (("1 row", 1, True, one), (f"{ROWS} rows", ROWS, False, many)):
        frames = FRAMES * rows
        flops = flops_per_frame(models[0], decode)
        at_peak = frames * flops / peak
        print(
            f"{name}: {frames / ours:.0f} frames a second of {flops / 1e6:.1f} MFLOP, {at_peak / ours:.1%} of that. "
            f"`tuned=False`: {frames / theirs:.0f}, {at_peak / theirs:.1%}."
        )


if __name__ == "__main__":
    with torch.no_grad():
        main()
