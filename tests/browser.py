"""Run `sample.py --play`, and open pages in headless Chromium."""

import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from selenium import webdriver

from nanovwm.world.control.play import make_server
from tiny_runs import ROOT


@contextmanager
def playing(*flags):
    """Yields the address of a running `sample.py --play`."""
    command = [sys.executable, ROOT / "sample.py", "--play", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


@contextmanager
def serving(game):
    """Yields the address at which this process serves `game`."""
    server, address = make_server(game, 0)
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield address
        finally:
            server.shutdown()


@contextmanager
def chromium():
    binary, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = "--headless --disable-gpu --disable-quic --disable-background-networking --disable-component-update"
    for flag in [*flags.split(), "--window-size=1000,800"] + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def emulate(browser, width, theme, height=800):
    """Gives the page a screen of `width` pixels, and a reader who prefers the "light" or the "dark" `theme`."""
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    preference = {"name": "prefers-color-scheme", "value": theme}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [preference]})


def status(browser):
    return browser.find_element("id", "status").text


def steps(browser):
    found = re.match(r"Step (\d+)", status(browser))
    return int(found[1]) if found else -1
