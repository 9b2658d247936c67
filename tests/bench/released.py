"""The first release's code and bundled model, from git's history, to measure against in the same process."""

import atexit
import functools
import importlib.util
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from types import ModuleType

COMMIT = "61c7577"
NAME = "nanovwm_released"


@functools.cache
def folder() -> Path:
    """Return a temporary copy of that commit's package. Its bundled model is in `demo_model`."""
    repository = Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", COMMIT, "nanovwm"], cwd=repository, capture_output=True)
    if archive.returncode != 0:
        raise SystemExit(f"This benchmark needs a git clone with the commit {COMMIT}: {archive.stderr.decode()}")
    temporary = tempfile.TemporaryDirectory()
    atexit.register(temporary.cleanup)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(temporary.name, filter="data")
    return Path(temporary.name) / "nanovwm"


@functools.cache
def package() -> ModuleType:
    """Return that package, imported as `NAME`. Use it as `package().WorldModel`."""
    spec = importlib.util.spec_from_file_location(NAME, folder() / "__init__.py")
    module = importlib.util.module_from_spec(spec)
    sys.modules[NAME] = module
    spec.loader.exec_module(module)
    return module
