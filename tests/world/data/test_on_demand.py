"""A large data set trains on a sample at once, decodes the rest as it is needed, and gives the same batches anyway."""

import pickle
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import field_cases as cases
import forms
import nanovwm
from nanovwm import cores, read_episodes, write_episode
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.data.episodes import Entry, Reading
from nanovwm.data.find import find_episodes, read_entry
from nanovwm.data.layouts import videos
from nanovwm.formats.runs import checkpoints_of
from nanovwm.messages import InputError
from nanovwm.training.checkpoints import read_state
from nanovwm.world.data import cache, loading, on_demand
from nanovwm.world.data.columns import in_order
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.files import load_metadata
from tiny_runs import assert_same_run, on_ranks, perform

NO_EPISODES = ("chat_", "sharegpt", "llava", "alpaca", "captions_")
ON_DEMAND = ["data.path=data", "data.on_demand=true", "data.max_episodes=1000"]


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(loading, "SAMPLE_EPISODES", 4)
    monkeypatch.setattr(cache, "PROBED_EPISODES", 1)


@pytest.fixture
def forking(monkeypatch):
    """Two processes share any work, however little there is."""
    monkeypatch.setattr(cores, "count", lambda: 2)
    monkeypatch.setattr(cores, "ALONE_SECONDS", -1)


def write(numbers, length=lambda number: 5, folder="data", **arrays):
    for number in numbers:
        rng = np.random.default_rng(number)
        frames = rng.integers(256, size=(length(number), 16, 16, 3), dtype=np.uint8)
        write_episode(f"{folder}/{number}.npz", frames, rng.normal(size=(len(frames) - 1, 2)), **arrays)


def load(history=None, states=False, **options):
    options = {"path": "data", "clip_frames": 3, "on_demand": True, "val_examples": 4, "holdout": 0.2} | options
    return Mixture(DataConfig(**options), 16, history=history, states=states)


def epoch(mixture, seed=0):
    """The episode and the first frame of each example."""
    found = []
    for example in range(len(mixture)):
        dataset, index = mixture.draw(example, np.random.default_rng([seed, example]))
        ((source, start),) = dataset.train.locate([index])
        found.append((Path(source.name).stem, start))
    return found


def cached():
    return len(list(Path("runs/cache").glob("episodes/*/*")))


def stems(sources):
    return {Path(source.name).stem for source in sources}


def rest_of(mixture):
    rest = mixture.datasets[0].on_demand.rest
    return [rest.cache.entries[index].path for index in rest.keys]


def test_only_a_sample_is_decoded_first_and_an_epoch_has_each_clip_of_equal_episodes_once(small_sample, capsys):
    write(range(20))
    mixture = load()
    assert cached() == 4 + 2
    assert "data, a sample of 20: 6 episodes" in capsys.readouterr().err
    cold = epoch(mixture)
    whole = load(on_demand=False)
    assert sorted(cold) == sorted(epoch(whole))
    assert stems(mixture.datasets[0].held.sources) <= stems(whole.datasets[0].held.sources)
    assert epoch(load()) == cold


def test_every_clip_of_a_longer_episode_is_as_likely(small_sample):
    write(range(8))
    mixture = load(holdout=0)
    longer = rest_of(mixture)[0].stem
    write([int(longer)], lambda _: 9)
    examples = range(4 * 3, 5 * 3)
    picks = Counter(
        mixture.draw(example, np.random.default_rng(seed))[1] for example in examples for seed in range(140)
    )
    assert sorted(picks) == list(range(7)) and 40 < min(picks.values()) <= max(picks.values()) < 80


