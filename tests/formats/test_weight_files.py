"""In every family: a model doesn't change with its files, and an adapter is refused if its base has changed."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanovwm import ImageModel, TextModel, WorldModel
from nanovwm.data import shapes
from nanovwm.formats import adapters
from nanovwm.messages import InputError
from nanovwm.text import loading
from nanovwm.training.config import TrainConfig
from nanovwm.training.parallel import parallelise
from nanovwm.world import files
from recorded import CASES
from tiny_families import write_family
from tiny_runs import perform

PICTURE = torch.linspace(0, 1, 3 * 16 * 16).view(3, 16, 16)


@pytest.fixture(autouse=True)
def _saved(_seeded_and_apart):
    shutil.copytree(CASES / "v1", ".", dirs_exist_ok=True)


def zero_in_place(folder):
    """Write over the weights as `cp` does, keeping each file's inode."""
    for path in Path(folder).rglob("*.safetensors"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))


def text_weights(model):
    return torch.cat([parameter.flatten() for parameter in model._parts.family.model.parameters()])


USES = {
    "dynamics": (WorldModel, lambda model: model.rollout(PICTURE[None, None], torch.ones(1, 1, 2)).frames),
    "amused": (ImageModel, lambda model: model.generate("red cross", steps=2)),
    "labels": (TextModel, text_weights),
    "adapter": (TextModel, text_weights),
    "packed": (TextModel, lambda model: model._parts.family.model(torch.arange(9)[None], None)),
}


@pytest.mark.parametrize("name", USES)
def test_a_loaded_model_does_not_follow_its_files(name, monkeypatch):
    if name == "packed":
        monkeypatch.setattr("nanovwm.fast.language.PACKED_FROM_WIDTH", 0)
        write_family("llama", Path(name))
    model_class, use = USES[name]
    model = model_class.from_pretrained(name)
    before = use(model)
    zero_in_place(".")
    assert use(model).equal(before)


def test_a_text_model_stays_mapped_until_it_is_sharded_or_trained():
    mapped, trained = (loading.load(Path("labels/model")).family.model for _ in range(2))
    parallelise(trained, [], TrainConfig(steps=1), torch.device("cpu"))
    zero_in_place("labels")
    assert next(trained.parameters()).any() and not next(mapped.parameters()).any()


def train_further(file):
    """Change a single value, by the least that there is."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    values = tensors[max(name for name in tensors if tensors[name].is_floating_point())].view(-1)
    values[-1] = values[-1].nextafter(values[-1] + 1)
    save_file(tensors, file)


def load_tokenizer(run):
    return files.load_tokenizer(Path(run))


def load_as_option(run):
    return ImageModel.from_pretrained("amused", adapter=run)


# By the name of a recipe and its base run: how to load the adapter, and the base's files that it depends on.
ADAPTERS = {
    "tokenizer": ([load_tokenizer], ["tokenizer/model/tokenizer"]),
    "dynamics": ([WorldModel.from_pretrained], ["dynamics/model/tokenizer", "dynamics/model/transformer"]),
    "amused": ([ImageModel.from_pretrained, load_as_option], ["amused/model/vqvae", "amused/model/transformer"]),
    "adapter": ([TextModel.from_pretrained], ["adapter/adapter", "labels/model"]),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_refused_if_its_base_has_changed(name, monkeypatch):
    monkeypatch.setattr("nanovwm.image.tasks.amused.ACCURACY_SAMPLES", len(shapes.PROMPTS))
    loaders, parts = ADAPTERS[name]
    recipe = Path(f"{name}.toml")
    lines = [line for line in recipe.read_text().splitlines() if not line.startswith("tokenizer =")]
    recipe.write_text("\n".join(lines))
    perform(["--config", str(recipe), f"model.pretrained={name}", "lora.rank=2", "train.steps=1", "train.out=new"])

    for part in parts:
        for load in loaders:
            load("new/adapter")
        (file,) = Path(part).glob("*.safetensors")
        original = file.read_bytes()
        train_further(file)
        for load in loaders:
            with pytest.raises(InputError, match=rf"new/adapter was trained on other .* {adapters.BASE_HASHES}"):
                load("new/adapter")
        file.write_bytes(original)

    train_further(file)
    if name != "adapter":  # whose recipe writes no merged model
        loaders[0]("new/model")
    Path("new/adapter", adapters.BASE_HASHES).unlink()  # as the message says, and as an earlier release saved it
    for load in loaders:
        load("new/adapter")
