"""sample.py --play and eval.py's page: the server alone, and both pages in Chromium if it is installed."""

import base64
import http.client
import io
import json
import re
import threading
import urllib.request
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import WebDriverWait
from skimage.metrics import peak_signal_noise_ratio

from browser import chromium, emulate, playing, serving, status, steps
from nanovwm import WorldModel
from nanovwm.cli.flags import make_parser
from nanovwm.data import pushing
from nanovwm.models.spaces import DatasetInfo
from nanovwm.world.cli.inputs import load_model
from nanovwm.world.cli.play import make_game
from nanovwm.world.control import play
from nanovwm.world.control.pushing import locate
from recorded import CASES


def pushers(browser):
    """Where the pusher is on the model's canvas, and on the real world's."""
    script = (
        "return [...document.querySelectorAll('canvas')].map(c => [...c.getContext('2d').getImageData(0,0,32,32).data])"
    )
    return locate(torch.tensor(browser.execute_script(script)).view(2, 32, 32, 4).movedim(3, 1) / 255)[0].numpy()


@pytest.fixture(scope="module")
def address():
    with serving(game_for("--temperature", 0)) as address:
        yield address


@pytest.mark.slow
def test_the_command_serves_at_the_address_that_it_prints():
    with playing() as address:
        assert post(address, "/reset")["step"] == 0


def port_of(address):
    return urlsplit(address).port


def ask(address, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port_of(address), timeout=20)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("GET" if body is None else "POST", f"{path}?{urlsplit(address).query}", body, headers)
    response = connection.getresponse()
    return response.status, response.read()


def test_every_request_needs_the_token_and_nothing_gives_it_away(address, capfd):
    plain, token = address.split("?token=")
    with serving(game_for()) as other:
        others_token = other.split("?token=")[1]
    for wrong in (plain, f"{plain}?token=", address[:-1], f"{plain}?token={others_token}"):
        for path, body in (("/", None), ("/reset", "{}"), ("/step", '{"action": [0, 0]}'), ("/nothing", None)):
            code, answer = ask(wrong, path, body)
            assert code == 403 and token[:-1].encode() not in answer
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as page:
        assert (page.headers["Referrer-Policy"], page.headers["Cache-Control"]) == ("same-origin", "no-store")
    assert len(token) >= 32 and token[:-1] not in "".join(capfd.readouterr())


def test_the_server_answers_only_its_own_page(address):
    move = json.dumps({"action": [1, 0]})
    assert ask(address, "/reset", '{"again": true}')[0] == 200 and b"//" not in re.sub(
        rb"\s//.*", b"", ask(address, "/")[1]
    )
    assert ask(address, "/", Host=f"example.test:{port_of(address)}")[0] == 403
    for origin in ("http://example.test", "null", f"http://127.0.0.1:{port_of(address) + 1}"):
        assert ask(address, "/step", move, Origin=origin)[0] == 403
    assert ask(address, "/step", move, Content_Length="1000000000")[0] == 413
    assert ask(address, "/step", move, Content_Length="-1")[0] == 411
    assert ask(address, "/../play.py")[0] == 404
    for bad in ("{", "[]", "{}", '{"action": [1]}', '{"action": [NaN, 0]}', '{"action": "up"}', "[" * 4000):
        assert ask(address, "/step", bad)[0] == 400
    answer = json.loads(ask(address, "/step", move, Origin=f"http://127.0.0.1:{port_of(address)}")[1])
    assert answer["step"] == 1 and answer["model"]["reward"] == pytest.approx(answer["real"]["reward"], abs=0.15)


def game_for(*flags):
    args = make_parser("sample", None).parse_args(["--play", "--device", "cpu", *map(str, flags)])
    return make_game(load_model(args.model, args), args)


def post(address, path, **request):
    code, body = ask(address, path, json.dumps(request))
    return json.loads(body) if code == 200 else code


def pixels(screen):
    return np.frombuffer(base64.b64decode(screen["pixels"]), np.uint8).reshape(32, 32, 3)


def test_a_busy_port_is_named(address, refusal):
    assert f"--port {port_of(address)} can't be used" in refusal("sample", "--play", "--port", port_of(address))


