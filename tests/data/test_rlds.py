"""RLDS: the TFRecord container, the forms that TensorFlow Datasets gives a field, shards, and damaged data sets."""

import io
import json
import struct
import sys
import zlib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter

import field_cases
from field_cases import at, differences, episode, rlds_steps, states
from nanovwm import read_episode, read_episodes
from nanovwm.data.find import find_episodes
from nanovwm.data.layouts import tfrecord
from nanovwm.messages import InputError, SetupError
from tiny_runs import logged

WANTED = [replace(episode(e, 4), terminated=at(-1, 3, e != 1), states=states(e, 4)) for e in range(4)]
FOLDER = Path("toy")
SHARD = FOLDER / "toy-train.tfrecord-00000-of-00001"


def write_records(path, records):
    """With TensorBoard's writer, which has its own CRC-32C. Returns where each record starts, and the file's end."""
    offsets = [0]
    with open(path, "wb") as file:
        for record in records:
            RecordWriter(file).write(record)
            offsets.append(file.tell())
    return offsets


def read_records(path):
    """The records that can be read, by offset, and how many errors were met."""
    records = {}
    errors = 0
    try:
        for offset in tfrecord.record_offsets(path):
            try:
                records[offset] = tfrecord.read_record(path, offset)
            except InputError:
                errors += 1
    except InputError:
        errors += 1
    return records, errors


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def declare(path, feature):
    """Replace the entry of a step's field in features.json."""

    def edit(root):
        node = root["featuresDict"]["features"]["steps"]["sequence"]["feature"]
        *parents, name = path.split("/")
        for parent in parents:
            node = node["featuresDict"]["features"][parent]
        node["featuresDict"]["features"][name] = feature

    edit_json(FOLDER / "features.json", edit)


def tensor(shape, dtype, encoding="none"):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def save(*episodes):
    field_cases.save_rlds(FOLDER, {"train": list(episodes)})


def test_records_read_back_and_damage_never_gives_other_bytes():
    rng = np.random.default_rng(0)
    path = Path("records")
    for _ in range(60):
        records = [rng.bytes(rng.choice([0, 1, 7, 8, 60])) for _ in range(rng.integers(1, 6))]
        offsets = write_records(path, records)
        whole = dict(zip(offsets, records, strict=False))
        content = path.read_bytes()
        assert read_records(path) == (whole, 0)

        # A cut keeps the records before it. It goes unseen only between two records.
        cut = rng.integers(len(content))
        path.write_bytes(content[:cut])
        kept = {start: whole[start] for start, end in pairwise(offsets) if end <= cut}
        assert read_records(path) == (kept, 0 if cut in offsets else 1)

        # A flipped bit loses its own record. In a header, it loses those after it too.
        position = rng.integers(len(content))
        flipped = bytearray(content)
        flipped[position] ^= 1 << rng.integers(8)
        path.write_bytes(flipped)
        hit = max(offset for offset in offsets if offset <= position)
        in_header = position < hit + 12
        kept = {start: whole[start] for start in whole if start < hit or (start > hit and not in_header)}
        assert read_records(path) == (kept, 1)


def test_examples_parse_to_the_lists_that_were_written():
    rng = np.random.default_rng(1)
    for _ in range(50):
        lists = {
            "steps/é": [rng.bytes(rng.integers(200)) for _ in range(rng.integers(4))],
            "floats": rng.normal(size=rng.integers(40)).astype(np.float32),
            "integers": rng.integers(-(2**63), 2**63, rng.integers(40)),
        }
        parsed = tfrecord.parse_example(field_cases.example(lists))
        assert {key: list(values) for key, values in parsed.items()} == {key: list(v) for key, v in lists.items()}


def test_an_oversized_record_is_refused_from_its_header():
    length = struct.pack("<Q", 3 << 30)
    Path("records").write_bytes(length + field_cases.masked_crc(length))
    with pytest.raises(InputError, match="over the limit of 2 GiB"):
        tfrecord.read_record(Path("records"), 0)


@pytest.mark.parametrize("encoding", ["none", "bytes", "zlib"])
def test_tensors_read_in_each_encoding(encoding):
    want = replace(WANTED[0], frames=WANTED[0].frames[:, :8, :8])
    steps = rlds_steps(want)
    save(steps)
    arrays = {"action": steps["action"].astype(np.float64), "observation/image": want.frames}
    flat = field_cases.flattened(steps, "steps")
    for path, array in arrays.items():
        declare(path, tensor(array.shape[1:], array.dtype.name, encoding))
        flat[f"steps/{path}"] = {
            "none": array,
            "bytes": [row.tobytes() for row in array],
            "zlib": [zlib.compress(row.tobytes()) for row in array],
        }[encoding]
    write_records(SHARD, [field_cases.example(flat)])
    assert differences(want, read_episode(FOLDER)) == []


