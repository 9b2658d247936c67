"""Videos, GIFs and images as recorders write them, and the action tables beside them."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import forms
from nanovwm import read_episode, read_episodes
from nanovwm.data.layouts.action_table import read_table
from nanovwm.data.layouts.videos import frame_times
from nanovwm.formats.pictures import read_picture
from nanovwm.messages import InputError

FRAMES = forms.numbered(0, 12)
ACTIONS = np.arange(22, dtype=np.float32).reshape(11, 2) / 4


def write_gif(delays):
    first, *rest = map(Image.fromarray, FRAMES)
    first.save("e.gif", save_all=True, append_images=rest, duration=delays)


def table_of(text):
    Path("t.csv").write_text(text)
    return read_table(Path("t.csv"))


@pytest.mark.parametrize("gap", [0, 3])
def test_a_video_whose_frames_come_in_bursts_gives_each_once(gap):
    bursts = f"settb=1/1000,setpts=floor(N/2)*66+mod(N\\,2)*{gap}"
    options = ["-vf", bursts, "-fps_mode", "passthrough", "-enc_time_base", "1/1000"]
    forms.write_video(Path("e.mkv"), FRAMES, "ffv1", "bgr0", *options)
    assert np.array_equal(read_episode("e.mkv").frames, FRAMES)
    milliseconds = [t // 2 * 66 + t % 2 * gap for t in range(12)]
    np.testing.assert_allclose(frame_times(Path("e.mkv")) * 1000, milliseconds)


@pytest.mark.parametrize("rows", [None, 11, 12])
@pytest.mark.parametrize("delays", [[10] + [100] * 11, [100] * 11 + [900], [100] * 11 + [200], [0, 50] * 6])
def test_a_gif_has_its_own_frames_whatever_their_delays(delays, rows):
    write_gif(delays)
    if rows:
        np.save("e.npy", np.zeros((rows, 2)))
    assert np.array_equal(read_episode("e.gif").frames, FRAMES)


def test_frames_that_a_gif_merged_come_back_if_its_table_needs_them(capsys):
    write_gif([100, 300] + [100] * 10)
    np.save("e.npy", np.zeros((13, 2)))
    assert forms.numbers(read_episode("e.gif").frames) == [0, 1, 1, *range(1, 12)]
    assert "repeated" in capsys.readouterr().err


def drawing(shade):
    """A square on a transparent background, whose hidden colour is the square's."""
    rgba = np.full((16, 16, 4), shade, np.uint8)
    rgba[..., 3] = 0
    rgba[4:8, 4:8, 3] = 255
    rgba[8, 4:8, 3] = 100
    return Image.fromarray(rgba)


def over(colour, image):
    page = Image.new("RGBA", image.size, colour)
    return np.array(Image.alpha_composite(page, image.convert("RGBA")))[..., :3]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("shade", "background"), [(0, "white"), (90, "white"), (255, "black")])
def test_a_drawing_on_a_transparent_background_shows(mode, shade, background):
    file = io.BytesIO()
    drawing(shade).convert(mode).save(file, "PNG")
    want = over(background, Image.open(file))
    assert want.min() < want.max()
    np.testing.assert_allclose(read_picture(file).astype(int), want, atol=1)


def test_black_on_transparent_shows_in_a_video_and_in_an_array():
    frames = np.stack([drawing(0)] * 2)
    np.savez("array.npz", image=frames)
    settings = {"pix_fmt_in": "rgba", "pix_fmt_out": "rgba", "codec": "png", "quality": None}
    writer = forms.imageio_ffmpeg.write_frames("video.mov", (16, 16), **settings)
    for frame in (None, *frames):
        writer.send(frame)
    writer.close()
    for name in ("array.npz", "video.mov"):
        assert np.array_equal(read_episode(name).frames[1], over("white", drawing(0)))


def test_an_alpha_that_is_0_everywhere_hides_nothing():
    Image.fromarray(np.insert(FRAMES[5], 3, 0, axis=2)).save("e.png")
    assert np.array_equal(read_picture(Path("e.png")), FRAMES[5])


@pytest.mark.parametrize(
    "name",
    [
        *("timestamp_ms", "time (s)", "Time [ms]", "t_ms", "wallTime", "elapsed", "capture_time"),
        *("frame #", "Frame No.", "frameNumber", "frame_num", "reward_total", "Cumulative Reward", "return"),
    ],
)
def test_a_clock_a_counter_or_a_sum_is_no_action(name):
    table = table_of(f"{name},dx,dy\n1,0.5,-1\n2,2.25,3\n")
    assert table.actions.tolist() == [[0.5, -1], [2.25, 3]]
    assert (table.names, table.rewards) == ("dx dy", None)


