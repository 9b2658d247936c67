"""Read episodes from videos (through ffmpeg), GIFs and folders of numbered images.

Each may have an action table with the same stem: run7.csv goes with run7.mp4, or with the folder run7/.
"""

import itertools
import math
import re
import subprocess
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from ...formats.pictures import PICTURES, picture_pixels, read_picture, without_alpha
from ...messages import InputError, import_extra
from ..episodes import Entry, Stored, choose_camera
from . import action_table

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif")
NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")  # the text before a name's last number, that number, and the text after it
DISCARD_FLAG = 4  # of a packet that is decoded but not shown, as before the start of a trimmed MP4
TIME_MARGIN = 2.0  # seconds: frames are stored out of order, so those nearest to a seek or a cut may be lost
NO_TIME = -(2**63)  # ffmpeg's pts of a packet that has none, as in an AVI


def _ffmpeg_input(path: Path, start: float) -> list[str]:
    """Return the start of an ffmpeg command that reads the first video stream of `path`, from `start` seconds on."""
    ffmpeg = import_extra("imageio_ffmpeg", "imageio-ffmpeg", f"reading {path}").get_ffmpeg_exe()
    command = [ffmpeg, "-v", "error", "-nostdin"]
    if start > 0:
        command += ["-ss", f"{start:.6f}"]
    # Allow only these containers. Otherwise a playlist named .mp4 could make ffmpeg open other files and URLs.
    command += ["-format_whitelist", "mov,matroska,avi", "-i", f"file:{path}", "-map", "0:v:0"]
    return command


def decode_video(path: Path, start: float = 0.0) -> Generator[np.ndarray, None, None]:
    """Yield each stored frame of a video from `start` seconds on, exactly once, as uint8 [1, H, W, 3]."""
    sought = max(start - TIME_MARGIN, 0)
    trim = f"trim=start={start - sought:.6f}," if start else ""
    command = [*_ffmpeg_input(path, sought), "-xerror"]
    # By default ffmpeg repeats and drops frames to keep a steady rate, which would misalign them with the actions.
    command += ["-fps_mode", "passthrough"]
    # At a variable rate two frames may round to one output time, which ffmpeg reports as an error. So renumber them.
    command += ["-bsf:v", "setts=ts=N"]
    command += ["-f", "image2pipe", "-c:v", "pam", "-vf", f"{trim}format=rgb24|rgba", "-"]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        stream = process.stdout
        assert stream
        try:
            # A PAM image is "P7", six lines that begin with "WIDTH 64", "HEIGHT 48" and "DEPTH 3", and then its pixels.
            while stream.readline():
                header = [stream.readline() for _ in range(6)]
                width, height, depth = (int(line.split()[1]) for line in header[:3])
                pixels = stream.read(height * width * depth)
                frame = np.frombuffer(pixels, np.uint8).reshape(1, height, width, depth)
                yield without_alpha(frame) if depth == 4 else frame
            exit_code = process.wait()
        finally:
            process.kill()  # the caller may stop before the video ends
        log.seek(0)
        first_error = log.readline()
        if first_error or exit_code != 0:
            raise _damaged(path, first_error)


def frame_times(path: Path, start: float = 0.0, end: float = math.inf) -> np.ndarray:
    """Return the times of a video's frames from `start` to `end` seconds, and of some around them, without decoding."""
    start = max(start - TIME_MARGIN, 0)
    command = _ffmpeg_input(path, start)
    if end < math.inf:
        command += ["-t", f"{end + TIME_MARGIN - start:.6f}"]
    result = subprocess.run([*command, "-c", "copy", "-f", "framecrc", "-"], capture_output=True)
    time_base = 0.0  # seconds per tick
    ticks = []
    # After the comments, each line is a packet: "stream, dts, pts, duration, size, checksum", and perhaps its flags.
    for line in result.stdout.decode(errors="replace").splitlines():
        if line.startswith("#tb"):
            time_base = float(Fraction(line.split()[-1]))
        if line.startswith("#"):
            continue
        flags = re.search(r"F=(0x\w+)", line)
        if flags is not None and int(flags[1], 16) & DISCARD_FLAG:
            continue
        dts, pts = map(int, line.split(",")[1:3])
        ticks.append(dts if pts == NO_TIME else pts)
    if not ticks:
        raise _damaged(path, result.stderr.partition(b"\n")[0])
    return start + np.sort(ticks) * time_base


def _damaged(path: Path, ffmpeg_error: bytes) -> InputError:
    cause = ffmpeg_error.decode(errors="replace").strip()
    return InputError(f"{path.name} is damaged, or no video ({cause:.150})")


def _open_gif(path: Path) -> Image.Image:
    with warnings.catch_warnings(action="ignore"):  # Pillow warns about sizes that our own limit refuses
        return Image.open(path)