def test_what_a_small_data_set_would_not_train_on_is_named_and_passed_over(small_sample, capsys):
    write(range(16), states=np.ones((5, 2)))
    mixture = load(states=True)
    held = mixture.datasets[0].held.sources[0]
    copy, view, short, damaged, wider, stateless = rest_of(mixture)[:6]
    shutil.copy(held.name, copy)
    write_episode(view, cases.frames(0, 5), held.steps(slice(None)), states=np.ones((5, 2)))
    write([int(short.stem)], lambda _: 2)
    damaged.write_bytes(b"PK")
    write_episode(wider, cases.frames(1, 5), np.ones((4, 3)))
    write([int(stateless.stem)])

    seen = {stem for stem, _ in epoch(mixture)}
    assert seen == stems(mixture.datasets[0].train.sources) | {path.stem for path in rest_of(mixture)[6:]}
    said = capsys.readouterr().err
    for path, reason in [(copy, "is a copy"), (view, "is a copy or a view"), (short, "has 2 frames"), (damaged, "")]:
        assert said.count(f"skipped {path}: {reason}") + said.count(f"skipped {path} {reason}") == 1
    assert f"skipped {wider} has actions of size 3" in said and f"skipped {stateless} has no states" in said

    mixture.note_decoded()
    trained = {identity.content for identity in mixture.trained_on()["data"]}
    assert held.identity.content not in trained
    assert len(trained) >= len(seen)


def test_an_action_that_the_sample_lacks_is_never_trained_on(small_sample, capsys):
    for number in range(6):
        write_episode(f"data/{number}.npz", cases.frames(number, 4), np.array([0, 1, 1]))
    mixture = load(holdout=0)
    odd = rest_of(mixture)[0]
    write_episode(odd, cases.frames(9, 4), np.array([0, 1, 2]))
    assert odd.stem not in dict(epoch(mixture))
    assert "other actions than the 2 discrete ones" in capsys.readouterr().err


def test_sliding_clips_of_every_episode_get_a_models_column_order(small_sample):
    for number in range(6):
        cases.made(Path(f"data/{number}.csv")).write_text("action_y,action_x\n" + f"{number}.5,-1\n" * 3)
        forms.write_gif(Path(f"data/{number}.gif"), cases.frames(number, 4))
    mixture = load(holdout=0, sliding=True)
    mixture.datasets[0].convert(lambda sources: in_order(sources, ["action_x", "action_y"]))
    for example in range(len(mixture)):
        dataset, index = mixture.draw(example, np.random.default_rng(0))
        assert dataset.train.steps([index])[0][0, -1, 0] == -1


def test_only_many_slow_episodes_are_large():
    def is_large(count, file, side, frames=100, **fields):
        entries = [Entry(Path(file), "", (Path(file),), None, **fields)] * count
        return on_demand.is_large(entries, [SimpleNamespace(stored_pixels=frames * side * side)])

    assert is_large(2000, "e.mp4", 64) and is_large(2000, "e.hdf5", 256) and is_large(20_000, "e.npz", 64)
    assert not is_large(1000, "e.mp4", 512) and not is_large(4000, "e.npz", 64)
    assert not is_large(20_000, "e.npz", 64, sequential=True)


def test_a_run_goes_on_with_its_sample_and_notices_other_episodes(small_sample):
    write(range(12))
    first = load()
    history = first.history()
    assert load(history, on_demand=False).hashes() == first.hashes()
    assert load(load(on_demand=False).history()).datasets[0].on_demand is None  # as a run of an earlier release

    write(range(12, 30))
    grown = load(history, add_episodes=True)
    assert stems(grown.datasets[0].sources) == stems(first.datasets[0].sources)
    assert grown.added_episodes == len(rest_of(grown)) - len(rest_of(first)) > 0
    assert grown.hashes() != first.hashes()
    rest_of(first)[0].unlink()
    with pytest.raises(InputError, match="1 of the episodes that the run has used were removed"):
        load(history, add_episodes=True)


