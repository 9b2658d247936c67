import functools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from metric_cases import write_lpips
from nanovwm import WorldModel
from nanovwm.cli.main import main
from nanovwm.metrics import fvd, lpips
from recorded import write_case
from tiny_runs import DYNAMICS, TOKENIZER, perform

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C ignored
_load_once = functools.cache(WorldModel.from_pretrained)


@pytest.fixture(autouse=True)
def _seeded_and_apart(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)  # so that runs/ and rollout.gif never land in the checkout
    monkeypatch.setattr(lpips, "BACK_BONE", "nothing here")  # so that eval.py downloads no metric weights
    monkeypatch.setattr(fvd, "REPOSITORY", "nothing here")


@pytest.fixture(scope="session")
def lpips_folder(tmp_path_factory):
    return write_lpips(tmp_path_factory.mktemp("lpips"))


@pytest.fixture(scope="session")
def case_folder(tmp_path_factory):
    """A recorded case's checkpoint, by name. Read only: it is written once for all tests."""
    root = tmp_path_factory.mktemp("cases")
    return lambda name: root / name if (root / name).exists() else write_case(name, root / name)


@pytest.fixture
def tiny(case_folder):
    """A small model with actions and every head, on the default fast path."""
    return WorldModel.from_pretrained(case_folder("ivideogpt-tiny-actions"))


@pytest.fixture(scope="session")
def real_episodes():
    if not (folder := os.environ.get("NANOVWM_EPISODES")):
        pytest.skip("set NANOVWM_EPISODES to a folder with bair.npz, fractal.npz and metaworld/")
    return Path(folder)


@pytest.fixture(scope="session")
def real_field():
    if not os.environ.get("NANOVWM_FIELD"):
        pytest.skip("set NANOVWM_FIELD to a folder with octo-bridge/ and ctrl-world/")
    return Path(os.environ["NANOVWM_FIELD"])


@pytest.fixture
def run(capsys):
    """Run a command in this process, and return what it printed."""

    def run(*argv):
        status, printed = main(argv=[str(word) for word in argv]), capsys.readouterr()
        assert status == 0, printed.err
        return printed.out + printed.err

    return run


@pytest.fixture
def models_loaded_once(monkeypatch):
    """Commands share the models that they load, for tests that load only the bundled one and leave it as it is."""
    monkeypatch.setattr(WorldModel, "from_pretrained", _load_once)


@pytest.fixture
def refusal(capsys):
    """Run a command that must fail as a user's mistake does, and return its message."""

    def refusal(*argv):
        try:
            status = main(argv=[str(word) for word in argv])
        except SystemExit as stop:
            status = stop.code
        message = capsys.readouterr().err
        message = message[message.index("error: ") :]
        assert status == 2 and len(message.splitlines()) <= 2
        return message

    return refusal


@pytest.fixture
def episode_file(tmp_path):
    """Write an episode of noise. An array given as None is left out."""

    def write(name="episode.npz", frames=12, action_size=2, seed=0, **arrays):
        rng, path = np.random.default_rng(seed), tmp_path / name
        image = rng.integers(0, 256, (frames, 32, 32, 3), np.uint8)
        arrays = {"image": image, "action": rng.normal(size=(frames - 1, action_size))} | arrays
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **{key: array for key, array in arrays.items() if array is not None})
        return path

    return write


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A folder with a tiny finished run of each task: tokenizer/ and dynamics/."""
    root = tmp_path_factory.mktemp("base")
    perform([*TOKENIZER, f"train.out={root}/tokenizer"])
    perform([*DYNAMICS, f"model.tokenizer={root}/tokenizer", f"train.out={root}/dynamics", f"data.cache={root}/cache"])
    return root


@pytest.fixture(scope="session")
def dynamics(base):
    """The arguments of a tiny run of the dynamics task."""
    return [*DYNAMICS, f"model.tokenizer={base}/tokenizer"]
