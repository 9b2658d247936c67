import contextlib
import json
import random
import tomllib
from typing import Any

import pytest

from nanovwm.formats.schema import Typed, build, convert
from nanovwm.messages import InputError
from nanovwm.training.recipe import BUNDLED, read_settings
from nanovwm.world.tasks.dynamics import Config

DEMO = BUNDLED / "demo.toml"


def read(path=DEMO, *overrides):
    table = read_settings(path, list(overrides))
    table.pop("task", None)
    return build(Config, table)


def test_an_override_is_read_by_its_keys_type():
    config = read(
        DEMO, "data.path=2024", "train.steps=1e3", "train.lr=.5", "train.betas=[0, 0.5]", "model.actions=False"
    )
    assert (config.data.path, config.train.steps, config.train.lr) == ("2024", 1000, 0.5)
    assert config.train.betas == (0, 0.5) and config.model.actions is False


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n")])
def test_files_as_editors_save_them(encoding, newline, tmp_path):
    texts = {"a.toml": DEMO.read_text(), "a.JSON": json.dumps(tomllib.loads(DEMO.read_text()), indent=1)}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding, newline=newline)
        assert read(tmp_path / name) == read()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "unknown key train.step. Did you mean train.steps?"),
        ("trian.steps=5", "unknown key trian. Did you mean train?"),
        ("train.steps=many", "train.steps must be an integer"),
        ("train.steps=0", "train.steps must be at least 1"),
        ("train.lr=nan", "train.lr must be a number"),
        ("train.optimizer=adam", "Did you mean adamw?"),
        ("model.vq.patch=2", "Did you mean model.vq.patch_size?"),
        ("model.vq.resolution=30", "model.vq.resolution 30 must be a multiple of 8"),
        ("task=tokeniser", "Did you mean tokenizer?"),
        ("train.steps", "Write section.key=value"),
    ],
)
def test_a_wrong_key_is_named_and_leaves_no_folder(override, message, refusal, tmp_path):
    assert message in refusal("train", "--config", "demo-tokenizer", override)
    assert not list(tmp_path.iterdir())


def test_any_edit_of_a_recipe_reads_or_is_refused(tmp_path):
    rng, accepted = random.Random(0), 0
    pieces = ["[", "]", "=", '"', "\n", ".", "-", "e9999", "inf", "true", "{}", "[[]]", "1979-05-27", "é", "\0"]
    for _ in range(300):
        text = DEMO.read_text()
        at = rng.randrange(len(text))
        (tmp_path / "a.toml").write_text(text[:at] + rng.choice(pieces) + text[at + rng.randrange(5) :])
        with contextlib.suppress(InputError):
            accepted += read(tmp_path / "a.toml").train.batch_size >= 1
    assert 0 < accepted < 300


def test_a_table_without_types_takes_a_list_of_sizes():
    assert convert(dict[str, Any], {"resolution": Typed("96,64")}, "vq") == {"resolution": [96, 64]}


def test_a_recipe_extends_a_bundled_one(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text('extends = "oxe-64"\n[train]\nepochs = 2\n')
    assert read_settings(file, []) == read_settings(BUNDLED / "oxe-64.toml", [("train.epochs", 2)])
    file.write_text('extends = "mine.toml"')
    with pytest.raises(ValueError, match="extends must name a bundled recipe"):
        read_settings(file, [])


def test_a_mixture_file_reads_as_a_spreadsheet_saves_it_unless_that_is_ambiguous(tmp_path):
    def entries(*rows):
        (tmp_path / "sets.csv").write_text("\n".join(["Name;Weight;Upside Down;Max Episodes", *rows]))
        mixture = read(DEMO, f"data.mixture={tmp_path}/sets.csv").data.mixture
        return [(entry.weight, entry.upside_down, entry.max_episodes) for entry in mixture]

    assert entries("a;1,5;TRUE;12000", "b;;FALSE;", "c;1,125;;3.0") == [
        (1.5, True, 12000),
        (1, False, None),
        (1.125, None, 3),
    ]
    with pytest.raises(InputError, match="line 2: the comma in 1,500 may part thousands"):
        entries("a;1,500;TRUE;1", "b;700;TRUE;1")
    with pytest.raises(InputError, match=r"line 2: the point in 12\.000 may part thousands"):
        entries("a;1;TRUE;12.000")
