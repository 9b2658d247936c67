"""DINO-WM's data sets, written by torch itself, whole and damaged."""

import fractions
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from field_cases import actions, differences, episode, frames, made, padded, save_video, states, then
from nanovwm import read_episode, read_episodes
from nanovwm.data.find import find_episodes
from nanovwm.messages import InputError

WANTED = [replace(episode(e, n, 2), rewards=None, states=states(e, n)) for e, n in enumerate((6, 4, 5))]
FOLDER = Path("maze")


def save(name, array, folder=FOLDER, **options):
    torch.save(torch.from_numpy(array), made(folder / name), **options)


def save_data_set(folder=FOLDER):
    for e in range(3):
        save(f"obses/episode_{e:03d}.pth", frames(e, 6), folder)
    save("actions.pth", padded([then(want.actions) for want in WANTED], 6), folder)
    save("states.pth", padded([want.states for want in WANTED], 6), folder)
    torch.save([6, 4, 5], folder / "seq_lengths.pth")


def cut(name, kept):
    (FOLDER / name).write_bytes((FOLDER / name).read_bytes()[:kept])


def test_the_wall_set_has_float_frames_with_channels_first_and_no_lengths():
    want = WANTED[0]
    save("obses/episode_000.pth", frames(0, 7).transpose(0, 3, 1, 2).astype(np.float32))
    save("actions.pth", then(want.actions)[None], _use_new_zipfile_serialization=False)
    save("states.pth", want.states[None])
    (FOLDER / "obses/episode_000.mp4").touch()  # a preview
    assert differences(want, read_episode(FOLDER)) == []
    (FOLDER / "states.pth").unlink()  # the seventh frame was dropped only for want of a state
    assert len(read_episode(FOLDER).frames) == 7


def test_the_val_folder_is_held_out_and_an_episode_is_found_by_its_number(capsys):
    save_data_set(FOLDER / "train")
    save_data_set(FOLDER / "val")
    (FOLDER / "val/obses/episode_001.pth").unlink()
    assert [entry.held_out for entry in find_episodes(FOLDER, None)[1]] == [False, False, False, True, True]
    assert "lacks 1 of the episodes, such as 1" in capsys.readouterr().err
    assert differences(WANTED[2], read_episode(FOLDER / "val", episode=1)) == []


def test_videos_that_dont_fit_their_actions_are_named(capsys):
    save("rel_actions.pth", padded([actions(0, 6), actions(1, 6)], 8))
    save_video(FOLDER / "obses/episode_000.mp4", frames(0, 5))
    save_video(FOLDER / "obses/episode_001.mp4", frames(1, 12))
    assert len(list(read_episodes(FOLDER))) == 1
    said = capsys.readouterr().err
    assert "episode_000.mp4: the actions go on after the last frame" in said
    assert "episode_001.mp4: has more frames than the 8 rows of rel_actions.pth" in said


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: cut("obses/episode_001.pth", 0), "episode_001.pth is damaged"),
        (lambda: cut("obses/episode_001.pth", 5000), "episode_001.pth is damaged"),
        (lambda: save("obses/episode_001.pth", frames(1, 3)), "has 3 frames, but seq_lengths.pth gives it 4"),
        (lambda: save("obses/episode_001.pth", np.zeros((6, 2))), "has the shape [6, 2]"),
        (lambda: (FOLDER / "obses/episode_001.pth").rename(FOLDER / "obses/episode_003.pth"), "holds only 3 episodes"),
    ],
)
def test_a_bad_episode_is_named_and_the_rest_are_read(damage, cause, capsys):
    save_data_set()
    damage()
    for want, got in zip(WANTED[::2], read_episodes(FOLDER), strict=True):
        assert differences(want, got) == []
    skipped = capsys.readouterr().err.splitlines()[-1]
    assert skipped.startswith("skipped maze/obses/episode_00") and cause in skipped


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: cut("actions.pth", 0), "actions.pth is damaged"),
        (lambda: cut("states.pth", 300), "states.pth is damaged"),
        (lambda: torch.save(fractions.Fraction(1), FOLDER / "actions.pth"), "never unpickled"),
        (lambda: torch.save({"a": torch.ones(3)}, FOLDER / "actions.pth"), "not one tensor"),
        (lambda: save("states.pth", np.zeros((2, 6, 4))), r"states.pth has the shape \[2, 6, 4\]"),
        (lambda: [file.unlink() for file in FOLDER.glob("obses/*")], "has no obses/episode_NNN"),
    ],
)
def test_a_bad_data_set_is_refused_with_its_cause(damage, cause):
    save_data_set()
    damage()
    with pytest.raises(InputError, match=f"^maze: .*{cause}"):
        list(read_episodes(FOLDER))
