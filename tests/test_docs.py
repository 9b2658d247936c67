"""The docs' examples run, their links lead somewhere, and they list every config key."""

import importlib
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
from PIL import Image

from nanovwm.api import TASKS
from nanovwm.cli.main import make_parser
from nanovwm.formats.schema import build
from nanovwm.image.tasks import amused, vq
from nanovwm.text import task as instruct
from nanovwm.text.data.chat_file import ChatFile
from nanovwm.training.recipe import read_settings
from nanovwm.world.tasks import dynamics, grpo, tokenizer
from tiny_amused import tiny_pipeline
from tiny_families import noise, write_family
from tiny_runs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def write_files_for(page):
    if page == "images.md":
        tiny_pipeline(False).save_pretrained("runs/shapes/model")
    if page == "instructions.md":
        write_family("smolvlm", Path("runs/instruct/model"))
        Image.fromarray(noise(0)).save("frame.png")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page):
    write_files_for(page.name)
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    if page.name == "walkthrough.md":  # its examples continue each other
        examples = ["".join(examples)]
    if page.name == "vendoring.md":  # test_package.py runs these
        examples = []
    for example in examples:
        exec(example, {})
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or f"# {anchor}\n" in re.sub(r"(?<=\w) ", "-", path.read_text().lower())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_real_flags_recipes_and_keys(page):
    blocks = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    for command, line in re.findall(r"(train|eval|sample)\.py((?:[^&#\n](?!\.\.\.))*)(?:$|[&#])", blocks, re.MULTILINE):
        args = make_parser(command, None).parse_intermixed_args(shlex.split(line))
        if command == "train":
            table = read_settings(args.config, args.overrides)
            build(importlib.import_module(TASKS[table.pop("task")]).Config, table)


def test_the_chat_example_is_read():
    Image.fromarray(noise(0)).save("0.png")
    Path("c.jsonl").write_text(
        re.search(r"```json\n(.*?)```", (ROOT / "docs/instructions.md").read_text(), re.DOTALL)[1]
    )
    assert ChatFile(Path("c.jsonl"), "", 1).read(0, None)[0].turns[0].media[0][0].tolist() == noise(0).tolist()


@pytest.mark.parametrize("task", [tokenizer, dynamics, grpo, vq, amused, instruct])
def test_every_config_key_is_listed(task):
    sections = dict(re.findall(r"## (\w+)\n(.*?)(?=\n## |\Z)", (ROOT / "docs/configs.md").read_text(), re.DOTALL))
    if page := {vq: "images", amused: "images", instruct: "instructions"}.get(task):
        own = re.sub(r"`(data|model|loss)\.", "`", (ROOT / f"docs/{page}.md").read_text())
        sections |= dict.fromkeys(("data", "model", "loss"), own) | {"text_lora": sections["lora"]}
    if task is grpo:
        sections["model"] = sections["grpo"]
    for section in fields(task.Config):
        assert [key.name for key in fields(section.type) if f"`{key.name}`" not in sections[section.name]] == []
