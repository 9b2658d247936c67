"""Save a world model so that the folder then loads as that model, or else is left as it was. Describe it for the Hub.

files.py writes each file. This file decides whether the folder may be used, and replaces the files together.
"""

import copy
import shutil
import tempfile
from pathlib import Path

from torch import Tensor, nn

from ..formats import adapters
from ..formats.runs import is_checkpoint, is_run
from ..formats.upload import Card, count_parameters
from ..formats.weights import find_folder
from ..messages import InputError
from ..models.agent import Agent
from ..models.compressive_vq import CompressiveVQ
from ..models.dynamics import Dynamics, TokenLayout
from ..models.goal_cost import GoalCost
from ..models.lora import merged_copy
from ..models.simulator import Simulator
from ..models.spaces import Metadata
from . import files

Originals = list[tuple[nn.Parameter, Tensor]]  # each parameter that loading rounded, with its values in the file


def save(
    folder: Path,
    tokenizer: CompressiveVQ,
    dynamics: Dynamics,
    metadata: Metadata,
    horizon: int,
    goal_cost: GoalCost | None = None,
    agent: Agent | None = None,
) -> None:
    """Write the model's files into `folder`, all or none of them. Its other files stay."""
    check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        staging = Path(temporary)
        files.save_tokenizer(staging, tokenizer)
        files.save_dynamics(staging, dynamics, horizon)
        files.save_metadata(staging, metadata)
        for network in (goal_cost, agent):
            if network is not None:
                files.save_addition(staging, network)
        if (folder / "tokenizer").exists():
            check_loads(staging, folder)
        move_files(staging, folder)


def unrounded(dynamics: Dynamics, originals: Originals) -> Dynamics:
    """Return `dynamics` in float32 on the CPU, with the file's values wherever they haven't changed since loading.

    A GPU runs it in bfloat16, and saving that in place would lose 16 bits of every weight.
    """
    if not originals:
        return dynamics
    weights = {id(weight): weight.detach().cpu().float() for weight in dynamics.parameters()}
    for weight, original in originals:
        now = weights.get(id(weight))
        if now is not None and now.shape == original.shape:
            weights[id(weight)] = original.where(original.to(weight.dtype) == now, now)
    return copy.deepcopy(dynamics, {key: nn.Parameter(values) for key, values in weights.items()})


def check_destination(folder: Path) -> None:
    """Refuse a folder that would load as some other model afterwards, or whose own model would be broken."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder to save the model in.")
    if adapters.is_adapter(folder):
        held = "an adapter, which would hide the model"
    elif is_run(folder) or is_checkpoint(folder):
        held = "a training run's files, and opens as the model that the run trained"
    elif folder.is_dir() and find_folder(folder, []) != folder:
        held = f"{find_folder(folder, []).name}/, which would be loaded in place of the model"
    elif (folder / "vqvae").is_dir() or (folder / adapters.DIFFUSERS_WEIGHTS).exists():
        held = "a text-to-image model, which saving would break"
    elif (folder / "generation_config.json").exists() and not (folder / "tokenizer").exists():
        held = "a model that answers in text, which saving would break"
    else:
        return
    raise InputError(f"{folder} holds {held}. Save it to another folder.")


def check_loads(staging: Path, folder: Path) -> None:
    """Refuse to replace the model in `folder` with one that won't load, such as one whose training diverged."""
    try:
        tokenizer = files.load_tokenizer(staging)
        metadata = files.load_metadata(staging)
        dynamics = files.load_dynamics(staging, TokenLayout.of(tokenizer.config))
        files.load_goal_cost(staging, TokenLayout.of(tokenizer.config))
        files.load_agent(staging, Simulator(tokenizer, dynamics, metadata, next(iter(metadata.datasets), None)))
    except InputError as error:
        cause = str(error).replace(str(staging), "the new model")
        raise InputError(f"{folder} is left as it was, because the new model would not load: {cause}") from error


def move_files(staging: Path, folder: Path) -> None:
    """Move the files of `staging` into `folder`. After any error, the files that they replace are put back.

    All the old files leave before any new one arrives, and the transformer's weights leave first and arrive last. So
    not even a kill leaves a mixture that loads. It leaves both models' files in hidden folders.
    """
    names = sorted(file.relative_to(staging) for file in staging.rglob("*") if file.is_file())
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        if (folder / name).is_dir():
            raise InputError(f"{folder / name} is a folder, where the model needs a file. Move it away.")

    backup = Path(tempfile.mkdtemp(prefix=".replaced-", dir=folder))  # kept, if the files can't be put back either
    moves = []
    additions = [Path(files.GOAL_COST), Path(files.AGENT)]  # the new model may have neither
    outdated = {*names, *additions, *(file.with_name("config.json") for file in additions)}
    for name in sorted(outdated, reverse=True):
        if (folder / name).exists():
            (backup / name).parent.mkdir(exist_ok=True)
            moves.append((folder / name, backup / name))
    for name in names:
        moves.append((staging / name, folder / name))

    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            shutil.move(source, target)  # a rename, unless a subfolder is a link to another disk
    except BaseException:  # Ctrl-C too
        for source, target in reversed(started):
            if source.exists():  # this is the move that failed, perhaps in the middle of a copy
                target.unlink(missing_ok=True)
            else:
                shutil.move(target, source)
        shutil.rmtree(backup)
        raise
    shutil.rmtree(backup)


def card(tokenizer: CompressiveVQ, dynamics: Dynamics, metadata: Metadata) -> Card:
    """Return what the Hub's model card says about a world model."""
    config = tokenizer.config
    facts: dict[str, object] = {
        "Transformer parameters": count_parameters(merged_copy(dynamics)),
        "Tokenizer parameters": count_parameters(merged_copy(tokenizer)),
        "Frame size": "{} high, {} wide".format(*config.frame_size),
        "Context frames": config.context_length,
        "Codes per predicted frame": dynamics.layout.frame_tokens,
        "Decoding": metadata.decoding,
        "Takes actions": dynamics.action_size > 0,
        "Reads and predicts the robot's state": dynamics.state_size > 0,
        "Has a reward head": dynamics.reward_linear is not None,
    }
    example = "# context is [batch, frames, 3, height, width] in 0..1.\n"
    arguments = "context, frames=8"
    if dynamics.action_size:
        example += "# actions is [batch, future frames, model.action_size].\n"
        arguments = "context, actions"
    if metadata.goal_conditioned:
        example += "# goal is [batch, 3, height, width], and takes the place of one context frame.\n"
        arguments += ", goal=goal"
    if dynamics.state_size:
        example += "# states is [batch, frames, model.state_size].\n"
        arguments += ", states=states"
    example += f"frames = model.rollout({arguments}).frames"

    options = ""
    if dynamics.action_linear is not None and len(metadata.datasets) > 1:
        options = ", dataset=name"
        example = f"# name is one of the data sets in nanovwm.json.\n{example}"
    summary = "A video world model in iVideoGPT's layout: a video tokenizer, and a transformer that predicts its codes."
    return Card(summary, "WorldModel", "world-model", facts, example, options)
