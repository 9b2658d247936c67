"""One episode, in every form but .npz (test_episodes.py), and the tables that go with pictures."""

import contextlib
import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import forms
from nanovwm import read_episode
from nanovwm.data import find
from nanovwm.data.layouts import lerobot
from nanovwm.data.layouts.action_table import read_table
from nanovwm.messages import InputError
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture

RNG = np.random.default_rng(0)
FRAMES = RNG.integers(0, 256, (16, 3), np.uint8)[RNG.integers(16, size=(12, 16, 20))]  # few colours, for the GIF
FRAMES[4:6] = FRAMES[3]  # a pause, which a GIF stores as one frame
ACTIONS, REWARDS = RNG.normal(size=(11, 3)).astype(np.float32), RNG.normal(size=11).astype(np.float32)
EPISODE = FRAMES, ACTIONS, REWARDS
WRITERS = {
    "e.mkv": lambda path: forms.write_video(path, FRAMES, "ffv1", "bgr0"),
    "e.MP4": lambda path: forms.write_video(path, FRAMES, "libx264rgb", "rgb24", "-crf", "0"),
    "e.gif": lambda path: forms.write_gif(path, FRAMES),
    "e": lambda path: forms.write_pictures(path, FRAMES),
    "E": lambda path: forms.write_pictures(path, np.insert(FRAMES, 3, 255, axis=3), "cam1_frame_{:03d}.PNG"),
    "demos.hdf5": lambda path: forms.write_hdf5(path, [EPISODE]),
    "hdf5.data": lambda path: forms.write_hdf5(path, [EPISODE]),
    "v2": lambda path: forms.write_lerobot(path, [EPISODE], "v2.1", "image"),
    "v3": lambda path: forms.write_lerobot(path, [EPISODE], "v3.0", "image"),
}


def numbered_episodes(count):
    lengths = RNG.integers(5, 40, count)
    parts = zip(lengths.cumsum() - lengths, lengths, strict=True)
    return [(forms.numbered(first, n), np.float32(RNG.normal(size=(n - 1, 2))), np.zeros(n - 1)) for first, n in parts]


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_reads_the_same(name):
    WRITERS[name](Path(name))
    forms.write_csv("e.csv", ACTIONS, REWARDS)
    if Path(name).is_dir():
        for stray in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt", "cover.png"):
            Path(name, stray).write_bytes(b"stray")
    episode = read_episode(name)
    for got, want in zip((episode.frames, episode.actions, episode.rewards), EPISODE, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(("name", "codec"), [("e.mp4", "libx264"), ("e.webm", "libvpx-vp9"), ("e.avi", "mjpeg")])
def test_a_lossy_video_gives_the_same_frame_numbers(name, codec):
    uneven = ["-vf", "setpts=PTS*(1+N/10)", "-fps_mode", "vfr"] * (name == "e.mp4")  # as a phone records
    forms.write_video(Path(name), forms.numbered(0, 12), codec, "yuvj420p" if codec == "mjpeg" else "yuv420p", *uneven)
    np.save("e.npy", forms.padded(ACTIONS))
    episode = read_episode(name)
    assert forms.numbers(episode.frames) == list(range(12)) and np.array_equal(episode.actions, ACTIONS)


@pytest.mark.parametrize(
    ("version", "codec"),
    [
        ("v3.0", "libx264"),
        pytest.param("v2.1", "libx264", marks=pytest.mark.slow),
        pytest.param("v3.0", "libaom-av1", marks=pytest.mark.slow),
    ],
)
def test_lerobot_frames_are_exact_across_borders_and_decoded_once(version, codec, monkeypatch):
    episodes, decoded, decode = numbered_episodes(7), [], lerobot.decode_video
    forms.write_lerobot(Path("set"), episodes, version, codec=codec, cameras=("top", "wrist"))
    with pytest.raises(InputError, match=r"several cameras: observation.images.top, observation.images.wrist"):
        read_episode("set", episode=0)
    with pytest.raises(InputError, match="holds 7 episodes"):
        read_episode("set", "top")
    for number, (frames, actions, _) in enumerate(episodes):
        episode = read_episode("set", ("top", "wrist")[number % 2], episode=number)
        assert forms.numbers(episode.frames) == forms.numbers(frames) and np.array_equal(episode.actions, actions)

    monkeypatch.setattr(lerobot, "decode_video", lambda *args: decoded.append(args) or decode(*args))
    for _ in range(2):
        (dataset,) = Mixture(DataConfig("set", clip_frames=2, camera="top", holdout=0.4), 80).datasets
        sources = dataset.train.sources + dataset.held.sources
        seen = [number for source in sources for number in forms.numbers(source.frames(slice(None)))]
        assert sorted(seen) == list(range(sum(len(frames) for frames, _, _ in episodes)))
    assert len(decoded) == len(set(decoded)) == len(episodes)


@pytest.mark.parametrize(
    "encoding",
    [
        "libx264 -g 40 -bf 3 -x264-params open-gop=1",
        pytest.param("libx264 -g 2", marks=pytest.mark.slow),
        pytest.param("libx265 -g 50", marks=pytest.mark.slow),
        pytest.param("libsvtav1 -g 2", marks=pytest.mark.slow),
    ],
)
def test_seeking_in_a_long_video_gives_the_frames_of_decoding_it_all(encoding):
    video, rate = Path("long.mp4"), 30000 / 1001
    source = ["-f", "lavfi", "-i", "testsrc2=size=64x64:rate=30000/1001", "-frames:v", "400"]
    ffmpeg = pytest.importorskip("imageio_ffmpeg").get_ffmpeg_exe()
    subprocess.run([ffmpeg, "-v", "error", *source, "-c:v", *encoding.split(), video], check=True)
    whole = np.concatenate(list(lerobot.decode_video(video)))
    for first, stop in pairwise([0, 1, 79, 159, 241, 399, 400]):
        start, end = np.float32([first / rate, stop / rate]).tolist()
        times = lerobot.frame_times(video, start, end)
        numbers = lerobot._frames_of_rows(times, np.zeros(stop - first), start, end, video)
        assert len(times) < 300
        assert np.array_equal(np.concatenate(list(lerobot._decode_frames(video, times, numbers))), whole[first:stop])


def test_a_lerobot_template_stays_in_its_folder():
    forms.write_lerobot(Path("set"), [EPISODE], "v2.1", "image")
    info = json.loads(Path("set/meta/info.json").read_text())
    Path("set/meta/info.json").write_text(json.dumps(info | {"data_path": "../{episode_index}.parquet"}))
    with pytest.raises(InputError, match="outside the data set"):
        read_episode("set")


def test_a_data_set_may_be_a_hub_id(monkeypatch):
    forms.write_lerobot(Path("snapshot"), [EPISODE], "v3.0", "image")
    asked = {("lab/pushes", "dataset"): "snapshot"}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, repo_type, **_: asked[name, repo_type])
    assert np.array_equal(read_episode("lab/pushes").frames, FRAMES)


