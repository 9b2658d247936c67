"""Diffusion Policy and UMI buffers, written by zarr itself, whole and damaged."""

import json
import shutil
import sys
import types
from dataclasses import replace
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr

from field_cases import differences, episode, joined, states, then
from nanovwm import read_episode, read_episodes
from nanovwm.data.episodes import Reading
from nanovwm.data.find import find_episodes
from nanovwm.messages import InputError, SetupError
from nanovwm.world.data.cache import Cache

WANTED = [replace(episode(e, n, size=(8, 8)), rewards=None, states=states(e, n)) for e, n in enumerate((5, 3, 6))]
ARRAYS = joined([{"data/img": w.frames, "data/action": then(w.actions), "data/state": w.states} for w in WANTED])
ARRAYS["meta/episode_ends"] = np.array([5, 8, 14])
LZ4 = numcodecs.Blosc("lz4", shuffle=numcodecs.Blosc.NOSHUFFLE)  # Diffusion Policy's two settings
ZSTD = numcodecs.Blosc("zstd", shuffle=numcodecs.Blosc.BITSHUFFLE)
BUFFER = Path("replay.zarr")


def save(arrays=ARRAYS, store=BUFFER, rows=3, **options):
    options = {"zarr_format": 2, "compressors": LZ4} | options
    for name, array in arrays.items():
        chunks = (rows, *[max(size // 2, 3) for size in array.shape[1:]])  # a frame lies in several chunks
        zarr.create_array(store, name=name, data=array, chunks=chunks, overwrite=store == BUFFER, **options)


def assert_reads(path, numbers=(0, 1, 2)):
    for number, got in zip(numbers, read_episodes(path), strict=True):
        assert differences(WANTED[number], got) == []


def edit_header(name, **fields):
    path = BUFFER / name / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    "options",
    [
        {"rows": 1, "compressors": ZSTD},
        {"rows": 100, "order": "F", "compressors": None},
        {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"rows": 4, "zarr_format": 3, "compressors": "auto"},
    ],
)
def test_a_buffer_that_zarr_wrote_reads_right(options):
    save(**options)
    assert_reads(BUFFER)


def test_a_sharded_buffer_reads_right():
    for name, array in ARRAYS.items():
        zarr.create_array(BUFFER, name=name, data=array, chunks=(2, *array.shape[1:]), shards=(4, *array.shape[1:]))
    assert_reads(BUFFER)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_reads_whether_zarr_or_a_zip_tool_made_it():
    Path("found").mkdir()
    with zarr.storage.ZipStore("found/replay.zarr.zip", mode="w") as store:
        save(store=store)
    assert_reads("found")
    save()
    assert_reads(shutil.make_archive("pusht", "zip", ".", BUFFER))  # with the buffer's folder inside


def test_arrays_that_are_not_needed_are_never_opened(capsys):
    renamed = {name.replace("action", "raw_action"): array for name, array in ARRAYS.items()}
    save(renamed | {"data/labels": np.ones(2), "data/depth": np.ones((14, 8, 8))})
    edit_header("data/labels", dtype="|O", filters=[{"id": "pickle"}])
    edit_header("data/depth", compressor={"id": "unheard_of"})
    assert differences(replace(WANTED[0], actions=None), read_episode(BUFFER, episode=0)) == []
    assert "no actions were read from raw_action" in capsys.readouterr().err


def test_each_chunk_is_decoded_once(monkeypatch):
    save(rows=100)
    reads = []
    read = zarr.Array.__getitem__
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda array, rows: reads.append(array.path) or read(array, rows))
    assert_reads(BUFFER)
    assert sorted(reads) == sorted(ARRAYS)


@pytest.mark.parametrize("options", [{}, {"zarr_format": 3, "compressors": "auto"}])
def test_the_cache_notices_an_edit(options):
    def cached_actions():
        entry = find_episodes(BUFFER, None)[1][2]
        return Cache(Path("cache"), [entry], Reading()).load({0: (8, 8)})[0].steps(slice(None))

    save(**options)
    np.testing.assert_array_equal(cached_actions(), WANTED[2].actions)
    zarr.open_array(BUFFER / "data/action")[10] = 7
    assert cached_actions()[2].tolist() == [7, 7, 7]


@pytest.mark.parametrize(
    ("chunk", "content", "cause"),
    [
        ("img/2.1.0.0", None, "the chunk data/img/2.1.0.0 is missing"),
        ("action/2.0", None, "the chunk data/action/2.0 is missing"),
        ("img/2.1.0.0", slice(0), "the chunk data/img/2.1.0.0 is truncated"),
        ("img/2.1.0.0", slice(-5), "the chunk data/img/2.1.0.0 is truncated"),
        ("action/2.0", slice(-1), "the chunk data/action/2.0 is truncated"),
        ("action/2.0", bytes(16), "chunk 2 of data/action is damaged"),
    ],
)
def test_a_bad_chunk_loses_only_its_own_episodes(chunk, content, cause, capsys):
    save(rows=3)
    path = BUFFER / "data" / chunk
    if content is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[content] if isinstance(content, slice) else content)
    assert_reads(BUFFER, [0])  # rows 6 to 8 belong to the other two
    assert f"skipped replay.zarr episode 1 (rows 5:8): {cause}" in capsys.readouterr().err


