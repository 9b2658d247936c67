"""Read episodes from videos (through ffmpeg), GIFs and folders of numbered images.

Each may have an action table with the same stem: run7.csv goes with run7.mp4, or with the folder run7/.
"""

import re
import subprocess
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from ...formats.pictures import PICTURES, picture_pixels, read_picture
from ...messages import InputError, import_extra
from ..episodes import MAX_FRAMES, Entry, Stored, choose_camera
from . import action_table

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif")
NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")  # the text before a name's last number, that number, and the text after it


def _ffmpeg_command(path: Path) -> list[str]:
    """Return the command that writes the frames of a video to stdout, as PPM images."""
    ffmpeg = import_extra("imageio_ffmpeg", "imageio-ffmpeg", f"reading {path}").get_ffmpeg_exe()
    command = [ffmpeg, "-v", "error", "-nostdin", "-xerror"]
    # Allow only these containers. Otherwise a playlist named .mp4 could make ffmpeg open other files and URLs.
    command += ["-format_whitelist", "mov,matroska,avi", "-i", f"file:{path}"]
    # By default ffmpeg repeats and drops frames to keep a steady rate, which would misalign them with the actions.
    command += ["-map", "0:v:0", "-fps_mode", "passthrough"]
    command += ["-f", "image2pipe", "-c:v", "ppm", "-pix_fmt", "rgb24", "-"]
    return command


def decode_video(path: Path) -> Generator[np.ndarray, None, None]:
    """Yield each stored frame of a video exactly once, as uint8 [1, H, W, 3]."""
    command = _ffmpeg_command(path)
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        stream = process.stdout
        assert stream
        try:
            # A PPM image is three lines ("P6", the size, the largest value), and then its pixels.
            while stream.readline():
                header = stream.readline() + stream.readline()
                width, height, _ = map(int, header.split())
                pixels = stream.read(height * width * 3)
                yield np.frombuffer(pixels, np.uint8).reshape(1, height, width, 3)
            exit_code = process.wait()
        finally:
            process.kill()  # the caller may stop before the video ends
        log.seek(0)
        first_error = log.readline().decode(errors="replace").strip()
        if first_error or exit_code != 0:
            raise InputError(f"{path.name} is damaged, or no video ({first_error:.150})")


def decode_gif(path: Path, rows: int | None) -> Iterator[np.ndarray]:
    """Yield the frames of a GIF as uint8 [1, H, W, 3]. `rows` is the length of its action table, if it has one.

    GIF writers merge equal frames into one longer frame. So a frame that lasts n times as long as the shortest is
    yielded n times, unless the total would then not match the table.
    """
    with warnings.catch_warnings(action="ignore"):  # Pillow warns about sizes that our own limit refuses
        gif = Image.open(path)
    with gif:
        durations = np.array([frame.info.get("duration", 0) for frame in ImageSequence.Iterator(gif)])
        durations = durations.clip(min=10)  # milliseconds; a GIF's clock has no finer tick
        repeats = np.rint(durations / durations.min()).astype(int)
        if rows is not None and repeats.sum() not in (rows, rows + 1):
            repeats[:] = 1
        for frame, count in zip(ImageSequence.Iterator(gif), repeats, strict=True):
            pixels = picture_pixels(frame)[None]
            for _ in range(min(count, MAX_FRAMES)):
                yield pixels