@pytest.mark.parametrize("header", ["i,j,k", "tx,ty,step_size", "a[0],a[1],gripper", "action_w,action_a,action_return"])
def test_an_action_that_is_named_a_little_like_those_stays(header):
    assert table_of(f"{header}\n3,2,1\n0,0,0\n").actions.tolist() == [[3, 2, 1], [0, 0, 0]]


def test_a_column_that_is_left_out_is_named(capsys):
    forms.write_pictures(Path("e"), FRAMES[:3])
    Path("e.csv").write_text("action_x,gripper_width,reward_total,Reward (pts),done\n0.5,1,2,2,0\n0.25,0,5,3,0\n")
    episode = read_episode("e")
    assert (episode.actions.tolist(), episode.rewards.tolist()) == ([[0.5], [0.25]], [2, 3])
    assert "left out: gripper_width reward_total. " in capsys.readouterr().err


@pytest.mark.parametrize("seed", forms.seeds(20))
def test_any_lost_or_doubled_row_is_refused_by_its_line(seed):
    rng = np.random.default_rng(seed)
    name = rng.choice(["frame", "Frame #", "step", "index", ""])
    first = rng.integers(2)
    numbers = list(range(first, 30, rng.integers(1, 4)))

    def read():
        Path("t.csv").write_text(f"{name},dx\n" + "".join(f"{number},0.5\n" for number in numbers))
        return read_table(Path("t.csv")).actions

    assert len(read()) == len(numbers)
    row = rng.integers(1, len(numbers) - 1)
    if seed % 2:
        del numbers[row]
    else:
        numbers.insert(row, numbers[row - 1])
    with pytest.raises(InputError, match=f"t.csv, line {row + 2}: .* missing or doubled"):
        read()


@pytest.mark.parametrize(
    "text", ["t,dx\n0,1\n33,2\n67,3", "frame,step,dx\n0,0,1\n1,4,2\n2,9,3", "id,dx\n7,1\n7,2\n7,3"]
)
def test_times_and_other_counts_may_be_uneven(text):
    assert table_of(text).actions.tolist() == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("dx\n1\n\n2\n3\n", 3),
        ("dx,dy\n1,1\n2,2\n,\n", None),  # too short with or without it
        ("dx,dy\n1,1\n,\n3,3\n", 3),
        ("dx\n1\n\n2\n3\n4\n", 0),  # a row for every frame, so none is lost
        ("frame,dx\n0,1\n,\n1,2\n2,3\n", 0),
        ("dx\r\r\n1\r\r\n2\r\r\n3\r\r\n", 0),
        ('dx,filename\n1,a\n2,"b\nc"\n3,d\n\n', 0),
    ],
)
def test_a_blank_row_is_refused_where_it_may_be_a_lost_action(text, line):
    forms.write_pictures(Path("e"), FRAMES[:4])
    Path("e.csv").write_text(text, newline="")
    if line == 0:
        assert read_episode("e").actions.tolist() == [[1], [2], [3]]
        return
    with pytest.raises(InputError, match=f"e.csv, line {line} is blank" if line else "need 4 or 3 rows"):
        read_episode("e")


def test_an_npz_without_images_is_a_table_and_one_with_them_is_an_episode(capsys):
    for folder in ("data/a", "data/b"):
        forms.write_pictures(Path(folder), FRAMES)
    for name in "cdef":
        forms.write_gif(f"data/{name}.gif", FRAMES)
    for table in ("a", "b/actions", "c"):
        np.savez(f"data/{table}.npz", action=ACTIONS)
    np.savez("data/d.npz", image=FRAMES[::-1], action=ACTIONS)  # d.gif is its preview
    np.savez("data/e.npz", qpos=ACTIONS)
    Path("data/f.npz").write_bytes(Path("data/c.npz").read_bytes()[:100])

    episodes = list(read_episodes("data"))
    assert [forms.numbers(episode.frames)[0] for episode in episodes] == [0, 0, 0, 11]
    assert all(np.array_equal(episode.actions, ACTIONS) for episode in [*episodes, read_episode("data/c.gif")])
    skipped = capsys.readouterr().err
    assert "e.npz has neither frames nor an array named action" in skipped
    assert "f.npz is damaged" in skipped
    assert read_episode("data/d.gif").actions is None
