"""The docs' examples run, their commands parse, their links lead somewhere, and they list every config key."""

import importlib
import re
import shlex
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import gymnasium as gym
import pytest
from PIL import Image
from pushing_env import Pushing
from robot_env import CAMERAS, HEIGHT, TINY, WIDTH

import nanovwm
from nanovwm.api import TASKS
from nanovwm.cli.main import make_parser
from nanovwm.formats.schema import build
from nanovwm.text.data.chat_file import ChatFile
from nanovwm.training.recipe import bundled, read_settings
from tiny_amused import tiny_pipeline
from tiny_families import noise, write_family
from tiny_runs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# A command's name and its arguments, as train.py or as `nanovwm train`, up to a comment or the next command.
COMMAND = re.compile(r"(?:(train|eval|sample)\.py|nanovwm (\w+))([^&#\n]*)")


def text_of(name):
    return (ROOT / "docs" / name).read_text()


def blocks(text, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", text, re.DOTALL)


def commands(text):
    """Return (command, arguments) for each command in the shell blocks, with their variables filled in."""
    script = "\n".join(blocks(text, "sh|bash"))
    for name, value in re.findall(r'^(\w+)="(.*)"$', script, re.MULTILINE):
        script = script.replace(f"${name}", value)
    return [(file or word, shlex.split(line)) for file, word, line in COMMAND.findall(script)]


def set_up(page, monkeypatch):
    """Write the files that a page's examples open."""
    if page == "images.md":
        tiny_pipeline(False).save_pretrained("runs/shapes/model")
    if page == "instructions.md":
        write_family("smolvlm", Path("runs/instruct/model"))
        Image.fromarray(noise(0)).save("frame.png")
    if page == "simulator.md":
        Path("my_envs.py").touch()
        monkeypatch.syspath_prepend(Path.cwd())
        monkeypatch.setitem(gym.registry, "Maze-v0", gym.envs.registration.EnvSpec("Maze-v0", Pushing))
        nanovwm.collect("my_envs:Maze-v0", "episodes", 2, size=32, max_steps=3, seed=0, workers=1)
        shutil.copytree(ROOT / "nanovwm/demo_model", "runs/world/model")
    if page == "robots.md":
        nanovwm.collect("robot_env:Robot-v0", "DATASET", 3, size=(HEIGHT, WIDTH), camera=CAMERAS, seed=0, workers=1)
        nanovwm.train("lerobot", TINY | {"data.path": "DATASET"})


@pytest.mark.parametrize(
    "page",  # the example of robots.md needs a trained model
    [pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.name == "robots.md" else []) for page in PAGES],
)
def test_examples_run(page, monkeypatch):
    set_up(page.name, monkeypatch)
    examples = blocks(page.read_text(), "python|py")
    if page.name == "walkthrough.md":  # its examples continue each other
        examples = ["".join(examples)]
    if page.name == "vendoring.md":  # test_package.py and test_simulator.py run these
        examples = []
    for example in examples:
        exec(example, {})


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@each_page
def test_no_commit_is_named(page):
    assert re.findall(r"\b(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,40}\b", page.read_text()) == []


@each_page
def test_commands_have_real_flags_recipes_and_keys(page):
    for command, words in commands(page.read_text()):
        args = make_parser(command, None).parse_intermixed_args(words)
        if command == "train":
            table = read_settings(args.config, args.overrides)
            build(importlib.import_module(TASKS[table.pop("task")]).Config, table)


def test_every_form_of_a_command_is_found():
    text = '```sh\nX="a=1"\npython train.py $X && nanovwm eval --all  # note\npython -m nanovwm collect --env E\n```'
    assert commands(text) == [("train", ["a=1"]), ("eval", ["--all"]), ("collect", ["--env", "E"])]


def test_the_chat_example_is_read():
    Image.fromarray(noise(0)).save("0.png")
    Path("c.jsonl").write_text(blocks(text_of("instructions.md"), "json")[0])
    assert ChatFile(Path("c.jsonl"), "", 1).read(0, None)[0].turns[0].media[0][0].tolist() == noise(0).tolist()


def test_every_recipe_is_listed():
    assert [name for name in bundled() if f"`{name}`" not in text_of("configs.md")] == []


@pytest.mark.parametrize("task", TASKS)
def test_every_config_key_is_listed(task):
    sections = dict(re.findall(r"## (\w+)\n(.*?)(?=\n## |\Z)", text_of("configs.md"), re.DOTALL))
    page = {"vq": "images.md", "amused": "images.md", "instruct": "instructions.md"}.get(task)
    own = text_of(page) if page else sections.get(task, "")
    own = re.sub(r"`(data|model|loss)\.", "`", own)
    if page:
        sections |= {"data": own, "model": own, "loss": own, "text_lora": sections["lora"]}
    if task in ("goal", "policy"):
        sections |= {"model": own, "loss": own}
    if task == "grpo":
        sections["model"] = own
    if task == "world":
        sections |= {"tokenizer": own, "goal": own, "policy": own}
    if task == "agent":
        sections["env"] = own

    for section in fields(importlib.import_module(TASKS[task]).Config):
        if is_dataclass(section.type):
            assert [key.name for key in fields(section.type) if f"`{key.name}`" not in sections[section.name]] == []
        else:
            assert f"`{section.name}`" in own
