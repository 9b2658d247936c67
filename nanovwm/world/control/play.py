"""Play a world model interactively in a browser, for `sample.py --play`.

A standard-library HTTP server serves play.html. The page posts each action to /step, and gets the next frame back.
Each browser tab names itself in its requests, and has a game of its own.

The server listens on 127.0.0.1 only. The machine's other users can still connect there, so every request needs the
secret token in the server's address. Any site that the user has open could send requests too, either directly (CSRF) or
through a name of its own that resolves to that address (DNS rebinding), so Host and Origin must both be the server's.
"""

import base64
import copy
import itertools
import json
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data import pushing
from ...formats.pictures import as_floats, to_bytes
from ...messages import InputError
from ...models.state import State
from ..model import ENDING_THRESHOLD, WorldModel
from .joystick import Joystick
from .pushing import Table

MAX_REQUEST_BYTES = 4096
MAX_TABS = 16  # each has a KV cache
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)


def next_open_episode(first: int) -> int:
    """Return the first pushing episode from `first` on in which the pusher fits between the block and every wall."""
    margin = pushing.HALF + 2 * pushing.RADIUS
    for number in itertools.count(first):
        (path,) = pushing.trajectories(1, 2, held_out=True, first=number)
        if np.abs(path.blocks[0] - 0.5).max() <= 0.5 - margin:
            break
    return number


class Starts(NamedTuple):
    """N places in the user's episode to play from."""

    contexts: Tensor  # [N, C, 3, H, W]
    name: str = "the episode"
    states: Tensor | None = None  # [N, C, D] the robot's, for a model that reads them
    actions: Tensor | None = None  # [N, axes] the episode's own there, at which positions begin
    tracked: Tensor | None = None  # [axes] those that the episode shows to be positions


class Game:
    """One rollout that the user steers. `reset`, `step` and `view` return the JSON that the page draws.

    `start` makes a State from a context. If there are `starts`, new starts go round them, and they are from their
    episode's `start_steps`. Otherwise the game starts at step `start_steps[0]` of episode `first` of the pushing world,
    and the real world runs beside the model with the same actions.

    `reset` replaces all that changes in a game, so a shallow copy that is then reset is a game of its own.
    """

    def __init__(
        self,
        model: WorldModel,
        start: Callable[..., State],
        starts: Starts | None,
        first: int = 0,
        start_steps: Sequence[int] = (0,),
    ) -> None:
        if not model.action_size:
            raise InputError("this model takes no actions, so there is nothing to steer")
        self.model = model
        self.start = start
        self.starts = starts
        self.episode = first  # with `starts`, this counts through them
        self.start_steps = start_steps
        self.axes = model.action_size // model.dataset.stride  # a model step joins `stride` actions of this size
        if starts is None and (self.axes != 2 or model.actions.choices):
            raise InputError("this model doesn't take the pushing world's actions. Give --input EPISODE.")
        low, high = model.actions.bounds()
        self.joystick = Joystick(low[: self.axes], high[: self.axes], starts.tracked if starts else None)
        self.real: Table | None = None  # the real pushing world, if it runs
        self.reset({"again": True})

    def reset(self, request: dict[str, Any]) -> dict[str, Any]:
        """Go to the next start, or to the same one if the request says "again". Return its first view."""
        model = self.model
        moves_on = not request.get("again")
        states = None
        self.action = (self.joystick.low + self.joystick.high) / 2  # the last one, which positions go on from
        if self.starts is None:
            if moves_on:
                self.episode = next_open_episode(self.episode + 1)
            step = self.start_steps[0]
            (path,) = pushing.trajectories(1, step + 2, held_out=True, first=self.episode)
            self.real = Table(path, model.frame_size, step)
            context = as_floats(self.real.view().frame).expand(1, model.context_frames, -1, -1, -1)
            name = f"pushing episode {self.episode}"
        else:
            if moves_on:
                self.episode += 1
            row = self.episode % len(self.starts.contexts)
            step = self.start_steps[row]
            context = self.starts.contexts[row, None]
            if self.starts.states is not None:
                states = self.starts.states[row, None]
            if self.starts.actions is not None:
                self.action = self.starts.actions[row]
            name = self.starts.name

        self.action = self.joystick.action(torch.zeros(self.axes), self.action)
        self.steps = 0
        self.has_ended = False
        self.state = self.start(context, states=states)
        view = self.view(context[0, -1], None, robot_state=None if states is None else states[0, -1])
        return view | self._setup() | {"start": f"step {step} of {name}"}

    def _setup(self) -> dict[str, Any]:
        """Return what the page needs to explain this model, and to lay out its controls."""
        model = self.model
        return {
            "size": model.frame_size[0],  # the height
            "width": model.frame_size[1],
            "axes": self.axes,
            "choices": model.actions.choices,
            "names": model.actions.names,
            "low": self.joystick.low.tolist(),
            "high": self.joystick.high.tolist(),
            "is_position": self.joystick.is_position.tolist(),
            "state_names": model.states.names,
            "has_rewards": model.predicts_rewards,
            "has_endings": model.predicts_termination,
        }

    def step(self, request: dict[str, Any]) -> dict[str, Any]:
        """Take the request's "action", and return the next view.

        The action is a discrete choice, or else how far each axis is pushed towards its minimum (-1) or maximum (1).
        """
        if self.has_ended:
            raise InputError("the task has ended. Post to /reset.")
        action = torch.tensor(request["action"], dtype=torch.float32)
        if action.shape != (self.axes,):
            raise InputError(f"action must be a list of {self.axes} numbers")
        if not self.model.actions.choices:
            action = self.joystick.action(action, self.action)
        held = action.repeat(self.model.dataset.stride, 1)  # for the whole stride

        step = self.state.step(held.view(1, -1))
        self.action = action
        self.steps += 1
        if self.real is not None:
            for move in held.numpy():
                self.real.step(move)

        assert step.frames is not None
        reward = None if step.rewards is None else step.rewards.item()
        terminated = None if step.terminated is None else step.terminated.item()
        self.has_ended = terminated is not None and terminated > ENDING_THRESHOLD
        robot_state = None if step.states is None else step.states[0, 0]
        return self.view(step.frames[0, 0], reward, terminated, robot_state)

    def view(
        self, frame: Tensor, reward: float | None, terminated: float | None = None, robot_state: Tensor | None = None
    ) -> dict[str, Any]:
        """Return the step count, the model's `frame` [3, H, W] and `reward`, and those of the real world if it runs.

        `terminated` is the model's probability that this step ended the task, and `robot_state` is [D].
        """
        real = None
        if self.real is not None:
            seen = self.real.view()
            real = _screen(seen.frame, seen.reward)
        return {
            "step": self.steps,
            "action": self.action.tolist(),
            "model": _screen(to_bytes(frame), reward),
            "real": real,
            "terminated": terminated,
            "has_ended": self.has_ended,
            "state": [] if robot_state is None else robot_state.tolist(),
        }