@pytest.mark.usefixtures("models_loaded_once")
def test_new_starts_go_through_an_episode_of_ones_own(episode_file):
    path = episode_file(frames=20)
    game = game_for("--input", path, "--start", 15)
    for number, step in enumerate([15, 17, 19, 0, 2]):
        view = game.reset({"again": number == 0})
        assert np.array_equal(pixels(view["model"]), np.load(path)["image"][step])
        assert view["start"] == f"step {step} of {path}"
    assert game.step({"action": [0, 1]})["real"] is None
    assert game.reset({"again": True})["start"] == view["start"]


@pytest.mark.usefixtures("models_loaded_once")
def test_the_block_starts_in_the_open_unless_an_episode_and_a_step_are_chosen():
    game = game_for()
    firsts = set()
    for number in range(8):
        frame = pixels(game.reset({"again": number == 0})["real"])
        firsts.add(frame.tobytes())
        is_block = (frame[:, :, None] == pushing.BLOCKS).all(axis=3).any(axis=2)
        assert is_block[7:-7, 7:-7].sum() == is_block.sum() > 30  # the pusher is 7 pixels across
    assert len(firsts) == 8

    view = game_for("--episode", 5, "--start", 9).reset({"again": True})
    (episode,) = pushing.trajectories(6, 12, held_out=True)[5:]
    assert np.array_equal(pixels(view["model"]), episode.frames(32)[9])
    assert np.array_equal(pixels(view["real"]), episode.frames(32)[9])


@pytest.mark.parametrize(
    "flags",
    [
        "--out x.gif",
        "--fps 9",
        "--frames 3",
        "--samples 2",
        "--goal",
        "--camera top",
        "--no-center-crop",
        "--start 1001",
    ],
)
@pytest.mark.usefixtures("models_loaded_once")
def test_flags_that_play_cant_use_are_refused(refusal, address, flags):
    said = refusal(
        "sample", "--play", "--port", port_of(address), *flags.split()
    )  # a busy port, so that it could never serve
    assert flags.split()[0].replace("--no-", "--") in said


@pytest.mark.usefixtures("models_loaded_once")
def test_each_tab_has_a_game_and_the_longest_idle_is_dropped(monkeypatch):
    monkeypatch.setattr(play, "MAX_TABS", 2)
    with serving(game_for()) as address:
        first = post(address, "/reset", again=True, tab="a")
        assert post(address, "/reset", tab="b")["real"] != first["real"]
        assert [post(address, "/step", action=[1, 0], tab=tab)["step"] for tab in "baa"] == [1, 1, 2]
        assert post(address, "/reset", again=True, tab="c")["real"] == first["real"]
        assert post(address, "/step", action=[1, 0], tab="b") == 410
        assert post(address, "/step", action=[1, 0], tab="a")["step"] == 3
        assert post(address, "/reset", tab=["a"]) == 400


def recorded_as(model, **changes):
    metadata = replace(model.metadata, datasets={"mine": replace(model.dataset, **changes)})
    return WorldModel(model.tokenizer, model.dynamics, metadata, tuned=False)


@pytest.mark.parametrize(("low", "has_states"), [(20, False), (0, False), (-100, True)])
def test_a_position_begins_at_the_episodes_own_and_holds_still(episode_file, low, has_states):
    actions = np.stack([np.linspace(50, 60, 11), np.resize([0.5, -0.5], 11)], axis=1)  # a joint, and a move
    states = np.cumsum(np.vstack([[0, 0], actions]), axis=0)
    states[:, 0] = np.arange(48.5, 60)  # it lags a little behind its command
    path = episode_file(action=actions, state=states if has_states else None)
    args = make_parser("sample", None).parse_args(["--play", "--input", str(path), "--start", "4"])
    model = recorded_as(load_model(args.model, args), action_low=(low, -1), action_high=(low + 200, 2))
    game = make_game(model, args)
    taken = [game.step({"action": push})["action"] for push in ([0, 0], [-1, 1], [0, 0], [0.5, -1])]
    assert taken == [[53, 0], [48, 2], [48, 0], [50.5, -1]]
    assert game.reset({"again": True})["action"] == [53, 0]


