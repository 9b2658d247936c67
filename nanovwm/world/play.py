"""Steer a world model from a browser. A standard-library server gives out play.html, and a frame for each request.

It listens on 127.0.0.1 only. Any site that the user has open could still send requests there, directly or under a
name of its own that resolves to it, so the Host and the Origin must both be the server's.
"""

import base64
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import pushing
from ..formats.pictures import to_bytes
from ..messages import InputError
from .model import WorldModel
from .state import State

MAX_REQUEST_BYTES = 4096
POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"


class Game:
    """Starts from `context` [1, C, 3, H, W]. Without one, from the pushing world, which then runs alongside."""

    def __init__(self, model: WorldModel, start: Callable[[Tensor], State], context: Tensor | None, first: int = 0):
        if not model.action_size:
            raise InputError("this model takes no actions, so there is nothing to steer")
        self.model, self.start, self.context, self.episode = model, start, context, first
        self.axes = model.action_size // model.dataset.stride
        if context is None and (self.axes != 2 or model.dataset.action_choices):
            raise InputError("this model doesn't take the pushing world's actions. Give --input EPISODE.")
        self.reset({"again": True})

    def reset(self, request: dict[str, Any]) -> dict[str, Any]:
        self.episode += not request.get("again")
        self.steps, self.real, context, model = 0, None, self.context, self.model
        if context is None:
            (path,) = pushing.trajectories(1, 2, held_out=True, first=self.episode)
            self.real = path.pushers[:1], path.blocks[:1], path.colours
            frame = torch.from_numpy(pushing.render(*self.real, model.resolution)).movedim(3, 1) / 255
            context = frame.expand(1, model.context_frames, -1, -1, -1)
        self.state = self.start(context)
        facts = {"size": model.resolution, "axes": self.axes, "choices": model.dataset.action_choices}
        return self.view(context[0, -1], None) | facts

    def step(self, request: dict[str, Any]) -> dict[str, Any]:
        """`action` is a discrete action, or how far each axis is pushed towards its least (-1) or greatest (1)."""
        action = torch.tensor(request["action"], dtype=torch.float32)
        if action.shape != (self.axes,):
            raise InputError(f"action must be a list of {self.axes} numbers")
        action = action.repeat(self.model.dataset.stride)
        if not self.model.dataset.action_choices:
            low, high = self.model.action_range
            rest = torch.zeros_like(low).clamp(low, high)
            action = rest + action.clamp(-1, 1) * torch.where(action > 0, high - rest, rest - low)
        step = self.state.step(action[None])
        assert step.frames is not None
        for move in action.view(-1, 1, self.axes).numpy():
            self.real = self.real and (*pushing.move(*self.real[:2], move), self.real[2])
        self.steps += 1
        return self.view(step.frames[0, 0], None if step.rewards is None else step.rewards.item())

    def view(self, frame: Tensor, reward: float | None) -> dict[str, Any]:
        def screen(pixels: np.ndarray, reward: float | None) -> dict[str, Any]:
            return {"pixels": base64.b64encode(pixels.tobytes()).decode(), "reward": reward}

        real = self.real and screen(pushing.render(*self.real, len(frame[0])), pushing.reward(self.real[1]).item())
        return {"step": self.steps, "model": screen(to_bytes(frame), reward), "real": real}


def make_server(game: Game, port: int) -> ThreadingHTTPServer:
    page, lock = Path(__file__).with_name("play.html").read_bytes(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm, timeout = "HTTP/1.1", True, 30  # one connection for all the frames

        def reply(self, body: bytes, kind: str) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", f"{POLICY}; frame-ancestors 'none'")
            self.end_headers()
            self.wfile.write(body)

        def admitted(self, *paths: str) -> bool:
            host = self.headers["Host"]
            ours = host in (f"127.0.0.1:{server.server_port}", f"localhost:{server.server_port}")
            if not ours or self.headers["Origin"] not in (None, f"http://{host}"):
                self.send_error(HTTPStatus.FORBIDDEN, explain=f"Open http://127.0.0.1:{server.server_port}/")
            elif self.path not in paths:
                self.send_error(HTTPStatus.NOT_FOUND)
            else:
                return True
            return False

        def do_GET(self) -> None:
            if self.admitted("/"):
                self.reply(page, "text/html; charset=utf-8")

        def do_POST(self) -> None:
            if not self.admitted("/step", "/reset"):
                return
            length = self.headers["Content-Length"] or ""
            if not length.isdecimal():
                return self.send_error(HTTPStatus.LENGTH_REQUIRED)
            if len(length) > 9 or int(length) > MAX_REQUEST_BYTES:
                return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            try:
                request = json.loads(self.rfile.read(int(length)))
                with lock:
                    answer = (game.step if self.path == "/step" else game.reset)(request)
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
                return self.send_error(HTTPStatus.BAD_REQUEST, explain=str(error))
            self.reply(json.dumps(answer).encode(), "application/json")

        def handle(self) -> None:
            with suppress(ConnectionError):  # the tab was closed
                super().handle()

        def log_message(self, *_: Any) -> None:
            pass

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise InputError(f"--port {port} can't be used ({error.strerror}). Give another, or 0 for any.") from error
    return server
