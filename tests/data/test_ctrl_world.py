"""Ctrl-World's data sets: damaged episodes, folders that only look like one, and a real episode."""

import json
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest

from field_cases import frames, same_pictures, save_json, save_video, states
from nanovwm import read_episode, read_episodes
from nanovwm.messages import SetupError
from tiny_runs import logged

ROOT = Path("droid")


def test_bad_episodes_are_named_and_the_rest_are_read(capsys):
    video = ROOT / "videos/train/0/0.mp4"
    save_video(video, frames(0, 6))
    video.with_name("cut.mp4").write_bytes(video.read_bytes()[:600])

    def annotation(rows=6, path="videos/train/0/0.mp4", **fields):
        return json.dumps({"states": states(0, rows, 7).tolist(), "videos": [{"video_path": path}]} | fields)

    bad = {
        annotation(4): "0.mp4 has 6 frames, but `states` has 4 rows",
        annotation(7): "0.mp4 has 6 frames, but `states` has 7 rows",
        annotation(0): "has no `states`",
        annotation(states=[[1, 2], [3]]): "all of one length",
        annotation(path="videos/train/0/cut.mp4"): "cut.mp4 is damaged",
        annotation(path="videos/train/0/1.mp4"): "videos/train/0/1.mp4 is missing",
        annotation(path="../droid/videos/train/0/0.mp4"): "outside the data set",
        annotation()[:50]: "not readable JSON",
        "": "not readable JSON",
    }
    (ROOT / "annotation/train").mkdir(parents=True)
    for number, text in enumerate([*bad, annotation(5, texts=[""])]):  # the last has the real videos' one frame more
        (ROOT / f"annotation/train/{number}.json").write_text(text)

    (episode,) = read_episodes(ROOT)
    assert same_pictures(frames(0, 5), episode.frames) and episode.instruction is None
    np.testing.assert_array_equal(episode.actions, states(0, 5, 7)[1:], strict=True)
    for number, (cause, line) in enumerate(zip(bad.values(), capsys.readouterr().err.splitlines(), strict=True)):
        assert line.startswith(f"skipped droid/annotation/train/{number}.json") and cause in line


def test_other_videos_with_annotations_still_read_as_videos():
    save_video(ROOT / "videos/train/0.mp4", frames(0, 3))
    save_json(ROOT / "annotation/train/0.json", {"label": "wipe"})
    assert same_pictures(frames(0, 3), read_episode(ROOT).frames)


@pytest.mark.slow
def test_a_real_episode_reads_and_trains(real_field, run, dynamics):
    folder = real_field / "ctrl-world"
    with pytest.raises(SetupError, match="several cameras: 0, 1, 2"):
        read_episode(folder)
    episode = read_episode(folder, "2")
    poses = np.float32(json.loads((folder / "annotation/val/0006.json").read_text())["states"])
    video = np.stack(imageio.mimread(folder / "videos/val/0006/2.mp4"))
    assert video.shape == (42, 192, 320, 3) and poses.shape == (41, 7)
    np.testing.assert_array_equal(episode.frames, video[:41])
    np.testing.assert_array_equal(episode.actions, poses[1:], strict=True)
    np.testing.assert_array_equal(episode.states, poses, strict=True)
    assert episode.instruction == "move the towel from left to right"

    said = run("train", *dynamics, f"data.path={folder}", "data.camera=2", "train.steps=2", "train.out=run")
    assert "1 episodes, 41 frames, actions of size 7" in said
    assert np.isfinite(logged("run")[:2]).all()