def test_no_step_is_taken_after_an_ending(tiny):
    head = tiny.dynamics.termination_linear = torch.nn.Linear(tiny.dynamics.llm.config.hidden_size, 1)
    torch.nn.init.constant_(head.bias, 100)
    model = recorded_as(tiny, terminations=True)
    game = play.Game(model, model.start, play.Starts(torch.rand(1, model.context_frames, 3, *model.frame_size)))
    wait = {"action": [0] * game.axes}
    assert game.step(wait)["has_ended"]
    with pytest.raises(ValueError, match="has ended"):
        game.step(wait)
    assert not game.reset({})["has_ended"] and game.step(wait)["step"] == 1


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def wait(browser, condition):
    WebDriverWait(browser, 30, 0.03).until(lambda _: condition())


def keys(browser):
    return webdriver.ActionChains(browser, duration=0)


def text(browser, selector="body"):
    return browser.execute_script("return document.querySelector(arguments[0]).innerText", selector)


def places(browser):
    """Where each button is on the page."""
    return [button.rect for button in browser.find_elements("tag name", "button")]


def open_game(browser, address, width=1000, height=800):
    emulate(browser, width, "light", height)
    browser.get(address)
    wait(browser, lambda: steps(browser) == 0)


def assert_fits_a_phone_in_both_themes(browser):
    script = """
        const style = getComputedStyle(document.body);
        const scrolls = [document.documentElement, ...document.querySelectorAll(".wide")];
        return [style.color, style.backgroundColor, scrolls.filter(box => box.scrollWidth > box.clientWidth).length]"""
    for theme, sign in (("light", 1), ("dark", -1)):
        emulate(browser, 375, theme)
        ink, paper, overflowing = browser.execute_script(script)
        ink, paper = (np.mean([int(part) for part in re.findall(r"\d+", colour)]) for colour in (ink, paper))
        assert sign * (paper - ink) > 150 and overflowing == 0


@pytest.mark.slow
def test_keys_and_the_mouse_steer_both_worlds(browser, address):
    open_game(browser, address)
    start = pushers(browser)
    key, sign = (Keys.ARROW_RIGHT, 1) if start[1, 0] < 0.5 else (Keys.ARROW_LEFT, -1)
    keys(browser).key_down(key).perform()
    wait(browser, lambda: steps(browser) >= 4)
    keys(browser).key_up(key).perform()
    assert ((pushers(browser) - start)[:, 0] * sign > 0.12).all()

    keys(browser).send_keys("r").perform()
    wait(browser, lambda: steps(browser) == 0)
    assert np.array_equal(pushers(browser), start)
    sign = 1 if start[1, 1] < 0.5 else -1
    keys(browser).click_and_hold(browser.find_element("tag name", "canvas")).move_by_offset(0, 80 * sign).perform()
    wait(browser, lambda: steps(browser) >= 4)
    keys(browser).release().perform()
    assert ((pushers(browser) - start)[:, 1] * sign > 0.12).all()

    said = text(browser)
    for words in ("push the square block", "how near the block is to the middle", "+ right (→ D)", "− up (↑ W)"):
        assert words in said
    assert "prediction" in text(browser, "#model") and "ending" not in said
    assert_fits_a_phone_in_both_themes(browser)


@pytest.mark.slow
def test_a_second_tab_leaves_the_first_and_holding_n_is_one_new_start(browser, address):
    open_game(browser, address)
    keys(browser).send_keys("d").perform()
    wait(browser, lambda: steps(browser) >= 1)
    first_tab = browser.current_window_handle
    browser.switch_to.new_window("tab")
    open_game(browser, address)

    before = text(browser, "#start")
    press = "document.body.dispatchEvent(new KeyboardEvent('keydown', {bubbles: true, ...arguments[0]}))"
    browser.execute_script(press, {"code": "KeyN"})
    wait(browser, lambda: text(browser, "#start") != before)
    after = text(browser, "#start")
    browser.execute_script(press, {"code": "KeyN", "repeat": True})
    keys(browser).send_keys("d").perform()  # a reset would be sent before this step
    wait(browser, lambda: steps(browser) >= 1)
    assert text(browser, "#start") == after

    browser.close()
    browser.switch_to.window(first_tab)
    taken = steps(browser)
    keys(browser).send_keys("d").perform()
    wait(browser, lambda: steps(browser) > taken)


