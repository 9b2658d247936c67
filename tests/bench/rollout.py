"""Rollouts at the published 64 px size, beside transformers' LLaMA and diffusers' decoder.

Our time is all of `rollout`, so it includes encoding the context frame. The peers are handed its tokens.
With the argument `quick`, it only sets int8 and float32 beside `tuned=False`.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from bench.precision import PRECISIONS
from bench.timing import header, peak_gigabytes, race, row, transformers_llama
from nanovwm import WorldModel
from nanovwm.fast.tokenizer import copy_sharing_weights
from nanovwm.models.spaces import Metadata
from recorded import write_case

FRAMES = 15
DRAW = {"do_sample": True, "temperature": 1.0, "top_k": 100}


def inputs(model):
    torch.manual_seed(0)
    return torch.rand(1, 1, 3, 64, 64), torch.randn(1, FRAMES, model.action_size)


def generate_each_frame(llama, dynamics, ids, actions):
    """As iVideoGPT rolls out with actions: a `generate` call a frame, each on the embeddings of the whole history."""
    layout, embed = dynamics.layout, llama.get_input_embeddings()
    history = embed(ids)
    for action in actions.unbind(1):
        separator = embed.weight[layout.frame_separator] + dynamics.action_linear(action)
        history = torch.cat([history, separator[:, None].expand(len(ids), 1, -1)], 1)
        codes = llama.generate(inputs_embeds=history, max_new_tokens=layout.frame_tokens, **DRAW)
        history = torch.cat([history, embed(codes)], 1)
    assert history.shape[1] == layout.length(actions.shape[1])


def generate_once(llama, layout, ids, frames):
    """The most that transformers can do: one call, which has no way to take actions."""
    prompt = torch.nn.functional.pad(ids, (0, 1), value=layout.frame_separator)
    assert llama.generate(prompt, max_length=layout.length(frames), **DRAW).shape[1] == layout.length(frames)


def generation(model, samples, targets):
    context, actions = inputs(model)
    llama, ids = transformers_llama(model.dynamics.llm).eval(), model.tokenize(context).expand(samples, -1)
    model.rollout(context, actions[:, :1], samples=samples, decode=False)  # warm both up
    generate_once(llama, model.dynamics.layout, ids, 1)
    times = race(
        ours=lambda: model.rollout(context, actions, samples=samples, decode=False),
        once=lambda: generate_once(llama, model.dynamics.layout, ids, FRAMES),
        each=lambda: generate_each_frame(llama, model.dynamics, ids, actions),
    )
    what = f"{FRAMES} frames of codes, {samples} sample{'s' * (samples > 1)}"
    row(what, times["ours"], "`generate` once a frame", times["each"], targets[0])
    row(what, times["ours"], "one `generate` call", times["once"], targets[1])


def masked(model, samples, target):
    context, actions = inputs(model)
    models = {
        "ours": WorldModel(model.tokenizer, model.dynamics, Metadata(decoding="maskgit", passes=4)),
        "peer": model,
    }
    for one in models.values():
        one.rollout(context, actions[:, :1], samples=samples, decode=False)
    times = race(
        **{name: partial(one.rollout, context, actions, samples=samples, decode=False) for name, one in models.items()}
    )
    what = f"{FRAMES} masked frames of 4 passes, {samples} sample{'s' * (samples > 1)}"
    row(what, times["ours"], "ours, a code at a time", times["peer"], target)


def plans(model):
    """Ours includes the rewards. The peer only generates the codes, and would need another pass for them."""
    dynamics = copy_sharing_weights(model.dynamics)
    dynamics.reward_linear = torch.nn.Linear(dynamics.llm.config.hidden_size, 1)
    model = WorldModel(model.tokenizer, dynamics, model.metadata)
    context, actions = inputs(model)[0], torch.randn(1, 64, 5, model.action_size)
    llama, ids = transformers_llama(model.dynamics.llm).eval(), model.tokenize(context).expand(64, -1)

    def ours():
        branches = model.start(context).fork(64, frames=5)
        assert sum(branches.step(action, decode=False).rewards for action in actions.unbind(2)).shape == (1, 64)

    model.rollout(context, actions[:, :, :1], decode=False)  # packs the weights
    times = race(ours=ours, each=lambda: generate_each_frame(llama, model.dynamics, ids, actions[0]))
    row("Scoring 64 plans of 5 steps", times["ours"], "`generate` once a frame", times["each"], 12)


def memory_floor(model):
    """One sample can't be faster than reading the layers' weights from memory once a token."""
    weights = torch.cat([p.flatten() for p in model.dynamics.llm.model.layers.parameters()])
    seconds, tokens = race(read=weights.sum)["read"], FRAMES * model.dynamics.layout.frame_tokens
    print(f"\nReading the layers' weights {tokens} times, and nothing else: {tokens * seconds:.2f} s")


def decoding(model):
    from diffusers.models.autoencoders.vae import Decoder

    config = model.tokenizer.config
    theirs = Decoder(
        config.latent_channels,
        up_block_types=["UpDecoderBlock2D"] * len(config.block_out_channels),
        block_out_channels=config.block_out_channels,
        layers_per_block=config.layers_per_block,
        mid_block_add_attention=config.mid_block_add_attention,
    ).eval()
    theirs.load_state_dict(model.tokenizer.decoder.state_dict())
    ids, latents = model.tokenize(torch.rand(1, 16, 3, 64, 64)), torch.randn(16, config.latent_channels, 16, 16)
    model.detokenize(ids), theirs(latents[:2])
    times = race(ours=lambda: model.detokenize(ids), theirs=lambda: theirs(latents))
    row("Decoding 16 frames", times["ours"], "diffusers' `Decoder`", times["theirs"], 1.3)


def rollout_with_pixels(folder):
    model = WorldModel.from_pretrained(folder)
    model.rollout(*inputs(model), samples=16)


def in_turns(models, samples, frames, decode):
    """The seconds of each model's rollout. They take turns at every frame, since one rollout can take a minute."""
    context, actions = inputs(models["float32"])
    seconds = dict.fromkeys(models, 0.0)
    states = {}
    for frame in range(frames):
        for name, model in models.items():
            began = time.perf_counter()
            if frame == 0:
                states[name] = model.start(context, samples=samples)
            states[name].step(actions[:, frame], decode)
            seconds[name] += time.perf_counter() - began
    return seconds


