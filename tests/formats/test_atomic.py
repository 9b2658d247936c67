import os
from pathlib import Path

import pytest

from nanovwm.formats.atomic import adding_to, replacing


def test_a_file_is_the_old_one_until_the_new_one_is_complete():
    path = Path("a.txt")
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert os.listdir() == ["a.txt"] and path.read_text() == "old"
    with replacing(path) as partial:
        partial.write_text("new")
        assert path.read_text() == "old"
    assert os.listdir() == ["a.txt"] and path.read_text() == "new"


def test_folders_appear_only_once_they_are_complete():
    with pytest.raises(KeyboardInterrupt), adding_to(Path("run")) as staging:
        (staging / "model").mkdir()
        raise KeyboardInterrupt
    assert os.listdir("run") == []

    (staging / "left by a kill").mkdir(parents=True)
    with adding_to(Path("run")) as staging:
        for name in ("model", "adapter"):
            (staging / name).mkdir()
            (staging / name / "weights").write_text(name)
        assert not Path("run/model").exists()
    assert sorted(os.listdir("run")) == ["adapter", "model"]
    assert Path("run/model/weights").read_text() == "model"