@contextmanager
def watched(browser, tiny, inputs, **dataset):
    """Plays `tiny` with an action layer of `inputs` inputs. Yields the list of the actions that the model is given."""
    dynamics = tiny.dynamics
    dynamics.action_size = inputs
    dynamics.action_linear = torch.nn.Linear(inputs, dynamics.llm.config.hidden_size)
    metadata = replace(tiny.metadata, datasets={"mine": DatasetInfo(**dataset)})
    model = WorldModel(tiny.tokenizer, dynamics, metadata, tuned=False)
    actions = []

    def start(context, states):
        state = model.start(context, states=states)
        step = state.step
        state.step = lambda action: actions.append(action[0].tolist()) or step(action)
        return state

    context = torch.rand(1, model.context_frames, 3, model.resolution, model.resolution)
    with serving(play.Game(model, start, play.Starts(context))) as address:
        open_game(browser, address)
        yield actions


@pytest.mark.slow
def test_every_axis_can_be_reached_and_a_focused_control_keeps_its_keys(browser, tiny):
    names = (*"abcdefgh", "<b>grip")
    with watched(browser, tiny, 9, action_low=(-10,) * 9, action_high=(5,) * 9, action_names=names) as actions:
        assert "Axis 8: <b>grip\n-10 to 5" in text(browser, "#controls")
        browser.find_element("id", "axis-8-0").click()
        wait(browser, lambda: actions)
        assert actions[0] == pytest.approx([0] * 8 + [-6])
        assert text(browser, "#axis-7-1") == "+ (L)"
        keys(browser).send_keys("l").perform()
        wait(browser, lambda: actions[-1] == pytest.approx([0] * 7 + [3, 0]))

        slider = browser.find_element("tag name", "input")
        slider.send_keys(Keys.ARROW_RIGHT * 8)
        assert slider.get_property("value") == "1"
        browser.find_element("id", "again").send_keys(Keys.SPACE)
        wait(browser, lambda: steps(browser) == 0)
        browser.find_element("id", "axis-8-1").send_keys(Keys.SPACE)
        wait(browser, lambda: steps(browser) == 1)
        assert actions[-1] == [0] * 8 + [5]
        assert all(action[0] == 0 and any(action) for action in actions)  # no arrow steered, and no Space waited
        assert_fits_a_phone_in_both_themes(browser)


@pytest.mark.slow
def test_every_discrete_action_can_be_reached_and_an_ending_is_shown(browser, tiny):
    head = tiny.dynamics.termination_linear = torch.nn.Linear(tiny.dynamics.llm.config.hidden_size, 1)
    torch.nn.init.zeros_(head.weight)
    torch.nn.init.constant_(head.bias, np.log(1 / 3))
    with watched(browser, tiny, 18, action_size=1, action_choices=18, terminations=True) as actions:
        before = places(browser)
        browser.find_element("id", "choice-17").click()
        wait(browser, lambda: steps(browser) >= 1)
        assert actions[0] == [17] and "ending 25%" in text(browser, "#model") and "task ended at" not in text(browser)

        torch.nn.init.constant_(head.bias, np.log(9))
        keys(browser).send_keys("3").perform()
        wait(browser, lambda: actions[-1] == [3] and "task ended at step" in text(browser))
        assert "ending 90%" in text(browser, "#model") and places(browser) == before
        taken = len(actions)
        keys(browser).key_down("4").pause(0.3).key_up("4").perform()
        assert len(actions) == taken and "task ended at step" in text(browser)
        keys(browser).send_keys("r").perform()
        wait(browser, lambda: status(browser) == "Step 0.")
        assert "task ended at" not in text(browser)