def _screen(pixels: np.ndarray, reward: float | None) -> dict[str, Any]:
    """Return one world's part of a view: its raw RGB bytes in base64, and its reward."""
    return {"pixels": base64.b64encode(pixels.tobytes()).decode(), "reward": reward}


class Tabs:
    """A copy of `game` for each tab that requests name. Requests that name none count as one tab."""

    def __init__(self, game: Game) -> None:
        self.unplayed = game
        self.games: dict[str | None, Game] = {}  # the most recently used comes last

    def find(self, tab: str | None, may_open: bool) -> Game | None:
        """Return the game of `tab`. If it has none, return None, or with `may_open` a new one that must be reset."""
        if tab in self.games:
            game = self.games.pop(tab)
        elif may_open:
            game = copy.copy(self.unplayed)
        else:
            return None
        self.games[tab] = game
        if len(self.games) > MAX_TABS:
            del self.games[next(iter(self.games))]
        return game


def make_server(game: Game, port: int) -> tuple[ThreadingHTTPServer, str]:
    """Return a server for `game` on `port`, or on any free port for 0, and its address. Run it, and then close it."""
    query = f"token={secrets.token_urlsafe(24)}"
    page = Path(__file__).with_name("play.html").read_bytes()
    tabs = Tabs(game)
    lock = threading.Lock()  # each connection has its own thread, and they share one model

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # keep-alive, so that one connection carries all the frames
        disable_nagle_algorithm = True  # send each small reply at once
        timeout = 30

        def do_GET(self) -> None:
            if self.admitted("/"):
                self.reply(page, "text/html; charset=utf-8")

        def do_POST(self) -> None:
            if not self.admitted("/step", "/reset"):
                return
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal():
                self.send_error(HTTPStatus.LENGTH_REQUIRED)
                return
            if len(length) > 9 or int(length) > MAX_REQUEST_BYTES:  # int() raises an error on thousands of digits
                self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
                return
            is_reset = self.path.startswith("/reset")
            try:
                request = json.loads(self.rfile.read(int(length)))
                with lock:
                    own_game = tabs.find(request.get("tab"), may_open=is_reset)
                    if own_game is None:
                        self.send_error(HTTPStatus.GONE, explain="This tab has no game. Post to /reset.")
                        return
                    view = own_game.reset(request) if is_reset else own_game.step(request)
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
                self.send_error(HTTPStatus.BAD_REQUEST, explain=str(error))
                return
            self.reply(json.dumps(view).encode(), "application/json")

        def admitted(self, *paths: str) -> bool:
            """Return whether the request is from the server's own page and for one of `paths`. If not, refuse it."""
            host = self.headers["Host"]
            is_our_host = host in (f"127.0.0.1:{server.server_port}", f"localhost:{server.server_port}")
            is_our_origin = self.headers["Origin"] in (None, f"http://{host}")
            path, _, given = self.path.partition("?")
            has_token = secrets.compare_digest(given.encode(), query.encode())
            if not (is_our_host and is_our_origin and has_token):
                self.send_error(HTTPStatus.FORBIDDEN, explain="Open the whole address that sample.py printed")
                return False
            if path not in paths:
                self.send_error(HTTPStatus.NOT_FOUND)
                return False
            return True

        def reply(self, body: bytes, kind: str) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", f"{CONTENT_SECURITY_POLICY}; frame-ancestors 'none'")
            self.send_header("Referrer-Policy", "same-origin")  # the page's address holds the token
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with suppress(ConnectionError):  # the tab was closed
                super().handle()

        def log_message(self, *_: Any) -> None:
            """Log nothing. The default would print a line, with the token, for every frame."""

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise InputError(f"--port {port} can't be used ({error.strerror}). Give another, or 0 for any.") from error
    return server, f"http://127.0.0.1:{server.server_port}/?{query}"
