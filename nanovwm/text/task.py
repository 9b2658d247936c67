"""The `instruct` task: supervised fine-tuning (SFT) of an LLM or VLM, in full or with LoRA.

It serves every model family, and both kinds of data: conversations, and a table of images with their labels. The loss
is next-token cross-entropy on the answers only.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from ..formats.adapters import record_base
from ..formats.pictures import as_floats, write_sheet
from ..formats.schema import require
from ..formats.tokenizer import Tokenizer
from ..messages import InputError, note
from ..models.clip import Vision
from ..models.lora import LoRAConfig, Rows, add_lora, merge_lora
from ..training import task
from ..training.config import TrainConfig
from ..training.pretrained import base_name
from . import loading, saving
from .chat import ANSWER_MARKERS, END_OF_CHUNK, Encoded
from .data.conversations import Batch, ChatDataConfig, Conversations, Examples
from .loading import PARTS, Metadata, Part, Parts
from .metrics import answer_losses, score
from .model import Sampling
from .overrides import Overrides

PREVIEW_EXAMPLES = 4
PREVIEW_SIDE = 192  # pixels
CHECKED_EXAMPLES = 64  # a run is refused if this many at the start of the data are all skipped
MAX_MERGED_PARAMETERS = 2e9  # by default, a larger model is exported as its adapter only


@dataclass(frozen=True)
class ModelConfig:
    """The `[model]` table of a recipe. docs/instructions.md explains each key."""

    pretrained: str | None = None
    tokenizer: str | None = None  # where to find one, if `pretrained` has none
    train: tuple[Literal[Part, "answer_row"], ...] | None = None  # the parts that train in full
    lora_parts: tuple[Part, ...] = ("connector", "language", "embeddings", "head")  # where LoRA's targets are sought
    added_tokens: tuple[str, ...] = ()
    dropout: float = 0.0
    merge: bool | None = None  # whether to write model/ beside adapter/

    # The sizes of a new Florence-2, in place of `pretrained`.
    bart: dict[str, Any] = field(default_factory=dict)
    davit: dict[str, Any] = field(default_factory=dict)

    # Changes to `pretrained`.
    trained_weights: str | None = None  # a file of tensors that replace its own
    config: dict[str, Any] = field(default_factory=dict)  # keys of its config.json

    @property
    def has_overrides(self) -> bool:
        return bool(self.trained_weights or self.config)

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)
        from_scratch = bool(self.bart or self.davit)
        if bool(self.pretrained) == from_scratch:
            raise ValueError("pretrained, or model.bart and model.davit for a new model, must be set, and not both")
        if not all(token.strip() for token in self.added_tokens):
            raise ValueError("added_tokens has one that is blank")
        if self.has_overrides and (from_scratch or self.merge is False):
            raise ValueError("trained_weights and model.config need model.pretrained, and can't have model.merge=false")


@dataclass(frozen=True)
class Config:
    data: ChatDataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


def settings_to_record(config: ChatDataConfig) -> dict[str, Any]:
    """Return the `Metadata` fields to save with the model, so that it is later prompted as it trained."""
    recorded = {}
    for key in fields(Metadata):
        if hasattr(config, key.name):
            recorded[key.name] = getattr(config, key.name)
    return recorded


def open_model(base: Path | None, model: ModelConfig, recorded: dict[str, Any]) -> Parts:
    """Load the pretrained model in the folder `base`. With none, build a randomly initialised Florence-2."""
    if base is not None:
        overrides = Overrides(model.config, model.trained_weights)
        return loading.load(base, model.tokenizer, model.dropout, model.added_tokens, overrides, **recorded)
    from .families import florence  # imported late, so that the file can be deleted

    files = florence.new(model.bart, model.davit)
    return loading.assemble(files, Metadata(**recorded), Path("model"), [], model.dropout, model.added_tokens)


def choose_trained(parts: Parts, config: ModelConfig, lora: LoRAConfig) -> LoRAConfig:
    """Add LoRA, and freeze everything but it, the parts in `config.train`, and the embedding rows of new tokens.

    Returns `lora` with the full names of the layers that it adapts as its targets.
    """
    model = parts.family.model
    if config.train is not None:
        trained_parts = set[str](config.train)
    elif lora.rank:
        trained_parts = set()
    elif config.pretrained:
        trained_parts = set(parts.family.trained)
    else:
        trained_parts = set(PARTS)

    # Look these up first, because LoRA wraps layers, which changes the names of their parameters.
    trained_parameters = parameters_in(parts, trained_parts)
    vocabulary_weights = {name: model.get_parameter(f"{name}.weight") for name in (model.table, model.head)}

    model.requires_grad_(False)
    if lora.rank:
        lora = add_lora_to_parts(parts, lora, config.lora_parts)
    for parameter in trained_parameters:
        parameter.requires_grad_(True)

    token_ids = set(parts.new_ids)
    if "answer_row" in trained_parts:
        token_ids.add(answer_marker_id(parts))
    if token_ids:
        train_token_rows(model, vocabulary_weights, sorted(token_ids))

    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"nothing would train: this model has no part in model.train, {sorted(trained_parts)}")
    return lora


def parameters_in(parts: Parts, part_names: set[str]) -> set[nn.Parameter]:
    """Return the parameters of the named parts of the model, without those that would never get a gradient."""
    model = parts.family.model
    parameters = set()
    for name, parameter in model.named_parameters(remove_duplicate=False):  # a tied weight is in two parts
        if parts.part_of(name) in part_names:
            parameters.add(parameter)
    for module in model.modules():
        if isinstance(module, Vision) and not module.siglip:
            # CLIP's last norm is for its pooled output, which none of these models use.
            parameters -= set(module.post_layernorm.parameters())
    return parameters


def add_lora_to_parts(parts: Parts, lora: LoRAConfig, part_names: tuple[Part, ...]) -> LoRAConfig:
    """Add LoRA to the target layers that lie in the named parts. Returns `lora` with those layers as its targets."""
    try:
        if not lora.targets:
            lora = replace(lora, targets=parts.family.targets)
        layer_names = add_lora(parts.family.model, lora, lambda name: parts.part_of(name) in part_names)
        return replace(lora, targets=tuple(layer_names))
    except ValueError as error:
        raise InputError(f"lora.{error} Only those in model.lora_parts count.") from error


def answer_marker_id(parts: Parts) -> int:
    """Return the id of the token with which the prompt format starts an answer."""
    for token in parts.chat.special_tokens():
        if token in ANSWER_MARKERS:
            return parts.chat.tokenizer.ids[token]
    raise InputError(f"model.train has answer_row, but the format {parts.metadata.format} marks no answer")


def end_of_chunk_id(parts: Parts) -> int:
    if END_OF_CHUNK not in parts.chat.special_tokens():
        raise InputError(f"data.endofchunk_loss is false, but the format {parts.metadata.format} has no {END_OF_CHUNK}")
    return parts.chat.tokenizer.ids[END_OF_CHUNK]


def train_token_rows(model: nn.Module, weights: dict[str, nn.Parameter], token_ids: list[int]) -> None:
    """Make the rows `token_ids` trainable in each frozen layer of `weights`: the embedding and the output head."""
    rows_of_weight: dict[nn.Parameter, nn.Parameter] = {}  # so that tied layers share their rows
    for name, weight in weights.items():
        if weight.requires_grad:
            continue
        if weight not in rows_of_weight:
            rows_of_weight[weight] = nn.Parameter(weight.detach()[token_ids].float())  # [tokens, width]
        model.set_submodule(name, Rows(model.get_submodule(name), token_ids, rows_of_weight[weight]))


def repeated_blocks(module: nn.Module, inside: bool = False) -> Iterator[nn.Module]:
    """Yield the layers held in the model's `ModuleList`s, the units of FSDP sharding and of activation checkpointing.

    `inside` says that `module` is such a list, or a container within one.
    """
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList)
        is_container = is_list or isinstance(child, nn.ModuleDict)
        if inside and not is_container:
            yield child
        else:
            yield from repeated_blocks(child, inside or is_list)


def preview_text(row: Encoded, tokenizer: Tokenizer) -> str:
    """Return the text of `row` as the model gets it, with the tokens that carry loss in ⟦ ⟧."""
    edges = [0]
    for position in range(1, len(row.scored)):
        if row.scored[position] != row.scored[position - 1]:
            edges.append(position)
    edges.append(len(row.ids))

    text = tokenizer.decode(row.prompt)
    for start, end in itertools.pairwise(edges):
        span = tokenizer.decode(row.ids[start:end])
        if any(row.scored[start:end]):
            span = f"⟦{span}⟧"
        text += span
    return text


def preview_image(frame: np.ndarray) -> Tensor:
    """Return the uint8 `frame` [H, W, 3], resized and padded to a square, as floats [3, side, side]."""
    square = ImageOps.pad(Image.fromarray(frame), (PREVIEW_SIDE, PREVIEW_SIDE))
    return as_floats(torch.from_numpy(np.array(square)))


class Task(task.Task):
    """Trains a model of any family on the answers of conversations."""

    config: Config
    examples: Examples
    held_out: Examples

    def __init__(self, config: Config, device: torch.device, history: task.History | None = None) -> None:
        super().__init__(config, device, history)
        if config.lora.rank and not config.model.pretrained:
            raise InputError("lora.rank is set, but there is no model.pretrained to adapt")
        self.data = Conversations(config.data)

        self.base = None
        if config.model.pretrained:
            self.base = loading.find(config.model.pretrained)
        parts = open_model(self.base, config.model, settings_to_record(config.data))
        parts.metadata = replace(parts.metadata, split=self.data.score_only_unseen(parts.metadata.split))
        if config.data.random_resolutions and not parts.family.any_size:
            raise InputError("data.random_resolutions is for Fuyu. This model takes one data.resolution.")
        # Fine-tuned answers may well repeat three tokens, which Florence-2's own generation settings forbid.
        parts.files.generation["no_repeat_ngram_size"] = 0
        parts.rules = replace(parts.rules, no_repeat_ngram_size=0)
        parts.chat.end_marker = config.data.end_marker
        if not config.data.endofchunk_loss:
            parts.chat.untrained_ids = (end_of_chunk_id(parts),)
        self.parts = parts
        self.lora = choose_trained(parts, config.model, config.lora)
        self.model = parts.family.model
        self.base_hashes: dict[str, str] = {}  # taken now, since the base may change before the adapter is saved
        if self.base and not all(parameter.requires_grad for parameter in self.model.parameters()):
            self.base_hashes = loading.base_hashes(self.base)
        self.blocks = list(repeated_blocks(self.model))
        self.size = sum(parameter.numel() for parameter in self.model.parameters())

        max_length = min(config.data.max_length, parts.family.limit)
        validation_rows = self.data.validation[: config.data.val_examples]
        self.examples = Examples(self.data, self.data.train, parts.chat, max_length, training=True)
        self.held_out = Examples(self.data, validation_rows, parts.chat, max_length)
        self.inputs = {"records": self.data.fingerprint, "questions, answers or images": self.data.content_hash()}

        trained = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        held = len(self.data.validation) + len(self.data.test)
        note(f"{len(self.examples):,} examples, {held:,} held out; training {trained:,} of {self.size:,} parameters")
        self._check_first_examples()

    def _check_first_examples(self) -> None:
        """Refuse data whose first examples are all skipped, since the run would likely train on nothing."""
        for index in range(min(len(self.examples), CHECKED_EXAMPLES)):
            for conversation, _ in self.examples.read(index, None):
                if conversation is not None:
                    return
        max_length = self.examples.max_length
        raise InputError(f"the first examples were all skipped. Mend them, or raise data.max_length from {max_length}.")

    def preview(self, picture: Path) -> None:
        """Draw the first examples' images to `picture`, and write their text to a .txt file beside it."""
        rng = np.random.default_rng(0)
        texts = []
        images = []
        captions = []
        for index in range(min(PREVIEW_EXAMPLES, len(self.examples))):
            turns_with_media = []
            for conversation, row in self.examples.read(index, rng):
                texts.append(preview_text(row, self.parts.chat.tokenizer))
                if conversation is not None and conversation.turns[0].media:
                    turns_with_media.append(conversation.turns[0])
            if turns_with_media:  # a record's conversations share their image, so draw it once
                turn = turns_with_media[0]
                images.append(preview_image(turn.media[0][0]))
                captions.append(str(turn.answer))
        picture.with_suffix(".txt").write_text("\n\n".join(texts) + "\n", "utf-8")
        if images:
            write_sheet(picture, torch.stack(images), captions)

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Return the loss and the metrics to log, with a `loss_NAME` per group for a table or for several groups."""
        groups = self.data.groups
        is_table = bool(self.config.data.prompts)
        if not is_table and len(groups) <= 1:
            groups = []
        losses = answer_losses(model, batch, groups)
        if is_table:
            # With no `loss`, the trainer averages the columns' losses. So one with long labels counts for no more.
            del losses["loss"]
        return losses

    def validate(self, model: Any, picture: Path) -> dict[str, float]:
        """For a table, generate the held-out labels and return each column's F1. The loop computes the losses."""
        if not self.config.data.prompts or not self.held_out:
            return {}
        family = replace(self.parts.family, model=model)
        parts = replace(self.parts, family=family)
        report, _ = score(parts, self.held_out, Sampling(), seed=0)
        return {f"f1_{name}": scores["f1"] for name, scores in report["groups"].items()}

    def export(self, model: Any, folder: Path) -> None:
        """Write what trained to adapter/ if a pretrained model was partly frozen, and the whole model to model/."""
        if self.export_adapter(model, folder):
            merge = self.config.model.merge
            if merge is None:
                merge = self.size <= MAX_MERGED_PARAMETERS
            if not merge:
                return
        merge_lora(model, torch.float32)  # under FSDP, the frozen weights still have their file's dtype
        saving.save(folder / "model", self.parts, model)

    def export_adapter(self, model: Any, folder: Path) -> bool:
        """Write what trained to `folder`/adapter if a pretrained model was partly frozen, and return whether it was."""
        partly_frozen = any(not parameter.requires_grad for parameter in model.parameters())
        # An adapter would be loaded onto the base as its own files have it, without the overrides.
        if self.base is None or not partly_frozen or self.config.model.has_overrides:
            return False
        base = base_name(self.config.model.pretrained or "", self.base)
        saving.save_adapter(folder / "adapter", self.parts, model, self.lora, base)
        record_base(folder / "adapter", self.base_hashes)
        return True