@pytest.mark.slow
def test_the_newer_of_two_held_digits_wins(browser, tiny):
    with watched(browser, tiny, 4, action_size=1, action_choices=4) as actions:
        for press, wanted in (
            ("key_down 1", 1),
            ("key_down 3", 3),
            ("key_down 9", 3),
            ("key_down 2", 2),
            ("key_up 2", 3),
        ):
            method, key = press.split()
            getattr(keys(browser), method)(key).perform()
            seen = len(actions)
            wait(browser, lambda seen=seen: len(actions) > seen + 2)
            assert actions[-1] == [wanted]
        keys(browser).reset_actions()


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("is_robot", [False, True])
def test_the_buttons_stay_put_and_all_is_in_sight(browser, width, is_robot):
    robot = ["--model", CASES / "v3/world", "--input", CASES / "v3/episodes", "--episode", 0]
    game = game_for(*robot) if is_robot else game_for()
    if is_robot:
        game.model.states = replace(game.model.states, names=("elbow", "<b>wrist", "gripper"))
    with serving(game) as address:
        open_game(browser, address, width, 640)
        before = places(browser)
        browser.find_element("id", "axis-0-1").click()
        wait(browser, lambda: steps(browser) > 0)
        assert places(browser) == before
        start = text(browser, "#start")
        browser.find_element("id", "next").click()
        wait(browser, lambda: text(browser, "#start") != start)
        assert places(browser) == before

        in_sight = [*before, browser.find_element("id", "view").rect]
        assert all(box["y"] + box["height"] <= 640 and box["x"] + box["width"] <= width for box in in_sight)
        if is_robot:
            assert re.fullmatch(r"elbow\t\d+\n<b>wrist\t[\d.]+e-4\ngripper\t7", text(browser, "#view #robot table"))


@pytest.mark.slow
@pytest.mark.parametrize("part", ["input", "output"])
def test_the_arrows_steer_after_a_click_on_strength(browser, address, part):
    open_game(browser, address)
    keys(browser).click(browser.find_element("tag name", part)).pause(0.1).perform()
    strength = text(browser, "output")
    keys(browser).send_keys(Keys.ARROW_RIGHT).perform()
    wait(browser, lambda: steps(browser) >= 1)
    assert text(browser, "output") == strength


@pytest.mark.slow
def test_a_hung_server_shows_no_frame_rate(browser, address, monkeypatch):
    open_game(browser, address)
    before = places(browser)
    keys(browser).key_down(Keys.SPACE).perform()
    wait(browser, lambda: "frames a second" in status(browser))
    released, step = threading.Event(), play.Game.step
    monkeypatch.setattr(play.Game, "step", lambda *arguments: released.wait(60) and step(*arguments))
    wait(browser, lambda: "Waiting for the server" in status(browser))
    assert "frames a second" not in status(browser) and places(browser) == before
    keys(browser).key_up(Keys.SPACE).perform()
    released.set()
    wait(browser, lambda: re.fullmatch(r"Step \d+\.", status(browser)))


@pytest.mark.parametrize("frames", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_the_report_stands_alone_and_its_headings_score_its_sheets(browser, run, frames):
    run("eval", "--data", "pushing", "--examples", 2, "--samples", 2, "--frames", frames, "--out", "out")
    emulate(browser, 1000, "light")
    browser.get(Path("out/report.html").rename("alone.html").resolve().as_uri())
    drawn = browser.execute_script("return [...document.images].filter(image => image.naturalWidth).length")
    assert drawn == 2 * (2 + frames)  # for each clip: the GIF, the context and every frame
    assert browser.execute_script("return document.querySelector('svg polygon').getBBox().width") > 200
    said = text(browser)
    for words in ("A ceiling", "frame, repeated", "another clip's actions", "PSNR\nhigher is", "MSE\nlower is"):
        assert words in said

    script = "return [...document.querySelectorAll('.sheet')].map(s => [...s.querySelectorAll('img')].map(i => i.src))"
    headings = re.findall(r"rollout: ([\d.]+) dB", said)
    for heading, sources in zip(headings, browser.execute_script(script), strict=True):
        psnr = []
        for source in sources[1:]:  # after the context frame
            column = np.array(Image.open(io.BytesIO(base64.b64decode(source.split(",")[1]))))
            truth, prediction, _ = column.reshape(3, 33, 32, 4)[:, 1:, :, :3]
            psnr.append(min(peak_signal_noise_ratio(truth, prediction), 50))
        assert float(heading) == pytest.approx(np.mean(psnr), abs=0.006)

    assert_fits_a_phone_in_both_themes(browser)
    assert browser.execute_script("return Math.min(...[...document.images].map(image => image.width))") >= 64