def test_batches_are_the_same_read_ahead_or_not_and_after_a_resume_with_no_cache(dynamics, small_sample, monkeypatch):
    write(range(40))
    command = [*dynamics, *ON_DEMAND, "train.steps=4", "train.batch_size=3"]
    monkeypatch.setattr(cores, "count", lambda: 1)
    perform([*command, "train.out=alone"])
    read = read_state(checkpoints_of(Path("alone"))[-1])["history"]["splits"][0]["decoded"]
    assert 0 < len(read) == cached() - 4 - 1 <= 4 * 3

    shutil.rmtree("runs/cache")
    perform([*command, "train.out=parts"], stop_at=2)
    shutil.rmtree("runs/cache")
    monkeypatch.setattr(cores, "count", lambda: 2)
    opened, read_source = [], cache.read_source
    monkeypatch.setattr(cache, "read_source", lambda *args: opened.append(args) or read_source(*args))
    perform([*command, "train.out=parts", "--resume"])
    assert_same_run("parts", "alone")
    assert len(opened) <= 4 + 1  # other processes decoded all but the sample
    listed = [load_metadata(Path(run, "model")).trained_on.split() for run in ("parts", "alone")]
    assert set(listed[0]) >= set(listed[1]) >= {copies[0][:12] for _, _, copies in read.values()}


@pytest.mark.slow
def test_two_ranks_share_one_file_and_make_the_same_run(dynamics, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File("data", "w") as file:
        for number in range(100):
            demo = file.create_group(f"data/demo_{number}")
            rng = np.random.default_rng(number)
            demo["obs/front_image"] = rng.integers(256, size=(5, 16, 16, 3), dtype=np.uint8)
            demo["actions"] = rng.normal(size=(5, 2))
    command = [*dynamics, *ON_DEMAND]
    jobs = [[[*command, "train.out=two"], 2], [[*command, "train.out=two", "--resume", "train.workers=1"]]]
    on_ranks(2, jobs, tmp_path)
    assert cached() < 100
    perform([*command, "train.out=one"])
    assert_same_run("two", "one", tolerance=5e-5)


@pytest.mark.slow
def test_every_task_trains_on_demand(small_sample):
    write(range(60), lambda _: 8)
    data = {"path": "data", "on_demand": True, "clip_frames": 4, "val_examples": 2}
    train = {"steps": 2, "batch_size": 2}
    tables = {"data": data, "train": train, "tokenizer.train.batch_size": 2, "goal.train.batch_size": 2}
    nanovwm.train("world", tables)
    tables = {"data.path": "data", "data.on_demand": True, "data.val_examples": 2, "train": train}
    nanovwm.train("grpo", tables | {"model.pretrained": "runs/world", "grpo.samples": 2})
    assert cached() < 25 and not list(Path("runs/cache").glob("tokens-*"))


CONTAINERS = ["flat_npz", "umi_zarr_zip"]
OTHERS = [name for name in cases.CASES if name not in CONTAINERS and not name.startswith(NO_EPISODES)]


@pytest.mark.parametrize("name", CONTAINERS + [pytest.param(name, marks=pytest.mark.slow) for name in OTHERS])
def test_forked_and_spawned_processes_read_what_their_parent_does(name):
    case = cases.write(name, Path())
    try:
        _, entries = find_episodes(case.path, case.camera)
    except InputError:
        pytest.skip("it is refused")

    def content(entry):
        try:
            return read_entry(entry, Reading(case.camera)).identity.content
        except InputError as error:
            return str(error)

    wanted = [content(entry) for entry in entries]  # which leaves the reader's files open
    jobs = list(range(len(entries))) * 3
    assert list(cores.forked(lambda index: content(entries[index]), jobs, 2)) == wanted * 3
    assert [content(entry) for entry in pickle.loads(pickle.dumps(entries))] == wanted


def test_a_cache_that_will_not_fit_is_refused_before_it_is_written(monkeypatch, capsys):
    write(range(8), lambda _: 400)  # 307 kB each
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
    with pytest.raises(InputError, match=r"8 decoded episodes will take about 3 MB, and the disk .* has 1 MB free"):
        load(on_demand=False)
    assert cached() == 1
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3_000_000))
    load(on_demand=False)
    assert "7 decoded episodes will take about 3 MB in runs/cache" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    load(on_demand=False)