def open_media(cameras: dict[str, list[Path]], tables: Sequence[Path], camera: str | None) -> Stored:
    """Load an episode's action table. Its frames are decoded as they are iterated over.

    `cameras` gives each camera's files: one video, or its numbered images. `camera` is ignored if there is only one.
    """
    if len(tables) > 1:
        raise InputError(f"has two action tables, {tables[0].name} and {tables[1].name}. Keep one.")
    if len(cameras) > 1:
        camera = choose_camera(list(cameras), camera)
        files = cameras[camera]
    else:
        camera = None
        files = next(iter(cameras.values()))

    actions = None
    rewards = None
    action_names = ""
    if tables:
        actions, rewards, action_names = action_table.read_action_table(tables[0])

    frames: Iterator[np.ndarray]
    if len(files) > 1:
        _check_numbering(files)
        frames = (read_picture(file)[None] for file in files)
    elif _is_gif(files[0]):
        rows = None
        if actions is not None and actions.ndim > 0:
            rows = len(actions)
        frames = decode_gif(files[0], rows)
    else:
        frames = decode_video(files[0])
    return Stored(frames, actions, rewards, camera, action_names=action_names)


def _is_gif(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GIF8"


def _check_numbering(files: Sequence[Path]) -> None:
    """Refuse images whose numbers count the frames, but skip or repeat one. Timestamps may be unevenly spaced."""
    numbers = [float(camera_and_number(file)[1]) for file in files]
    gaps = np.diff(numbers)
    are_timestamps = np.median(gaps) > 1
    irregular = np.flatnonzero(gaps != 1)
    if not are_timestamps and len(irregular) > 0:
        before = files[irregular[0]]
        after = files[irregular[0] + 1]
        raise InputError(f"a frame is missing or doubled between {before.name} and {after.name}")


def camera_and_number(file: Path) -> tuple[str, int]:
    """Return ("wrist", 12) for `wrist_012.png`. The number is -1 if the name has none."""
    match = NUMBERED.fullmatch(file.stem)
    if match is None:
        return file.stem, -1
    before, digits, after = match.groups()
    camera = (before + after).strip("_-. ")
    return camera, int(digits)


def tables_by_stem(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Return the action tables among `files`, grouped by their lower-case stem."""
    tables = defaultdict(list)
    for file in files:
        if file.suffix.lower() in action_table.SUFFIXES:
            tables[file.stem.lower()].append(file)
    return tables


def _image_sequences(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Return each camera's numbered images, in order. A single image is not a sequence."""
    images = [file for file in files if file.suffix.lower() in PICTURES]
    sequences = defaultdict(list)
    for image in sorted(images, key=camera_and_number):
        camera, number = camera_and_number(image)
        if number >= 0:
            sequences[camera].append(image)
    return {camera: sequence for camera, sequence in sequences.items() if len(sequence) > 1}


def media_entry(
    path: Path, layout: str, cameras: dict[str, list[Path]], tables: list[Path], camera: str | None
) -> Entry:
    files: list[Path] = []
    for camera_files in cameras.values():
        files += camera_files
    files += tables
    return Entry(path, layout, tuple(files), open=partial(open_media, cameras, tables, camera))


def list_media(folder: Path, files: Sequence[Path], beside: list[Path], camera: str | None) -> list[Entry]:
    """Return the episodes among a folder's `files`. `beside` are the tables next to the folder that have its name.

    Either the whole folder is one episode, with one camera per image sequence or video, or each video is an episode.
    """
    tables = tables_by_stem(files)
    folder_tables = list(beside)
    for stem in {folder.name.lower(), "action", "actions"}:
        folder_tables += tables.get(stem, [])
    videos = [file for file in files if file.suffix.lower() in VIDEOS]
    videos_have_tables = any(video.stem.lower() in tables for video in videos)
    one_table_for_all = bool(folder_tables) and not videos_have_tables

    # Without a table for the whole folder, images beside videos are more likely to be their thumbnails.
    sequences = _image_sequences(files)
    if sequences and (one_table_for_all or not videos):
        return [media_entry(folder, "picture folder", sequences, folder_tables, camera)]
    if videos and one_table_for_all:
        views = {video.stem: [video] for video in videos}
        return [media_entry(folder, "video", views, folder_tables, camera)]

    entries = []
    for video in videos:
        own_tables = tables.get(video.stem.lower(), [])
        entries.append(media_entry(video, "video", {"": [video]}, own_tables, camera))
    return entries