def _gif_repeats(path: Path, rows: int | None) -> list[int]:
    """Return how many of the episode's frames each of a GIF's frames stands for: 1, unless a table shows otherwise.

    GIF writers merge equal frames into one longer frame. So a frame that lasts n times as long as the shortest counts
    n times, if that is what fits a table of `rows` rows.
    """
    with _open_gif(path) as gif:
        durations = np.array([frame.info.get("duration", 0) for frame in ImageSequence.Iterator(gif)])
    durations = durations.clip(min=10)  # milliseconds; a GIF's clock has no finer tick
    repeats = np.rint(durations / durations.min()).astype(int)
    fits_the_table = rows is not None and repeats.sum() in (rows, rows + 1)
    only_lingers_at_the_end = rows == len(repeats) and (repeats[:-1] == 1).all()  # then no action moves either way
    if fits_the_table and not only_lingers_at_the_end:
        return repeats.tolist()
    return [1] * len(repeats)


def decode_gif(path: Path, rows: int | None) -> Iterator[np.ndarray]:
    """Yield the frames of a GIF as uint8 [1, H, W, 3]. `rows` is the length of its action table, if it has one."""
    repeats = _gif_repeats(path, rows)
    with _open_gif(path) as gif:
        for frame, count in zip(ImageSequence.Iterator(gif), repeats, strict=True):
            yield from itertools.repeat(picture_pixels(frame)[None], count)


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
    if not tables:
        return Stored(_decode(files, rows=None), camera=camera)

    table = action_table.read_table(tables[0])
    rows = len(table.actions) if table.actions.ndim > 0 else None
    notes: tuple[str, ...] = ()
    if _is_gif(files[0]) and max(_gif_repeats(files[0], rows)) > 1:
        notes = ("the GIF's longer frames are repeated, since that fits its table",)

    def frames() -> Iterator[np.ndarray]:
        count = 0
        for frame in _decode(files, rows):
            count += 1
            yield frame
        action_table.check_blank_lines(table, count, tables[0])

    return action_table.with_table(Stored(frames(), camera=camera, notes=notes), table, tables[0])


def _decode(files: Sequence[Path], rows: int | None) -> Iterator[np.ndarray]:
    """Return the frames [1, H, W, 3] of one camera: numbered images, a GIF whose table has `rows` rows, or a video."""
    if len(files) > 1:
        _check_numbering(files)
        return (read_picture(file)[None] for file in files)
    if _is_gif(files[0]):
        return decode_gif(files[0], rows)
    return decode_video(files[0])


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
    """Return the `files` that may be action tables, grouped by their lower-case stem. `is_table` tells for sure."""
    tables = defaultdict(list)
    for file in files:
        if file.suffix.lower() in action_table.SUFFIXES:
            tables[file.stem.lower()].append(file)
    return tables


def npz_tables(folder: Path, files: Sequence[Path], subfolders: Sequence[str]) -> set[Path]:
    """Return the .npz files among a folder's `files` that are no episodes, but the tables of videos or images."""
    stems = {name.lower() for name in subfolders}
    stems |= {file.stem.lower() for file in files if file.suffix.lower() in VIDEOS}
    if any(file.suffix.lower() in VIDEOS + PICTURES for file in files):
        stems |= _folder_table_stems(folder)
    candidates = [file for file in files if file.suffix.lower() == ".npz" and file.stem.lower() in stems]
    return {file for file in candidates if action_table.is_table(file)}


def _folder_table_stems(folder: Path) -> set[str]:
    """Return the stems that a table in `folder` has if it belongs to the whole folder."""
    return {folder.name.lower(), "action", "actions"}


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
    files = (*itertools.chain(*cameras.values()), *tables)
    return Entry(path, layout, files, open=partial(open_media, cameras, tables, camera))


def tables_of_video(video: Path) -> list[Path]:
    """Return the action tables of a video that is read by itself: those with its stem, or else its folder's."""
    candidates = tables_by_stem(list(video.parent.iterdir()))
    own_tables = list(filter(action_table.is_table, candidates.get(video.stem.lower(), [])))
    folder_tables = candidates.get("actions", []) + candidates.get("action", [])
    return own_tables or list(filter(action_table.is_table, folder_tables))


def list_media(folder: Path, files: Sequence[Path], beside: list[Path], camera: str | None) -> list[Entry]:
    """Return the episodes among a folder's `files`. `beside` are the tables next to the folder that have its name.

    Either the whole folder is one episode, with one camera per image sequence or video, or each video is an episode.
    """
    tables = tables_by_stem(files)
    folder_tables = [table for table in beside if action_table.is_table(table)]
    for stem in _folder_table_stems(folder):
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
