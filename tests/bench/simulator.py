"""The demo model as a simulator: the cost and the drift of a long rollout, and how fast it plays."""

import shutil
import statistics
import time

import torch
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

from bench.timing import peak_gigabytes
from browser import chromium, playing, steps
from lasting import at_rest, played
from nanovwm import WorldModel
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.metrics.frames import score
from nanovwm.world.data.clips import Clips
from nanovwm.world.data.sources import pushing_sources

FRAMES, CLIPS, RUNS, SECONDS = 1000, 128, 200, 5


def episodes(count, frames):
    clips = Clips(pushing_sources(count, 1 + frames, 32, held_out=True), 1 + frames)
    return clips.pixels(range(count)), clips.steps(range(count))[0]


def step_times(frames):
    truth, actions = episodes(1, FRAMES)
    state, times = WorldModel.from_pretrained(DEMO_MODEL).start(truth[:, :1]), []
    for action in actions.unbind(1)[:frames]:
        began = time.perf_counter()
        state.step(action)
        times.append(time.perf_counter() - began)
    return times


def drift(model):
    truth, actions = episodes(CLIPS, 10 * model.horizon)
    guesses = {f"Temperature {t}": model.rollout(truth[:, :1], actions, temperature=t).frames[:, 0] for t in (1, 0)}
    print("\n| PSNR at frame (mean up to it) | " + " | ".join(str(k * model.horizon) for k in (1, 3, 10)) + " |")
    print("|---|---|---|---|")
    for name, guess in (guesses | {"Repeat last": truth[:, :1]}).items():
        psnr, ends = score(guess, truth[:, 1:])["psnr"].mean(0), [k * model.horizon for k in (1, 3, 10)]
        print(f"| {name} | " + " | ".join(f"{psnr[end - 1]:.1f} ({psnr[:end].mean():.1f})" for end in ends) + " |")


def lasting(model):
    print("\n| After a player's steps | Both objects whole | The pusher's median error | PSNR |\n|---|---|---|---|")
    for step, (whole, error, psnr, *_) in played(model, RUNS, [24, 100, 1000]).items():
        print(f"| {step} | {whole:.1%} | {error:.1f} px | {psnr:.1f} |")
    print(f"\nAfter 200 steps at rest: {at_rest(model, RUNS // 2, 200)[0]:.1f} dB (target: 25)")


def play():
    with playing() as address, chromium() as browser:
        browser.get(address)
        time.sleep(1)
        began, first = time.perf_counter(), steps(browser)
        keys = webdriver.ActionChains(browser, duration=0).key_down(Keys.SPACE)
        for key in (Keys.ARROW_RIGHT, Keys.ARROW_DOWN, Keys.ARROW_LEFT, Keys.ARROW_UP):
            keys.key_down(key).pause(SECONDS / 4).key_up(key)
        keys.perform()
        print(
            f"\nPlay, in Chromium: {(steps(browser) - first) / (time.perf_counter() - began):.1f} frames a second",
            end="",
        )
        print(" (target: 15; the page asks for at most 20)")


if __name__ == "__main__":
    with torch.no_grad():
        times = step_times(FRAMES)
        early, late = (1000 * statistics.mean(part) for part in (times[8:104], times[-96:]))
        print(
            f"A step with pixels takes {early:.1f} ms near the start of {FRAMES} frames, and {late:.1f} ms at the end"
        )
        short, long = (peak_gigabytes(step_times, frames, private=True) for frames in (100, FRAMES))
        print(f"Peak private memory: {short:.3f} GB after 100 frames, {long:.3f} GB after {FRAMES}")
        drift(WorldModel.from_pretrained(DEMO_MODEL))
        lasting(WorldModel.from_pretrained(DEMO_MODEL))
    play() if shutil.which("chromedriver") else print("\nPlay is not timed: it needs chromium and chromedriver")
