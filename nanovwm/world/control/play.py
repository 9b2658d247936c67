"""Play a world model interactively in a browser, for `sample.py --play`.

A standard-library HTTP server serves play.html. The page posts each action to /step, and gets the next frame back.
Each browser tab names itself in its requests, and has a game of its own.

The server listens on 127.0.0.1 only. Any site that the user has open could still send requests there, either directly
(CSRF) or through a name of its own that resolves to that address (DNS rebinding). So a request's Host and Origin
headers must both be the server's.
"""

import base64
import copy
import itertools
import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data import pushing
from ...formats.pictures import as_floats, to_bytes
from ...messages import InputError
from ...models.state import State
from ..model import ENDING_THRESHOLD, WorldModel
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


class Game:
    """One rollout that the user steers. `reset`, `step` and `view` return the JSON that the page draws.

    `start` makes a State from a context. If there is a `context` [N, C, 3, H, W], new starts go round those N, which
    are from the `start_steps` of the episode `name`. Otherwise the game starts at step `start_steps[0]` of episode
    `first` of the pushing world, and the real world runs beside the model with the same actions.
    `states` [N, C, D] are the robot's in those contexts, for a model that reads them.

    `reset` replaces all that changes in a game, so a shallow copy that is then reset is a game of its own.
    """

    def __init__(
        self,
        model: WorldModel,
        start: Callable[..., State],
        context: Tensor | None,
        first: int = 0,
        start_steps: Sequence[int] = (0,),
        name: str = "the episode",
        states: Tensor | None = None,
    ) -> None:
        if not model.action_size:
            raise InputError("this model takes no actions, so there is nothing to steer")
        self.model = model
        self.start = start
        self.context = context
        self.states = states
        self.episode = first  # with a `context`, this counts through its rows
        self.start_steps = start_steps
        self.name = name
        self.axes = model.action_size // model.dataset.stride  # a model step joins `stride` actions of this size
        if context is None and (self.axes != 2 or model.actions.choices):
            raise InputError("this model doesn't take the pushing world's actions. Give --input EPISODE.")
        self.real: Table | None = None  # the real pushing world, if it runs
        self.reset({"again": True})

    def reset(self, request: dict[str, Any]) -> dict[str, Any]:
        """Go to the next start, or to the same one if the request says "again". Return its first view."""
        model = self.model
        moves_on = not request.get("again")
        states = None
        if self.context is None:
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
            row = self.episode % len(self.context)
            step = self.start_steps[row]
            context = self.context[row, None]
            if self.states is not None:
                states = self.states[row, None]
            name = self.name

        self.steps = 0
        self.state = self.start(context, states=states)
        view = self.view(context[0, -1], None, robot_state=None if states is None else states[0, -1])
        return view | self._setup() | {"start": f"step {step} of {name}"}

    def _setup(self) -> dict[str, Any]:
        """Return what the page needs to explain this model, and to lay out its controls."""
        model = self.model
        low, high = model.actions.bounds()
        return {
            "size": model.frame_size[0],  # the height
            "width": model.frame_size[1],
            "axes": self.axes,
            "choices": model.actions.choices,
            "names": model.actions.names,
            "low": low[: self.axes].tolist(),
            "high": high[: self.axes].tolist(),
            "has_rewards": model.predicts_rewards,
            "ending_threshold": ENDING_THRESHOLD if model.predicts_termination else None,
        }

    def step(self, request: dict[str, Any]) -> dict[str, Any]:
        """Take the request's "action", and return the next view.

        The action is a discrete choice, or else how far each axis is pushed towards its minimum (-1) or maximum (1).
        """
        action = torch.tensor(request["action"], dtype=torch.float32)
        if action.shape != (self.axes,):
            raise InputError(f"action must be a list of {self.axes} numbers")
        action = action.repeat(self.model.dataset.stride)  # the action is held for the whole stride
        if not self.model.actions.choices:
            action = self._to_data_units(action)

        step = self.state.step(action[None])
        self.steps += 1
        if self.real is not None:
            for move in action.view(-1, self.axes).numpy():
                self.real.step(move)

        assert step.frames is not None
        reward = None if step.rewards is None else step.rewards.item()
        terminated = None if step.terminated is None else step.terminated.item()
        robot_state = None if step.states is None else step.states[0, 0]
        return self.view(step.frames[0, 0], reward, terminated, robot_state)

    def _to_data_units(self, joystick: Tensor) -> Tensor:
        """Map `joystick` from -1..1 onto the range of the training actions. 0 maps to the action nearest to zero."""
        low, high = self.model.actions.bounds()
        rest = torch.zeros_like(low).clamp(low, high)
        reach = torch.where(joystick > 0, high - rest, rest - low)
        return rest + joystick.clamp(-1, 1) * reach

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
        view = {"step": self.steps, "model": _screen(to_bytes(frame), reward), "real": real, "terminated": terminated}
        if robot_state is not None:
            view["state"] = robot_state.tolist()
        return view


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


def make_server(game: Game, port: int) -> ThreadingHTTPServer:
    """Return a server for `game` that listens on `port`, or on any free port for 0. The caller runs and closes it."""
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
            is_reset = self.path == "/reset"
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
            if not (is_our_host and is_our_origin):
                self.send_error(HTTPStatus.FORBIDDEN, explain=f"Open http://127.0.0.1:{server.server_port}/")
                return False
            if self.path not in paths:
                self.send_error(HTTPStatus.NOT_FOUND)
                return False
            return True

        def reply(self, body: bytes, kind: str) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", f"{CONTENT_SECURITY_POLICY}; frame-ancestors 'none'")
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with suppress(ConnectionError):  # the tab was closed
                super().handle()

        def log_message(self, *_: Any) -> None:
            """Log nothing. The default would print a line for every frame."""

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise InputError(f"--port {port} can't be used ({error.strerror}). Give another, or 0 for any.") from error
    return server