def beside_reference(folder, precisions, frames_with_pixels):
    models = {name: WorldModel.from_pretrained(folder, **PRECISIONS[name]) for name in precisions}
    models["reference"] = WorldModel.from_pretrained(folder, tuned=False)
    in_turns(models, 1, 1, decode=True)  # packs the weights
    for what, samples, frames, decode in [
        ("of codes, 1 sample", 1, FRAMES, False),
        ("of codes, 16 samples", 16, FRAMES, False),
        ("with pixels, 16 samples", 16, frames_with_pixels, True),
    ]:
        seconds = in_turns(models, samples, frames, decode)
        for name in precisions:
            row(f"{frames} frames {what}, {name}", seconds[name], "`tuned=False`", seconds["reference"], None)


def full_state_with_pixels(folder, precision):
    """The most that a 16-sample rollout holds at once, apart from the frames that it returns."""
    model = WorldModel.from_pretrained(folder, **PRECISIONS[precision])
    context, actions = inputs(model)
    state = model.start(context, samples=16)
    for frame in range(FRAMES):
        state.step(actions[:, frame], decode=frame == FRAMES - 1)


def memory_by_precision(folder, precisions):
    peaks = [f"{name} {peak_gigabytes(full_state_with_pixels, folder, name):.2f} GB" for name in precisions]
    print(f"\nPeak memory of loading and 16 samples, the last frame with pixels: {', '.join(peaks)}")


@torch.no_grad()
def quick():
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_case("ivideogpt-64", Path(scratch))
        header()
        beside_reference(folder, ["float32", "int8"], frames_with_pixels=4)
        memory_by_precision(folder, ["float32", "int8"])


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_case("ivideogpt-64", Path(scratch))
        model = WorldModel.from_pretrained(folder)
        header()
        generation(model, 1, (2.5, 1.7))
        generation(model, 16, (15, 3.5))
        masked(model, 1, 1.3)
        masked(model, 16, 0)
        plans(model)
        decoding(model)
        beside_reference(folder, list(PRECISIONS), FRAMES)
        memory_floor(model)
        memory_by_precision(folder, list(PRECISIONS))
        peak = peak_gigabytes(rollout_with_pixels, folder)
        print(f"\nPeak memory of a 16-sample rollout with pixels: {peak:.2f} GB (target: under 3)")


if __name__ == "__main__":
    if sys.argv[1:] == ["quick"]:
        quick()
    else:
        main()