def test_nested_dictionaries_are_joined_by_name_and_other_fields_do_no_harm():
    want = WANTED[0]
    steps = rlds_steps(want)
    whole = steps["action"]
    gripper = at(1, 4)
    steps["action"] = {"z": {"b": whole[:, 2], "a": whole[:, 1:2]}, "future/xyz": whole[:, :1], "open": gripper}
    steps["action_delta"] = whole + 1
    steps["language_instruction"] = [b""] * 4
    steps["language_embedding"] = np.zeros((4, 8, 8), np.float32)
    steps["observation"] = {
        "front": {"image": steps["observation"]["image"]},
        "range": steps["observation"]["image"],
        "state": {"pose": want.states[:, 1:], "gripper": want.states[:, 0]},
        "natural_language_instruction": ["öffne".encode()] * 4,
    }
    save(steps)
    declare("observation/range", {"image": {"shape": {"dimensions": ["32", "32", "1"]}, "dtype": "float32"}})
    declare("observation/objects", {"sequence": {"feature": tensor([], "int64"), "length": "-1"}})
    got = read_episode(FOLDER)
    assert differences(replace(want, actions=np.insert(want.actions, 1, gripper[:-1], axis=1)), got) == []
    assert got.instruction == "öffne"


def test_a_class_label_is_a_discrete_action():
    save(rlds_steps(WANTED[0]) | {"action": np.array([2, 0, 1, 0])})
    declare("action", {"classLabel": {"numClasses": "3"}})
    np.testing.assert_array_equal(read_episode(FOLDER).actions, [[2], [0], [1]], strict=True)


def test_what_is_odd_but_readable_is_noted(capsys):
    steps = rlds_steps(replace(WANTED[0], frames=WANTED[0].frames * 0))
    steps["action_dict"] = steps.pop("action")
    steps["reward"] = np.zeros(4)
    save(steps)
    declare("observation/state", tensor([-1], "float32"))
    got = read_episode(FOLDER)
    assert got.actions is None and got.states is None
    said = capsys.readouterr().err
    for text in ("image is all black", "every reward is 0", "no actions were read from action_dict", "states are left"):
        assert text in said


def test_shards_read_in_order_and_missing_ones_are_counted(capsys):
    save(rlds_steps(WANTED[0]))
    SHARD.unlink()
    records = [field_cases.example(field_cases.flattened(rlds_steps(want), "steps")) for want in WANTED]
    shards = {"test.tfrecord-00000-of-00001": records[:1], "train.tfrecord-00001-of-00004": records[1:3]}
    shards |= {"train.tfrecord-00002-of-00004": [], "train.tfrecord-00003-of-00004": records[3:]}
    shards["train.tfrecord-00000-of-00004_.gstmp"] = records[:1]  # a download in progress
    for name, own in shards.items():
        write_records(FOLDER / f"toy-{name}", own)
    splits = [{"name": "train", "shardLengths": ["5", "2", "0", "1"]}, {"name": "test", "shardLengths": ["1"]}]
    edit_json(FOLDER / "dataset_info.json", lambda info: info.update(splits=splits))

    assert [differences(want, got) for want, got in zip(WANTED, read_episodes(FOLDER), strict=True)] == [[]] * 4
    assert capsys.readouterr().err == "toy: 1 of the 4 shards of toy-train are missing. Reading the others.\n"
    assert [entry.held_out for entry in find_episodes(FOLDER, None)[1]] == [True, False, False, False]
    assert differences(WANTED[2], read_episode(FOLDER / "toy-train.tfrecord-00001-of-00004", episode=1)) == []