def test_hdf5_demos_are_in_numeric_order_and_keep_their_own_split():
    forms.write_hdf5("demos.h5", episodes := numbered_episodes(12), valid=[3, 10])
    assert np.array_equal(read_episode("demos.h5", episode=2, upside_down=True).frames, episodes[2][0][:, ::-1])
    (dataset,) = Mixture(DataConfig("demos.h5", clip_frames=2), 16).datasets
    assert [source.name for source in dataset.held.sources] == ["demos.h5 demo_3", "demos.h5 demo_10"]
    with h5py.File("demos.h5", "a") as file:
        file["data/demo_0/obs/wrist_image"] = file["data/demo_0/obs/wrist_depth"] = episodes[0][0]
    with pytest.raises(InputError, match=r"several cameras: agentview_image, wrist_image\. "):
        read_episode("demos.h5", episode=0)


@pytest.mark.parametrize("as_videos", [False, True])
def test_a_folder_may_hold_several_cameras(as_videos):
    Path("e").mkdir()
    for camera, frames in {"front": FRAMES, "wrist": FRAMES[::-1]}.items():
        if as_videos:
            forms.write_gif(f"e/{camera}.gif", frames)
        else:
            forms.write_pictures(Path("e"), frames, camera + "_{}.png")
    np.save("e/actions.npy", ACTIONS)
    with pytest.raises(InputError, match="several cameras: front, wrist"):
        read_episode("e")
    episode = read_episode("e", "WRIST")
    assert np.array_equal(episode.frames, FRAMES[::-1]) and np.array_equal(episode.actions, ACTIONS)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("e/5.png").unlink(), "missing or doubled between 4.png and 6.png"),
        (lambda: Path("e/5.png").write_bytes(b"\x89PNG"), "5.png is not a readable picture"),
        (lambda: Image.new("RGB", (4, 4)).save("e/5.png"), "frame 5 is 4×4, but the first is 20×16"),
        (lambda: Image.new("I;16", (20, 16)).save("e/5.png"), "more than 8 bits"),
        (lambda: np.save("e.npy", ACTIONS), "two action tables"),
    ],
)
def test_a_bad_picture_folder_is_refused(spoil, message):
    forms.write_pictures(Path("e"), FRAMES)
    forms.write_csv("e.csv", ACTIONS, REWARDS)
    spoil()
    with pytest.raises(InputError, match=message):
        read_episode("e")


@pytest.mark.parametrize("name", ["e.mkv", "e.MP4", "e.gif", "demos.hdf5"])
def test_a_file_cut_short_is_refused(name):
    WRITERS[name](path := Path(name))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{name}.*damaged"):
        read_episode(name)


def test_tables_with_their_columns_in_another_order_are_refused():
    for name, header in {"1": "dx,dy,dz", "2": "dy,dx,dz"}.items():
        forms.write_pictures(Path("data", name), FRAMES)
        np.savetxt(f"data/{name}.csv", ACTIONS, delimiter=",", header=header)
    with pytest.raises(InputError, match="different orders"):
        Mixture(DataConfig("data", clip_frames=2), 16)