def test_an_empty_episode_is_skipped_and_an_unwritten_state_is_noted(capsys):
    save(ARRAYS | {"meta/episode_ends": np.array([5, 5, 8, 14]), "data/state": np.zeros((14, 2))})
    assert [got.states.tolist() for got in read_episodes(BUFFER)] == [[[0, 0]] * count for count in (5, 3, 6)]
    said = capsys.readouterr().err
    assert "episode 1 (rows 5:5): has no frames" in said and "chunks of data/state are missing" in said


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: save({"data/action": ARRAYS["data/action"][:11]}), r"data/action has the shape \[11, 3\].*row 14"),
        (lambda: save({"meta/episode_ends": np.array([4, 7, 13])}), r"\[14, 3\], but meta/episode_ends ends at row 13"),
        (lambda: save({"meta/episode_ends": np.array([8, 5, 14], np.uint8)}), "whole numbers that rise"),
        (lambda: edit_header("meta/episode_ends", shape=[0]), "must list from 1"),
        (lambda: shutil.rmtree(BUFFER / "meta"), "lacks data/ or meta/episode_ends"),
        (lambda: shutil.rmtree(BUFFER / "data/img"), "no pictures among its arrays: action, state"),
        (lambda: (BUFFER / "data/action/.zarray").unlink(), "lost its header"),
        (lambda: (BUFFER / "data/img/.zarray").write_text(""), "img/.zarray is damaged"),
        (lambda: edit_header("data/img", compressor={"id": "unheard_of"}), "data/img, whose codecs are unheard_of"),
        (lambda: edit_header("data/img", compressor={"id": "pickle"}), "a pickle, which is never read"),
        (lambda: edit_header("data/img", chunks=[1 << 30, 8, 8, 3]), "over the limit"),
    ],
)
def test_a_bad_buffer_is_refused_with_its_cause(damage, cause):
    save(rows=14)
    damage()
    with pytest.raises(InputError, match=f"^replay.zarr: .*{cause}"):
        list(read_episodes(BUFFER))


@pytest.mark.parametrize("kept", [0, 1000])
def test_a_truncated_zip_is_refused(kept):
    save(rows=14)
    path = Path(shutil.make_archive("cut.zarr", "zip", BUFFER))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"cut\.zarr\.zip: is empty, truncated or not a zip"):
        list(read_episodes(path))


def test_umis_codec_is_asked_for_by_name_and_then_registered(monkeypatch):
    save(compressors=numcodecs.Zlib())
    edit_header("data/img", compressor={"id": "imagecodecs_jpegxl"})
    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    with pytest.raises(SetupError, match=r"imagecodecs_jpegxl of data/img needs .* pip install imagecodecs"):
        read_episodes(BUFFER)

    def register_codecs(codecs, verbose):
        monkeypatch.setitem(numcodecs.registry.codec_registry, codecs[0], numcodecs.Zlib)

    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", types.SimpleNamespace(register_codecs=register_codecs))
    assert_reads(BUFFER)


def test_diffusion_policys_published_buffer_has_its_demonstrations(real_field):
    folder = real_field / "diffusion-policy"
    with np.load(folder / "demonstrations.npz") as rows:
        actions, states = (np.split(rows[key], rows["episode_ends"])[:3] for key in ("action", "state"))
    for got, action, state in zip(read_episodes(folder / "pusht_first_3.zarr"), actions, states, strict=True):
        assert got.frames.shape == (len(state), 96, 96, 3) and got.frames.max() == 255
        assert np.array_equal(got.actions, action[:-1]) and np.array_equal(got.states, state)
