"""The docs' examples run, their links lead somewhere, and they list every config key."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from nanovwm.tasks import amused, dynamics, tokenizer, vq
from tiny_amused import tiny_pipeline
from tiny_runs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page):
    Path("nanovwm").symlink_to(ROOT / "nanovwm")
    if page.name == "images.md":
        tiny_pipeline(False).save_pretrained("runs/shapes/model")
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, {})
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or f"# {anchor}\n" in re.sub(r"(?<=\w) ", "-", path.read_text().lower())


@pytest.mark.parametrize("task", [tokenizer, dynamics, vq, amused])
def test_every_config_key_is_listed(task):
    sections = dict(re.findall(r"## (\w+)\n(.*?)(?=\n## |\Z)", (ROOT / "docs/configs.md").read_text(), re.DOTALL))
    if task in (vq, amused):
        own = (
            (ROOT / "docs/images.md").read_text().replace("`data.", "`").replace("`model.", "`").replace("`loss.", "`")
        )
        sections |= dict.fromkeys(("data", "model", "loss"), own) | {"text_lora": sections["lora"]}
    for section in fields(task.Config):
        assert [key.name for key in fields(section.type) if f"`{key.name}`" not in sections[section.name]] == []