@pytest.mark.parametrize(
    ("damage", "kept", "cause"),
    [
        ("bit", [0, 2], "record 1: the record is damaged: its content fails its checksum"),
        ("header", [0], "record 1: the record's length fails its checksum"),
        ("cut", [0, 1], "record 2: the shard is truncated: this record lacks 9 bytes"),
        (
            "cut between records",
            [0],
            "record 1: the shard is truncated: it has 1 records, and dataset_info.json lists 3",
        ),
        ("short action", [0, 2], "record 1: steps/action has 9 numbers, but 4 steps of the shape [3] need 12"),
        ("no action", [0, 2], "record 1: lacks steps/action"),
        ("no steps", [0, 2], "record 1: has no steps"),
        ("picture", [0, 2], "record 1: a stored picture is not a readable picture"),
    ],
)
def test_a_bad_episode_is_named_and_the_rest_are_read(damage, kept, cause, capsys):
    steps = [rlds_steps(want) for want in WANTED[:3]]
    if damage == "short action":
        steps[1]["action"] = WANTED[1].actions
    if damage == "no action":
        del steps[1]["action"]
    if damage == "no steps":
        steps[1]["observation"]["image"] = []
    if damage == "picture":
        steps[1]["observation"]["image"][2] = b"junk"
    save(*steps)
    content = bytearray(SHARD.read_bytes())
    second = list(tfrecord.record_offsets(SHARD))[1]
    if damage in ("bit", "header"):
        content[second + {"bit": 50, "header": 1}[damage]] ^= 1
    SHARD.write_bytes(content[: {"cut": -9, "cut between records": second}.get(damage)])

    for number, got in zip(kept, read_episodes(FOLDER), strict=True):
        assert differences(WANTED[number], got) == []
    assert f"skipped toy {SHARD.name} {cause}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: SHARD.write_bytes(b""), "truncated: it has 0 records"),
        (lambda: (SHARD.write_bytes(b""), (FOLDER / "dataset_info.json").unlink()), "the shard is empty"),
        (lambda: SHARD.write_text("version https://git-lfs.github.com/spec/v1"), "or no TFRecord"),
        (lambda: SHARD.rename(str(SHARD).replace("tfrecord", "array_record")), "ArrayRecord"),
        (lambda: (FOLDER / "features.json").unlink(), "lacks features.json"),
        (lambda: (FOLDER / "features.json").write_text('{"feat'), "features.json is not readable JSON"),
        (lambda: (FOLDER / "features.json").write_text('{"type": "", "content": {}}'), "newer TFDS"),
        (lambda: (FOLDER / "features.json").write_text('{"featuresDict": {"features": {"x": {}}}}'), "is not RLDS"),
        (lambda: declare("observation/image", {"text": {}}), "no pictures"),
        (lambda: declare("action", {"sequence": {}}), "steps/action is not numbers of a fixed shape"),
        (lambda: declare("action", tensor([1 << 31], "float32")), "over the limit"),
    ],
)
def test_a_bad_data_set_is_refused_with_its_cause(damage, cause):
    save(rlds_steps(WANTED[0]))
    damage()
    with pytest.raises(InputError, match=f"^toy.*{cause}"):
        list(read_episodes(FOLDER))


def test_a_missing_checksum_package_stops_the_reading(monkeypatch):
    save(rlds_steps(WANTED[0]))
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(SetupError, match="pip install google-crc32c"):
        read_episodes(FOLDER)


@pytest.mark.slow
def test_real_bridge_episodes_read_and_train(real_field, run, dynamics):
    folder = real_field / "octo-bridge"
    with pytest.raises(SetupError, match="image_0, image_1, image_2, image_3"):
        read_episodes(folder)
    episodes = list(read_episodes(folder, "image_0"))
    assert [(e.frames.shape, e.actions.shape, e.states.shape) for e in episodes] == [
        ((10, 64, 64, 3), (9, 7), (10, 7))
    ] * 4
    assert [entry.held_out for entry in find_episodes(folder, "image_0")[1]] == [False, False, False, True]
    assert differences(episodes[0], episodes[3]) == []

    # Without protobuf: floats lie in the file as they do in memory, and a JPEG begins with its own mark.
    content = next(folder.rglob("*-val.tfrecord-*")).read_bytes()
    start = content.index(b"steps/action")
    assert episodes[3].actions.tobytes() in content[start : start + 24 + 9 * 7 * 4]
    first_jpeg = content.index(b"\xff\xd8\xff", content.index(b"steps/observation/image_0"))
    np.testing.assert_array_equal(episodes[3].frames[0], Image.open(io.BytesIO(content[first_jpeg:])))

    said = run("train", *dynamics, f"data.path={folder}", "data.camera=image_0", "train.steps=2", "train.out=run")
    assert "RLDS, camera image_0, 64×64, action row t leads from frame t" in said
    assert np.isfinite(logged("run")[:2]).all()
