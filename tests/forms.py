"""Write episodes in each form that people have them. `episodes` are (frames [T, H, W, 3], actions, rewards)."""

import io
import json

import h5py
import imageio_ffmpeg
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

BITS, FPS = 10, 30


def numbered(first, count):
    """Frames whose stripes spell their number, which survives a lossy codec."""
    bits = (np.arange(first, first + count)[:, None] >> np.arange(BITS) & 1).astype(np.uint8) * 255
    return np.ascontiguousarray(np.broadcast_to(bits.repeat(8, 1)[:, None, :, None], (count, 32, 8 * BITS, 3)))


def numbers(frames):
    stripes = frames.reshape(len(frames), frames.shape[1], BITS, -1).mean((1, 3)) > 127
    return (stripes @ (1 << np.arange(BITS))).tolist()


def padded(rows, before=False):
    return np.insert(rows, 0 if before else len(rows), 99, axis=0)


def write_video(path, frames, codec="libx264", pixels="yuv420p", *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    settings = {"codec": codec, "pix_fmt_out": pixels, "macro_block_size": 1, "output_params": list(options)}
    writer = imageio_ffmpeg.write_frames(str(path), frames.shape[2:0:-1], fps=FPS, quality=None, **settings)
    for frame in (None, *frames):
        writer.send(frame)
    writer.close()


def write_gif(path, frames):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, duration=100)


def write_pictures(folder, frames, name="{}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / name.format(number))


def write_csv(path, actions, rewards):
    header = ",".join(["frame", *(f"action_{i}" for i in range(actions.shape[1])), "reward"])
    np.savetxt(path, np.column_stack([range(len(actions)), actions, rewards]), "%.9g", ",", header=header, comments="")


def write_hdf5(path, episodes, valid=()):
    with h5py.File(path, "w") as file:
        for number, (frames, actions, rewards) in enumerate(episodes):
            arrays = {"obs/agentview_image": frames, "obs/eef_pos": np.zeros((len(frames), 3))}
            for key, array in (arrays | {"actions": padded(actions), "rewards": padded(rewards)}).items():
                file[f"data/demo_{number}/{key}"] = array
        if valid:
            file["mask/valid"] = np.array([f"demo_{number}" for number in valid], "S")


def png(frame):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def write_lerobot(root, episodes, version, kind="video", codec="libx264", cameras=("top",)):
    """In v3.0, a data file holds two episodes, the first camera's videos three, and the second's four."""
    v3, keys = version == "v3.0", [f"observation.images.{camera}" for camera in cameras]
    features = {key: {"dtype": kind} for key in keys} | {k: {"dtype": "float32"} for k in ("action", "next.reward")}
    chunk = "chunk-{chunk_index:03d}" if v3 else "chunk-{episode_chunk:03d}"
    name = "file-{file_index:03d}" if v3 else "episode_{episode_index:06d}"
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "features": features}
    info["data_path"] = f"data/{chunk}/{name}.parquet"
    info["video_path"] = (
        f"videos/{{video_key}}/{chunk}/{name}.mp4" if v3 else f"videos/{chunk}/{{video_key}}/{name}.mp4"
    )
    tables, videos, index = {}, {}, []
    for number, (frames, actions, rewards) in enumerate(episodes):
        steps, place = np.arange(len(frames)), {"episode_index": number, "episode_chunk": number // 2, "chunk_index": 0}
        columns = {"episode_index": [number] * len(steps), "frame_index": steps, "timestamp": np.float32(steps / FPS)}
        columns |= {"action": list(padded(actions)), "next.reward": padded(rewards)}
        row = {"episode_index": number, "length": len(steps), "data/chunk_index": 0, "data/file_index": number // 2}
        for every, key in enumerate(keys, 3):
            if kind == "image":
                columns[key] = [png(frame) for frame in frames]
                continue
            video = videos.setdefault(info["video_path"].format(video_key=key, file_index=number // every, **place), [])
            start = {"chunk_index": 0, "file_index": number // every, "from_timestamp": np.float32(len(video) / FPS)}
            row |= {f"videos/{key}/{field}": value for field, value in start.items()}
            video.extend(frames)
        tables.setdefault(info["data_path"].format(file_index=number // 2, **place), []).append(pa.table(columns))
        index.append(row)
    if v3:
        tables["meta/episodes/chunk-000/file-000.parquet"] = [pa.Table.from_pylist(index)]
    for path, parts in tables.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.concat_tables(parts), root / path)
    for path, frames in videos.items():
        write_video(root / path, np.array(frames), codec, "yuv420p", *["-cpu-used", "8"] * (codec == "libaom-av1"))
    (root / "meta").mkdir(exist_ok=True)
    (root / "meta/info.json").write_text(json.dumps(info))
    if not v3:
        (root / "meta/episodes.jsonl").write_text("".join(json.dumps(row, default=float) + "\n" for row in index))


def seeds(count):
    """The seeds of a property test. All but the first quarter are slow."""
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= count / 4)) for seed in range(count)]