def test_a_playlist_is_not_followed():
    WRITERS["e.mkv"](Path("other.mkv"))
    Path("e.mp4").write_text("ffconcat version 1.0\nfile other.mkv\n")
    with pytest.raises(InputError, match="no video"):
        read_episode("e.mp4")


@pytest.mark.parametrize(
    ("name", "module"), [("e.mkv", "imageio_ffmpeg"), ("demos.hdf5", "h5py"), ("v3", "pyarrow.parquet")]
)
def test_a_missing_extra_stops_and_is_not_taken_for_damage(name, module, monkeypatch, episode_file):
    episode_file("data/good.npz")
    WRITERS[name](Path("data", name))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match="pip install"):
        Mixture(DataConfig("data", clip_frames=2), 16)


def test_links_are_followed_once(episode_file):
    episode_file("elsewhere/1.npz"), episode_file("data/2.npz")
    Path("data/more").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../data")
    assert [entry.name for entry in find.find_episodes("data", None)[1]] == ["data/2.npz", "data/more/1.npz"]


TABLES = {
    "bare": "0.5,-1\n2.25,3\n",
    "named": "\ufeffStep, Action X, Action Y, Gripper Width, Done\r\n0,0.5,-1,7,False\r\n1,2.25,3,7,True\r\n\r\n",
    "unnamed axes": "timestamp,dx,dy,filename\n0.0,0.5,-1,0.png\n0.1,2.25,3,1.png",
    "german": "sep=;\nVersuch 3;;\n;;\nframe;dx;dy;;\n1;0,5;\N{MINUS SIGN}1;;\n;;;;\n2;2,25E+00;3;;\n",
    "quoted commas": 'a0,a1\n"0,5",-1\n"2,25",3\n',
    "tabs": "dx\tdy\n.5\t-1.\n+2.25\t3\n",
    "savetxt": "# dx dy\n5.0e-01 -1.0e+00\n2.25e+00  3.0e+00\n",
    "pandas": ",0,1\n0,0.5,-1.0\n1,2.25,3.0\n",
    "pandas without index": "0,1\n0.5,-1.0\n2.25,3.0\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("table", TABLES)
def test_tables_as_spreadsheets_save_them(table, encoding):
    Path("t.csv").write_bytes(TABLES[table].removeprefix("\ufeff" * (encoding != "utf-8")).encode(encoding))
    assert read_table(Path("t.csv")).actions.tolist() == [[0.5, -1], [2.25, 3]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Run 3\ndx,angle (°)\n1,2\n".encode("cp1252"), "line 2 has the byte 0xb0"),
        ("dx,dy\n1,2\n".encode("utf-8-sig") + b"3,\xff", "line 3 has the byte 0xff"),
        ("dx,dy\n1,2".encode("utf-16")[:-1], "line 2 has the byte 0x32"),
    ],
)
def test_a_table_that_does_not_decode_is_refused_by_line(content, cause):
    Path("t.csv").write_bytes(content)
    with pytest.raises(InputError, match=rf"t\.csv is not text in UTF-8 or UTF-16 \({cause}\)"):
        read_table(Path("t.csv"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dx;dy\n1,234;2\n5,678;3", "line 2: the comma in 1,234 may part thousands"),
        ("dx;dy\n1.5;2\n2,5;3", "line 3: the comma"),
        ("action\n0,5\n1\n2", "line 2: 2 cells"),
        ("dx,dy\n1,2\n3,#DIV/0!", "line 3: '#DIV/0!' is not"),
        ("frame,dx\n1,2\n0,3", "line 3: the column 'frame' is out of order"),
        ("time,dx\n0,2\n,3", "line 3: the column 'time' is empty"),
        ("frame,dx\n0,2\n1,3\nTotal,5", "line 4: 'Total'"),
        ("frame,reward\n0,1", "no column of actions"),
        ("\n", "is empty"),
    ],
)
def test_an_ambiguous_table_is_refused_by_line(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(Path("t.csv"))


@pytest.mark.parametrize("seed", forms.seeds(40))
def test_any_table_of_numbers_reads_back_and_any_noise_is_refused_cleanly(seed):
    rng = np.random.default_rng(seed)
    rows, delimiter = rng.normal(size=(rng.integers(1, 9), rng.integers(2, 6))), rng.choice(list(",;\t "))
    mark, header = rng.choice(list(".,")) if delimiter in ";\t" else ".", [f"j{i}" for i in range(rows.shape[1])]
    lines = [header] * rng.integers(2) + [[repr(x).replace(".", mark) for x in row] for row in rows.tolist()]
    text = rng.choice(["\n", "\r\n", "\r"]).join(map(delimiter.join, lines))
    Path("t.csv").write_text(text, newline="")
    assert np.array_equal(read_table(Path("t.csv")).actions, rows)
    for _ in range(20):
        Path("t.csv").write_text("".join(rng.choice(list('01.,;" \t\n#a-'), rng.integers(30))))
        with contextlib.suppress(InputError):
            assert read_table(Path("t.csv")).actions.ndim == 2
