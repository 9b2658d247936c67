"""A model knows what it and its ancestors trained on. No run holds that out, and eval.py scores it only if asked.

The oracle is the files: each test watches which of them a run trains on and validates with, by their names.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import nanovwm
from nanovwm import WorldModel, read_episodes, write_episode
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.data.identity import Identity, hash_of
from nanovwm.formats.runs import checkpoints_of
from nanovwm.models.simulator import Simulator
from nanovwm.models.spaces import Metadata
from nanovwm.world import files
from nanovwm.world.data import loading
from nanovwm.world.data.config import DataConfig, MixtureEntry
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.data.lineage import NO_ANCESTORS, Lineage
from nanovwm.world.tasks.video import VideoTask
from recorded import CASES

TINY = {"data.clip_frames": 3, "data.val_examples": 1, "train.steps": 1, "train.batch_size": 1, "train.workers": 0}
SCORE = ["--frames", 1, "--lpips", "off", "--fvd", "off"]


def write(folder, numbers, size=32):
    for number in numbers:
        rng = np.random.default_rng(number)
        actions = rng.normal(size=(3, 2))
        write_episode(f"{folder}/{number}.npz", rng.integers(256, size=(4, size, size, 3), dtype=np.uint8), actions)


def sides(mixture):
    """The numbers of the episodes that are trained on, and of those held out."""
    (dataset,) = mixture.datasets
    both = (dataset.train.sources, dataset.held.sources if dataset.held else [])
    return tuple({int(Path(source.name).stem) for source in sources} for sources in both)


def load(path, parent=None, history=None, **options):
    """The data of a run whose parent trained on the Mixture `parent`, or has that Lineage."""
    lineage = parent.lineage() if isinstance(parent, Mixture) else parent or NO_ANCESTORS
    history = (history or {}) | {"ancestors": lineage.recorded()}
    return Mixture(DataConfig(path, clip_frames=2, **options), 8, history=history)


@pytest.fixture
def train(monkeypatch):
    """Train a recipe for a step, and return the `sides` of its last stage."""
    found = []
    preview = VideoTask.preview
    monkeypatch.setattr(
        VideoTask, "preview", lambda task, path: found.append(sides(task.mixture)) or preview(task, path)
    )

    def train(recipe, out, pretrained, path, keys=None, resume=False):
        keys = {"model.pretrained": pretrained, "data.path": path, "train.out": out, **(keys or {})}
        options = {key: value for key, value in (TINY | keys).items() if value is not None}
        nanovwm.train(recipe, options, resume=resume)
        return found[-1]

    return train


def statuses(model, path):
    """The numbers of the episodes at `path`, by what they are to `model`."""
    lineage = Lineage.of(files.load_metadata(files.find(model)))
    found = {}
    for source in load(path, holdout=0).datasets[0].sources:
        found.setdefault(lineage.status(source.identity), set()).add(int(Path(source.name).stem))
    return found


def edit_json(path, edit):
    content = json.loads(Path(path).read_text())
    edit(content)
    Path(path).write_text(json.dumps(content))


def as_format_3(model):
    def edit(content):
        del content["lineage_complete"], content["trained_on"], content["held_out"]
        content["format_version"] = 3

    edit_json(Path(model, "nanovwm.json"), edit)


def read_report():
    return json.loads(Path("runs/eval/metrics.json").read_text())


def test_no_descendant_holds_out_what_any_ancestor_trained_on():
    write("all", range(14), size=8)
    rng = np.random.default_rng(0)
    for family in range(8):
        parent, trained, spared = None, set(), set()
        for generation in range(4):
            folder = Path(f"{family}-{generation}")
            numbers = set(rng.permutation(14)[: rng.integers(2, 10)].tolist())
            for number in numbers:  # under another name each time
                (folder / str(rng.integers(2))).mkdir(parents=True, exist_ok=True)
                shutil.copy(f"all/{number}.npz", rng.choice(sorted(folder.iterdir())))
            parent = load(str(folder), parent, holdout=rng.choice([0.1, 0.5]), split=rng.choice(["hashed", "last"]))
            train, held = sides(parent)
            assert train and train | held == numbers and not held & trained
            assert spared & numbers <= held or numbers <= spared
            assert held or len(numbers - trained) < 2
            trained |= train
            spared = (spared | held) - trained


def test_the_limits_on_a_split_still_hold():
    write("data", range(12), size=8)
    base = load("data", split="last", holdout=0.25)
    assert sides(load("data", base, holdout=0.5)) == (set(range(9)), {9, 10, 11})
    assert sides(load("data", base, holdout=0)) == (set(range(12)), set())
    train, held = sides(load("data", base, holdout=0.5, max_episodes=3))
    assert len(train) == 3 and held and held <= {9, 10, 11}

    # An older model lists only what it held out, so the rest of its data is taken as trained on.
    older = base.lineage()._replace(trained_on=frozenset(), complete=False)
    assert sides(load("data", older, holdout=0.5))[1] == {9, 10, 11}


def test_added_episodes_keep_the_sides_that_an_ancestor_gave_them():
    write("old", [0, 20, 21], size=8)
    base = load("old", holdout=0)
    write("data", range(1, 5), size=8)
    began = load("data", base, split="last")
    write("data", [10, 11, 20, 21], size=8)
    assert sides(load("data", base, began.history(), split="last", add_episodes=True))[1] == {4, 11}


def test_a_large_data_set_spares_what_an_ancestor_held_out_and_lists_what_it_decodes(monkeypatch):
    monkeypatch.setattr(loading, "SAMPLE_EPISODES", 2)
    write("data", range(16), size=8)
    mixture = load("data", load("data", split="last", holdout=0.5), on_demand=True)
    fresh = load("data", on_demand=True)
    drawn = []
    for own in (mixture, fresh):
        picks = [own.draw(index, np.random.default_rng(index)) for index in range(len(own))]
        drawn.append([dataset.train.locate([clip])[0][0] for dataset, clip in picks])
    assert max(int(Path(source.name).stem) for source in drawn[0]) < 8
    fresh.note_decoded()
    assert {fresh.lineage().status(source.identity) for source in drawn[1]} == {"trained_on"}


def test_a_repeat_is_known_with_other_rewards_or_from_another_camera():
    write("data", [0], size=8)
    (episode,) = read_episodes("data")
    write_episode("again/0.npz", episode.frames, None, np.ones(3))
    write_episode("view/0.npz", episode.frames[:, ::-1], episode.actions)
    for group_copies, of_view in ((True, "trained_on"), (False, "new")):
        lineage = load("data", group_copies=group_copies).lineage()
        found = [lineage.status(load(path).datasets[0].sources[0].identity) for path in ("again", "view")]
        assert found == ["trained_on", of_view]


def test_the_record_of_50000_episodes_is_small_and_tells_no_order():
    episodes = [Identity("x", "x", (hash_of(number), hash_of("actions", number))) for number in range(50_100)]
    record = NO_ANCESTORS.after(episodes[:50_000], []).recorded()
    assert len(json.dumps(record)) < 1.4e6 and record["trained_on"].split() == sorted(record["trained_on"].split())
    lineage = Lineage.of(Metadata(**record))
    assert [lineage.status(episode) for episode in episodes[-200:]] == ["trained_on"] * 100 + ["new"] * 100


def test_a_model_that_held_nothing_out_is_scored_on_its_training_data_and_says_so(train, base, run):
    write("all", range(3))
    train("finetune", "model", str(base / "dynamics"), "all", {"data.holdout": 0})
    assert "(3 trained on)" in run("eval", "--model", "model", "--data", "all", *SCORE)
    assert any("nothing held out" in note for note in read_report()["notes"])


def test_a_fine_tune_of_a_fine_tune_knows_its_first_ancestors_episodes(train, base, run, refusal):
    write("secret", range(6))
    write("second", range(10, 13))
    assert train("finetune", "first", str(base / "dynamics"), "secret", {"data.split": "last"})[1] == {5}
    train("finetune-lora", "lora", "first", "second", {"data.holdout": 0})
    WorldModel.from_pretrained("lora/adapter").save_pretrained("saved")
    shutil.rmtree("first")
    assert "secret" not in Path("saved/nanovwm.json").read_text()
    assert Simulator.load(Path("saved")).metadata == files.load_metadata(Path("saved"))
    assert train("finetune", "third", "saved", "secret", {"data.holdout": 0.5})[1] == {5}
    assert statuses("third", "second") == {"trained_on": {10, 11, 12}}

    assert "trained on all 3 usable episodes" in refusal("eval", "--model", "third", "--data", "second", *SCORE)
    write("second", [13])
    said = run("eval", "--model", "third", "--data", "second", *SCORE)
    assert "(1 new)" in said and "only the 1 that it isn't known to" in said and "doesn't list" not in said

    said = run("eval", "--model", "third", "--data", "secret", "--all", "--start-before", 1, *SCORE)
    report, page = read_report(), Path("runs/eval/report.html").read_text()
    assert report["episodes"] == {"trained_on": 5, "held_out": 1, "new": 0, "unknown": 0}
    for example in report["examples"].values():
        assert example["status"] == ("held_out" if example["episode"] == "secret/5.npz" else "trained_on")
    for where in (said, page):
        assert "(5 trained on, 1 held out)" in where and "trained on 5 of these 6 episodes" in where
    assert ".npz (trained on), from step" in page


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_an_older_model_opens_and_claims_to_know_nothing(version):
    models = [path.parent for path in (CASES / version).rglob("nanovwm.json") if (path.parent / "transformer").is_dir()]
    models = [folder for folder in models if (folder / "tokenizer/diffusion_pytorch_model.safetensors").exists()]
    assert models
    for folder in models:
        assert Lineage.of(Simulator.load(folder).metadata).status(Identity("a", "b", ("c",))) == "unknown"


def test_eval_says_what_it_cant_know_of_an_older_model_or_its_descendant(train, run):
    shutil.copytree(files.find(DEMO_MODEL), "old")
    edit_json("old/nanovwm.json", lambda content: content.pop("lineage_complete"))
    write("data", range(2))
    said = run("eval", "--model", "old", "--data", "data", "--examples", 1, *SCORE)
    assert "(1 perhaps trained on)" in said and "This model doesn't list what it trained on" in said
    train("finetune", "tuned", "old", "data")
    said = run("eval", "--model", "tuned", "--data", "data", "--examples", 1, *SCORE)
    assert "(1 held out)" in said and "A model that this one was made from doesn't list" in said


@pytest.mark.slow
def test_a_tokenizers_runs_grpo_and_the_goal_cost_count_too(train, base):
    write("data", range(6))
    write("more", [6])
    start = str(base / "dynamics")
    keys = {"data.split": "last", "loss.lpips": 0, "lora.rank": 2}
    assert train("finetune-tokenizer", "tokenizer", start, "data", keys)[1] == {5}
    assert train("finetune", "tuned", start, "data", {"model.tokenizer": "tokenizer/adapter", "data.holdout": 0.5})[
        1
    ] == {5}
    keys = {"data.holdout": 0.5, "grpo.samples": 2}
    assert train("grpo", "grpo", "tuned", "data", keys)[1] == {5}
    assert train("grpo", "grpo", "tuned", "data", keys | {"train.steps": 2}, resume=True)[1] == {5}
    train({"task": "goal"}, "goal", "grpo", "more")
    assert statuses("goal", "data") == {"trained_on": set(range(5)), "held_out": {5}}
    assert statuses("goal", "more") == {"trained_on": {6}} and statuses("grpo", "more") == {"new": {6}}


@pytest.mark.slow
def test_world_lists_the_episodes_of_every_round(train):
    write("data", range(4))
    keys = {"data.stride": 1, "data.split": "last", "tokenizer.model.vq.block_out_channels": [8, 8]}
    train("world", "world", None, "data", keys)
    write("data", range(4, 8))
    assert statuses("world", "data") == {"trained_on": {0, 1, 2}, "held_out": {3}, "new": {4, 5, 6, 7}}
    train("world", "world", None, "data", keys | {"data.add_episodes": True}, resume=True)
    assert statuses("world", "data") == {"trained_on": {0, 1, 2, 4, 5, 6}, "held_out": {3, 7}}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["finetune", "grpo"])
def test_a_run_of_an_earlier_release_resumes_with_the_split_that_it_made(recipe, train, base):
    write("data", range(6))
    train("finetune", "first", str(base / "dynamics"), "data", {"data.split": "last"})
    as_format_3("first/model")
    shutil.copytree("first/model", "unaware")
    edit_json("unaware/nanovwm.json", lambda model: model["datasets"]["data"].update(held_out=[], held_out_hashes=[]))
    began = train(recipe, "run", "unaware", "data", {"data.holdout": 0.5})
    edit_json(checkpoints_of(Path("run"))[-1] / "state.json", lambda state: state.pop("history"))
    assert train(recipe, "run", "first", "data", {"data.holdout": 0.5, "train.steps": 2}, resume=True) == began
    assert began[1] != {5}


def load_mixture(paths, history=None, **options):
    config = DataConfig(mixture=tuple(MixtureEntry(path) for path in paths), clip_frames=2, **options)
    return Mixture(config, 8, history=history)


def drawn_and_held(mixture):
    """The numbers of the episodes that any of its training examples is of, and of those that any data set scores."""
    drawn = set()
    for own in mixture.datasets:
        for example in range(own.examples):
            dataset, clip = own.pick(example, np.random.default_rng(example))
            drawn.add(int(Path(dataset.train.locate([clip])[0][0].name).stem))
    held = [source for dataset in mixture.datasets if dataset.held for source in dataset.held.sources]
    return drawn, {int(Path(source.name).stem) for source in held}


@pytest.mark.parametrize("on_demand", [False, True])
def test_no_data_set_of_a_mixture_scores_what_another_trains_on(on_demand, monkeypatch):
    monkeypatch.setattr(loading, "SAMPLE_EPISODES", 2)
    write("a", range(8), size=8)
    write("b/renamed", range(2, 10), size=8)
    options = {"holdout": 0.4, "on_demand": on_demand}
    _, spared = sides(load("a", **options))
    write("c", [min(spared)], size=8)  # it has nothing else to train on

    for paths in ("ab", "ba", "ac", "acb"):
        mixture = load_mixture(paths, **options)
        drawn, held = drawn_and_held(mixture)
        assert held and not drawn & held
        assert paths != "ab" or spared <= held
        resumed = load_mixture(paths, mixture.history(), **options)
        assert drawn_and_held(resumed) == (drawn, held) and resumed.hashes() == mixture.hashes()


@pytest.mark.parametrize("flaw", ["damaged", "short", "no actions"])
def test_others_are_held_out_if_all_that_were_chosen_are_skipped(flaw):
    write("data", range(6), size=8)
    _, (chosen,) = sides(load("data", holdout=0.01))
    frames = np.zeros((1 if flaw == "short" else 4, 8, 8, 3), np.uint8)
    write_episode(f"data/{chosen}.npz", frames, np.zeros((0, 2)) if flaw == "short" else None)
    if flaw == "damaged":
        Path(f"data/{chosen}.npz").write_bytes(b"PK")

    mixture = load("data", holdout=0.01, augment="weak")
    train, held = sides(mixture)
    assert len(held) == 1 and train == set(range(6)) - held - {chosen}
    assert mixture.datasets[0].held.stored([0]).shape == (1, 2, 8, 8, 3)  # not enlarged, as for augmentation
    assert sides(load("data", history=mixture.history(), holdout=0.01)) == (train, held)
    assert not sides(load("data", holdout=0.01, old_rules=True))[1]  # as a run that began with none resumes
