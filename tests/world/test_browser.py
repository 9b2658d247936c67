"""sample.py --play and eval.py's page: the server alone, and both pages in Chromium if it is installed."""

import http.client
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import WebDriverWait

from browser import chromium, playing, steps
from nanovwm.world.metrics.control import locate


def pushers(browser):
    """Where the pusher is on the model's canvas, and on the real world's."""
    script = (
        "return [...document.querySelectorAll('canvas')].map(c => [...c.getContext('2d').getImageData(0,0,32,32).data])"
    )
    return locate(torch.tensor(browser.execute_script(script)).view(2, 32, 32, 4).movedim(3, 1) / 255)[0].numpy()


@pytest.fixture(scope="module")
def port():
    with playing("--temperature", 0) as port:
        yield port


def ask(port, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    connection.request(
        "GET" if body is None else "POST", path, body, {k.replace("_", "-"): v for k, v in headers.items()}
    )
    response = connection.getresponse()
    return response.status, response.read()


def test_the_server_answers_only_its_own_page(port):
    move = json.dumps({"action": [1, 0]})
    assert ask(port, "/reset", '{"again": true}')[0] == 200 and b"//" not in re.sub(rb"\s//.*", b"", ask(port, "/")[1])
    assert ask(port, "/", Host=f"example.test:{port}")[0] == 403
    for origin in ("http://example.test", "null", f"http://127.0.0.1:{port + 1}"):
        assert ask(port, "/step", move, Origin=origin)[0] == 403
    assert ask(port, "/step", move, Content_Length="1000000000")[0] == 413
    assert ask(port, "/step", move, Content_Length="-1")[0] == 411
    assert ask(port, "/../play.py")[0] == 404
    for bad in ("{", "[]", "{}", '{"action": [1]}', '{"action": [NaN, 0]}', '{"action": "up"}', "[" * 4000):
        assert ask(port, "/step", bad)[0] == 400
    answer = json.loads(ask(port, "/step", move, Origin=f"http://127.0.0.1:{port}")[1])
    assert answer["step"] == 1 and answer["model"]["reward"] == pytest.approx(answer["real"]["reward"], abs=0.15)


def test_an_episode_of_ones_own_plays_alone_and_a_busy_port_is_named(port, episode_file, refusal):
    with playing("--input", episode_file()) as other:
        assert json.loads(ask(other, "/step", '{"action": [0, 1]}')[1])["real"] is None
    assert f"--port {port} can't be used" in refusal("sample", "--play", "--port", port)


def test_keys_and_the_mouse_steer_both_worlds(port):
    with chromium() as browser:
        browser.get(f"http://127.0.0.1:{port}/")
        wait = WebDriverWait(browser, 30, 0.02).until
        wait(lambda _: steps(browser) == 0)
        start = pushers(browser)
        key, sign = (Keys.ARROW_RIGHT, 1) if start[1, 0] < 0.5 else (Keys.ARROW_LEFT, -1)
        webdriver.ActionChains(browser).key_down(key).perform()
        wait(lambda _: steps(browser) >= 4)
        webdriver.ActionChains(browser).key_up(key).perform()
        assert ((pushers(browser) - start)[:, 0] * sign > 0.12).all()

        webdriver.ActionChains(browser).send_keys("r").perform()
        wait(lambda _: steps(browser) == 0)
        assert np.array_equal(pushers(browser), start)
        sign = 1 if start[1, 1] < 0.5 else -1
        canvas = browser.find_element("tag name", "canvas")
        webdriver.ActionChains(browser).click_and_hold(canvas).move_by_offset(0, 80 * sign).perform()
        wait(lambda _: steps(browser) >= 4)
        assert ((pushers(browser) - start)[:, 1] * sign > 0.12).all()


def test_the_report_draws_with_no_other_file(run):
    run("eval", "--data", "pushing", "--examples", 3, "--out", "out")
    with chromium() as browser:
        browser.get(Path("out/report.html").rename("alone.html").resolve().as_uri())
        assert browser.execute_script("return [...document.images].filter(image => image.naturalWidth).length") == 6
        assert browser.execute_script("return document.querySelector('svg polygon').getBBox().width") > 200