@pytest.mark.parametrize("name", ["flat_npz", "libero", pytest.param("lerobot_v3", marks=pytest.mark.slow)])
def test_beginnings_are_those_of_the_whole_episodes(name, forking):
    case = cases.write(name, Path())
    wanted = list(read_episodes(case.path, case.camera))
    found = loading.beginnings_at(case.path, Reading(case.camera), wanted[0].frames.shape[1:3], 2, pushing_episodes=0)
    for source, want in zip(found, wanted, strict=True):
        assert source.length == 3 < len(want.frames)
        assert np.array_equal(source.frames(slice(2)), want.frames[:2])
        assert np.array_equal(source.steps(slice(1))[:, : source.action_size], want.actions[:1])
        assert want.states is None or np.array_equal(source.states(slice(2)), want.states[:2])
        assert want.terminated is None or source.terminated(slice(1)) == want.terminated[:1]
    assert not Path("runs").exists()


def test_an_environment_decodes_only_the_first_frames(monkeypatch):
    forms.write_gif(cases.made(Path("data/e.gif")), cases.frames(0, 12))
    decoded, pixels = [], videos.picture_pixels
    monkeypatch.setattr(videos, "picture_pixels", lambda frame: decoded.append(frame) or pixels(frame))
    model = nanovwm.WorldModel.from_pretrained(DEMO_MODEL)
    nanovwm.WorldEnv(model, "data").reset(seed=0)
    assert len(decoded) == model.context_frames + 1


def test_a_goal_cost_tokenizes_only_what_it_reads_unless_the_tokens_are_there(base):
    write(range(3), lambda _: 12)
    tables = {"task": "goal", "data": {"path": "data", "clip_frames": 3, "val_examples": 1}}
    tables |= {"model.pretrained": f"{base}/dynamics", "train": {"batch_size": 2, "log_every": 1, "warmup_steps": 1}}
    nanovwm.train(tables, {"train.steps": 2, "train.out": "short"})
    assert not list(Path("runs/cache").glob("tokens-*"))
    nanovwm.train(tables, {"train.steps": 4, "train.out": "long"})
    assert list(Path("runs/cache").glob("tokens-*/*"))
    nanovwm.train(tables, {"train.steps": 2, "train.out": "cached"})
    assert_same_run("cached", "short")


def test_rare_frames_are_found_without_reading_frames(monkeypatch):
    for number in range(4):
        write_episode(f"data/{number}.npz", np.repeat(cases.frames(number, 2), [30, 1], axis=0), None)
    options = {"on_demand": False, "prefer_rare": True, "start_every": 7, "holdout": 0}
    load(**options)
    shapes, read = [], cache.read_mapped
    monkeypatch.setattr(cache, "read_mapped", lambda *args: shapes.append(args[3]) or read(*args))
    assert (load(**options).datasets[0].train.starts == 28).sum() == 4  # each episode's one clip with its last frame
    assert all(len(shape) < 4 for shape in shapes)


def test_a_new_lerobot_episode_is_the_only_one_decoded():
    episodes = [(cases.frames(e, 4), cases.actions(e, 3), np.zeros(3)) for e in range(3)]
    forms.write_lerobot(Path("data"), episodes[:2], "v2.1", "image")
    load(on_demand=False)
    before = set(Path("runs/cache").glob("episodes/*/*"))
    forms.write_lerobot(Path("grown"), episodes, "v2.1", "image")
    for name in ("meta/info.json", "meta/episodes.jsonl", "data/chunk-001/episode_000002.parquet"):
        shutil.copy(f"grown/{name}", cases.made(Path("data", name)))
    assert len(load(on_demand=False).datasets[0].sources) == 3
    assert len(set(Path("runs/cache").glob("episodes/*/*")) - before) == 1


def test_scoring_reads_only_until_it_has_what_was_held_out(small_sample, monkeypatch):
    write(range(80), lambda _: 3)
    held = stems(load(holdout=0.4).datasets[0].held.sources)
    monkeypatch.setattr(loading, "LARGE_EPISODES", 8)
    monkeypatch.setattr(loading, "is_large", lambda *_: True)

    def found(scored):
        options = {"clip_span": lambda _: 2, "pushing_episodes": 0, "scored": scored}
        return stems(loading.sources_at("data", Reading(), 16, Path("runs/cache"), **options).test)

    assert len(found(lambda source: False)) == 8
    assert held <= found(lambda source: Path(source.name).stem in held) and cached() < 40
    assert len(found(lambda source: True)) == len(found(None)) == 80
