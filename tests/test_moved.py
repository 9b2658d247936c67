"""A program written against a release still finds every module, name and argument, by its old path.

cases/COMMIT/api.json lists what each module of that release defined, with the arguments of each function, method
and record. Never edit one: mend the code, or add to nanovwm/_moved.py.
"""

import importlib
import inspect
import json
import subprocess
import sys
from functools import reduce

import pytest

from nanovwm._moved import MOVED
from recorded import CASES
from tiny_runs import ROOT

RELEASES = {file.parent.name: json.loads(file.read_text()) for file in sorted(CASES.glob("*/api.json"))}


def assert_takes(function, old_arguments, label):
    """The old arguments are all there and in their order, and any new one is optional."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    star = next((i for i, name in enumerate(old_arguments) if name.startswith("*")), len(old_arguments))
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    assert positional[:star] == old_arguments[:star], label
    old_names = {name.lstrip("*") for name in old_arguments} - {""}
    assert old_names <= {p.name for p in parameters}, label
    required = {p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    assert required <= old_names, label


@pytest.mark.parametrize(("release", "path"), [(release, path) for release, api in RELEASES.items() for path in api])
def test_an_old_module_has_its_names_and_arguments(release, path):
    module = importlib.import_module(path)
    for entry in RELEASES[release][path]:
        name, is_called, arguments = entry.removesuffix(")").partition("(")
        found = reduce(getattr, name.split("."), module)
        if is_called:
            assert_takes(found, arguments.split(", ") if arguments else [], entry)


def test_an_old_path_or_name_gives_the_same_object_as_the_new_one():
    def find(entry):
        module, _, name = entry.partition(":")
        module = importlib.import_module(f"nanovwm.{module}")
        return getattr(module, name) if name else module

    for old, new in MOVED.items():
        assert new is None or find(old) is find(new), old


def test_old_paths_work_in_a_new_process_in_every_form_of_import():
    code = """
import sys, nanovwm
assert "torch" not in sys.modules
import nanovwm.formats.families.llama, nanovwm.pipelines.text as text
from nanovwm.tasks import dynamics
from nanovwm.data.clips import evenly
assert nanovwm.formats.families.llama.__name__ == "nanovwm.text.formats.families.llama"
assert text.TextModel is nanovwm.TextModel and dynamics.__spec__.name == "nanovwm.world.tasks.dynamics"
assert evenly(9, 3) == [0, 4, 8] and not hasattr(nanovwm.data.clips, "never_there")
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
