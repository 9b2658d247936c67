"""Videos, GIFs and folders of numbered pictures, each with an action table of the same stem, or none."""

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
NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")


def decode_video(path: Path) -> Generator[np.ndarray, None, None]:
    """Each stored frame [1, H, W, 3] once. Left to itself, ffmpeg repeats and drops frames to keep a steady rate."""
    ffmpeg = import_extra("imageio_ffmpeg", "imageio-ffmpeg", f"reading {path}").get_ffmpeg_exe()
    # Only these containers, or a playlist named .mp4 would have ffmpeg open other files and addresses.
    reading = ["-v", "error", "-nostdin", "-xerror", "-format_whitelist", "mov,matroska,avi", "-i", f"file:{path}"]
    writing = ["-map", "0:v:0", "-fps_mode", "passthrough", "-f", "image2pipe", "-c:v", "ppm", "-pix_fmt", "rgb24", "-"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([ffmpeg, *reading, *writing], stdout=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdout
        try:
            while process.stdout.readline():  # a PPM is three lines, of which the second has its size, and the pixels
                width, height, _ = map(int, (process.stdout.readline() + process.stdout.readline()).split())
                yield np.frombuffer(process.stdout.read(height * width * 3), np.uint8).reshape(1, height, width, 3)
            failed = process.wait()
        finally:
            process.kill()
        log.seek(0)
        if (complaint := log.readline().decode(errors="replace").strip()) or failed:
            raise InputError(f"{path.name} is damaged, or no video ({complaint:.150})")


def decode_gif(path: Path, rows: int | None) -> Iterator[np.ndarray]:
    """Writers merge equal frames into one long one, so those are repeated again, unless that misfits the table."""
    with warnings.catch_warnings(action="ignore"):  # of a size that our own limit refuses
        gif = Image.open(path)
    with gif:
        durations = np.array([frame.info.get("duration", 0) for frame in ImageSequence.Iterator(gif)]).clip(10)
        repeats = np.rint(durations / durations.min()).astype(int)
        if rows is not None and repeats.sum() not in (rows, rows + 1):
            repeats[:] = 1
        for frame, count in zip(ImageSequence.Iterator(gif), repeats, strict=True):
            yield from [picture_pixels(frame)[None]] * min(count, MAX_FRAMES)


def open_media(cameras: dict[str, list[Path]], tables: Sequence[Path], camera: str | None) -> Stored:
    """A camera is one video, or its numbered pictures. A lone one has no name to ask for."""
    if len(tables) > 1:
        raise InputError(f"has two action tables, {tables[0].name} and {tables[1].name}. Keep one.")
    camera = choose_camera(list(cameras), camera) if len(cameras) > 1 else None
    files = next(iter(cameras.values())) if camera is None else cameras[camera]
    actions, rewards, names = action_table.read_action_table(tables[0]) if tables else (None, None, "")
    if len(files) > 1:
        gaps = np.diff([float(numbered(file)[1]) for file in files])
        if np.median(gaps) <= 1 and len(odd := np.flatnonzero(gaps != 1)):  # time stamps may be uneven; counts not
            raise InputError(f"a frame is missing or doubled between {files[odd[0]].name} and {files[odd[0] + 1].name}")
        return Stored((read_picture(file)[None] for file in files), actions, rewards, camera, action_names=names)
    with files[0].open("rb") as file:
        is_gif = file.read(4) == b"GIF8"
    rows = len(actions) if actions is not None and actions.ndim else None
    frames = decode_gif(files[0], rows) if is_gif else decode_video(files[0])
    return Stored(frames, actions, rewards, camera, action_names=names)


def numbered(file: Path) -> tuple[str, int]:
    """`wrist_012.png` is frame 12 of "wrist"."""
    parts = NUMBERED.fullmatch(file.stem)
    return ((parts[1] + parts[3]).strip("_-. "), int(parts[2])) if parts else (file.stem, -1)


def tables_by_stem(files: Sequence[Path]) -> dict[str, list[Path]]:
    tables = defaultdict(list)
    for file in files:
        if file.suffix.lower() in action_table.SUFFIXES:
            tables[file.stem.lower()].append(file)
    return tables


def media_entry(
    path: Path, layout: str, cameras: dict[str, list[Path]], tables: list[Path], camera: str | None
) -> Entry:
    files = (*(file for group in cameras.values() for file in group), *tables)
    return Entry(path, layout, files, partial(open_media, cameras, tables, camera))


def list_media(folder: Path, files: Sequence[Path], beside: list[Path], camera: str | None) -> list[Entry]:
    """The episodes among a folder's `files`. `beside` are the tables next to the folder that have its name."""
    tables = tables_by_stem(files)
    own = beside + [table for stem in {folder.name.lower(), "action", "actions"} for table in tables.get(stem, [])]
    videos = [file for file in files if file.suffix.lower() in VIDEOS]
    sequences = defaultdict(list)
    for file in sorted((file for file in files if file.suffix.lower() in PICTURES), key=numbered):
        if numbered(file)[1] >= 0:
            sequences[numbered(file)[0]].append(file)
    cameras = {name: group for name, group in sequences.items() if len(group) > 1}
    paired = any(video.stem.lower() in tables for video in videos)
    if cameras and (not videos or (own and not paired)):  # pictures beside videos are more often their thumbnails
        return [media_entry(folder, "picture folder", cameras, own, camera)]
    if videos and own and not paired:  # one table for all: they are views of one episode
        return [media_entry(folder, "video", {video.stem: [video] for video in videos}, own, camera)]
    return [media_entry(video, "video", {"": [video]}, tables.get(video.stem.lower(), []), camera) for video in videos]
