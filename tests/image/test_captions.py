"""Where a folder's prompts come from: text files, a table of any name and separator, or the files' names."""

import csv
import random
from pathlib import Path

import pytest
import torch

import field_cases
from field_cases import same_pictures, save_picture
from nanovwm.api import load_config
from nanovwm.image.data import ImageDataConfig, Images
from nanovwm.image.tasks import amused as task
from nanovwm.messages import InputError
from recorded import CASES


def prompts_of(path, **keys):
    return Images(ImageDataConfig(str(path), **keys), 8).prompts


@pytest.fixture
def folder():
    for number in range(2):
        save_picture(Path(f"d/v1.{number}.png"), number)
    return Path("d")


@pytest.mark.parametrize("name", [name for name in field_cases.CASES if name.startswith("captions_")])
def test_a_field_case_reads_right(name):
    case = field_cases.write(name, Path())
    images = Images(ImageDataConfig(str(case.path)), 8)
    assert len(images) == len(case.captions)
    for index, (want_pixels, want_prompt) in enumerate(case.captions):
        pixels, prompt = images.read(index)
        assert prompt == want_prompt and same_pictures(want_pixels, pixels)


def test_text_files_as_editors_save_them(folder):
    (folder / "v1.0.TXT").write_text(" café\r\n", "utf-8-sig")
    with pytest.raises(InputError, match=r"v1\.1\.png has no caption.*1 of 2.*v1\.1\.txt"):
        prompts_of(folder)
    (folder / "v1.1.png.txt").write_text("two\r\nlines", "utf-16")
    assert prompts_of(folder) == ["café", "two\nlines"]
    assert prompts_of(folder / "v1.0.png") == ["café"]
    (folder / "v1.0.TXT").write_bytes("café".encode("cp1252"))
    with pytest.raises(InputError, match=r"v1\.0\.TXT is not text in UTF-8"):
        prompts_of(folder)


def test_the_separator_comes_from_the_header_whatever_the_captions_hold():
    rng = random.Random(0)
    for _ in range(100):
        captions = ["a" + "".join(rng.choices(',;|\t "\nb', k=rng.randint(0, 8))) + "z" for _ in range(3)]
        with Path("t.csv").open("w", newline="") as file:
            file.write(rng.choice(["", "My text, with image names\n\n"]))
            writer = csv.writer(file, delimiter=rng.choice(",;|\t"))
            writer.writerow(rng.choice([["file_name", "text"], ["File_Name", "Text"], ["image", "text"]]))
            writer.writerows([f"{number}.png", caption] for number, caption in enumerate(captions))
        assert prompts_of("t.csv") == captions


def test_a_caption_with_an_unquoted_separator_is_refused_by_line(folder):
    (folder / "metadata.csv").write_text("file_name,text\nv1.0.png,a tile, blue\nv1.1.png,a tile, pale\n")
    with pytest.raises(InputError, match=r"metadata\.csv, line 2: 3 cells.*double quotes"):
        prompts_of(folder)


def test_a_table_of_another_name_is_never_passed_over_in_silence(folder, capsys):
    (folder / "by_id.csv").write_text("id,text\nv1.0,first\n")
    (folder / "sizes.csv").write_text("image,width\nv1.0.png,32\n")
    assert prompts_of(folder) == ["v1.0", "v1.1"]
    assert "not read: d/by_id.csv, d/sizes.csv" in capsys.readouterr().err

    (folder / "captions.csv").write_text("image,caption\nv1.0.png,first\nv1.1.png,second\n")
    with pytest.raises(InputError, match=r"captions\.csv has no column 'text'.*data\.prompt_column"):
        prompts_of(folder)
    assert prompts_of(folder, prompt_column="caption") == ["first", "second"]
    assert "from captions.csv" in capsys.readouterr().err

    (folder / "other.jsonl").write_text('{"image": "v1.0.png", "text": "third"}')
    with pytest.raises(InputError, match=r"captions\.csv and d/other\.jsonl both list pictures"):
        prompts_of(folder)


@torch.no_grad()
def test_the_shapes_sheet_is_prompted_as_training_is(monkeypatch):
    _, config = load_config(
        "amused", [f"model.pretrained={CASES}/v1/amused", "data.path=shapes", "data.prompt_prefix=a "]
    )
    captions = []
    monkeypatch.setattr(task, "write_sheet", lambda _path, _images, prompts: captions.extend(prompts))
    monkeypatch.setattr(task, "ACCURACY_SAMPLES", 16)
    made = task.Task(config, torch.device("cpu"))
    made.validate(made.model, Path("sheet"))
    assert captions[:2] == ["a red circle", "a red square"]
