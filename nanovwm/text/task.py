"""Train a model to answer in text: instruction tuning for every family, and labelling pictures from a table."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from ..formats.pictures import write_sheet
from ..formats.schema import require
from ..messages import InputError, note
from ..models.clip import Vision
from ..models.lora import LoRAConfig, Rows, add_lora, merge_lora
from ..training.config import TrainConfig
from ..training.pretrained import base_name
from .data.conversations import Batch, ChatDataConfig, Conversations, Examples
from .formats import answerers
from .formats.answerers import PARTS, Metadata, Part, Parts, Split
from .formats.chat import MARKERS
from .metrics import answer_losses, score
from .model import Sampling

SHOWN, MERGED_UP_TO = 4, 2e9  # examples in the preview; parameters


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None
    tokenizer: str | None = None  # if it isn't in `pretrained`
    train: tuple[Literal[Part, "answer_row"], ...] | None = None
    lora_parts: tuple[Part, ...] = PARTS[1:]
    added_tokens: tuple[str, ...] = ()
    dropout: float = 0.0
    merge: bool | None = None  # write model/ beside adapter/
    bart: dict[str, Any] = field(default_factory=dict)  # these two are the sizes of a new Florence-2
    davit: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)
        if bool(self.pretrained) == bool(self.bart or self.davit):
            raise ValueError("pretrained, or model.bart and model.davit for a new model, must be set, and not both")
        if not all(token.strip() for token in self.added_tokens):
            raise ValueError("added_tokens has one that is blank")


@dataclass(frozen=True)
class Config:
    data: ChatDataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


def open_model(base: Path | None, model: ModelConfig, recorded: dict[str, Any]) -> Parts:
    if base:
        return answerers.load(base, model.tokenizer, model.dropout, model.added_tokens, **recorded)
    from .formats.families import florence

    files = florence.new(model.bart, model.davit)
    return answerers.assemble(files, Metadata(**recorded), Path("model"), [], model.dropout, model.added_tokens)


def choose_trained(parts: Parts, config: ModelConfig, lora: LoRAConfig) -> LoRAConfig:
    """Freeze all but the parts asked for, the adapters, and new tokens' rows. Returns `lora` with its layers' names."""
    family, model = parts.family, parts.family.model
    default = () if lora.rank else family.trained if config.pretrained else PARTS
    wanted = set(default if config.train is None else config.train)
    # CLIP's last norm is for a use that none of these models make, so it would never get a gradient.
    unused = [module.post_layernorm for module in model.modules() if isinstance(module, Vision) and not module.siglip]
    whole = {p for name, p in model.named_parameters(remove_duplicate=False) if parts.part_of(name) in wanted}
    weights = {name: model.get_parameter(f"{name}.weight") for name in (model.table, model.head)}
    model.requires_grad_(False)
    if lora.rank:
        try:
            lora = replace(lora, targets=lora.targets or family.targets)
            lora = replace(lora, targets=tuple(add_lora(model, lora, lambda n: parts.part_of(n) in config.lora_parts)))
        except ValueError as error:
            raise InputError(f"lora.{error} Only those in model.lora_parts count.") from error
    for parameter in whole - {p for norm in unused for p in norm.parameters()}:
        parameter.requires_grad_(True)

    ids = set(parts.new_ids)
    if "answer_row" in wanted:
        if not (markers := [name for name in parts.chat.special_tokens() if name in MARKERS]):
            raise InputError(f"model.train has answer_row, but the format {parts.metadata.format} marks no answer")
        ids.add(parts.chat.tokenizer.ids[markers[0]])
    rows = {weight: nn.Parameter(weight.detach()[sorted(ids)].float()) for weight in weights.values()}  # one, if tied
    for name, weight in weights.items():
        if ids and not weight.requires_grad:
            model.set_submodule(name, Rows(model.get_submodule(name), sorted(ids), rows[weight]))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"nothing would train: this model has no part in model.train, {sorted(wanted)}")
    return lora


def stacked(module: nn.Module, inside: bool = False) -> Iterator[nn.Module]:
    """The layers in the model's lists."""
    for child in module.children():
        if inside and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from stacked(child, inside or isinstance(child, nn.ModuleList))


class Task:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, data = config, config.data
        if config.lora.rank and not config.model.pretrained:
            raise InputError("lora.rank is set, but there is no model.pretrained to adapt")
        self.data = Conversations(data)
        recorded = {f.name: getattr(data, f.name) for f in fields(Metadata) if hasattr(data, f.name)}
        split = Split(self.data.fingerprint, data.holdout, data.test, data.split_seed)
        self.base = answerers.find(config.model.pretrained) if config.model.pretrained else None
        self.parts = parts = open_model(self.base, config.model, recorded | {"split": split})
        if data.random_resolutions and not parts.family.any_size:
            raise InputError("data.random_resolutions is for Fuyu. This model takes one data.resolution.")
        # Tuned answers may well repeat three tokens, which Florence-2's own settings forbid.
        parts.files.generation |= {"no_repeat_ngram_size": 0}
        parts.rules, parts.chat.end_marker = replace(parts.rules, no_repeat_ngram_size=0), data.end_marker
        self.lora, self.model = choose_trained(parts, config.model, config.lora), parts.family.model
        self.blocks, most = list(stacked(self.model)), min(data.max_length, parts.family.limit)
        self.examples = Examples(self.data, self.data.train, parts.chat, most, training=True)
        self.held_out = Examples(self.data, self.data.validation[: data.val_examples], parts.chat, most)
        self.state, self.inputs = dict[str, Tensor](), {"records": self.data.fingerprint}

        sizes = [(p.numel(), p.numel() * p.requires_grad) for p in self.model.parameters()]
        self.size, trained = map(sum, zip(*sizes, strict=True))
        held = len(self.data.validation) + len(self.data.test)
        note(f"{len(self.examples):,} examples, {held:,} held out; training {trained:,} of {self.size:,} parameters")
        tried = (self.examples.read(index, None) for index in range(min(len(self.examples), 64)))
        if not any(chat for record in tried for chat, _ in record):
            raise InputError(f"the first examples were all skipped. Mend them, or raise data.max_length from {most}.")

    def preview(self, picture: Path) -> None:
        """The pictures, and beside them in a .txt the text as the model gets it, with what carries loss in ⟦ ⟧."""
        rng, decode, texts = np.random.default_rng(0), self.parts.chat.tokenizer.decode, []
        shown: dict[int, tuple[Tensor, str | None]] = {}
        for index in range(min(SHOWN, len(self.examples))):
            for chat, row in self.examples.read(index, rng):
                edges = [0, *(n for n in range(1, len(row.scored)) if row.scored[n] != row.scored[n - 1]), len(row.ids)]
                runs = (decode(row.ids[start:end]) for start, end in itertools.pairwise(edges))
                texts.append(decode(row.prompt) + "".join(f"⟦{run}⟧" if n % 2 else run for n, run in enumerate(runs)))
                if chat and (media := chat.turns[0].media):
                    square = np.array(ImageOps.pad(Image.fromarray(media[0][0]), (192, 192)))
                    shown.setdefault(index, (torch.from_numpy(square).permute(2, 0, 1) / 255, chat.turns[0].answer))
        picture.with_suffix(".txt").write_text("\n\n".join(texts) + "\n", "utf-8")
        if shown:
            write_sheet(picture, torch.stack([x for x, _ in shown.values()]), [str(text) for _, text in shown.values()])

    def before_step(self, step: int, steps: int) -> None:
        pass

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """A table's loss is the mean of its columns', so that one with long labels counts for no more."""
        groups, is_table = self.data.groups, bool(self.config.data.prompts)
        losses = answer_losses(model, batch, groups if is_table or len(groups) > 1 else [])
        return {name: loss for name, loss in losses.items() if not (is_table and name == "loss")}

    def validate(self, model: Any, picture: Path) -> dict[str, float]:
        """The loop scores `held_out` by its losses. A table's labels are generated too."""
        if not (self.config.data.prompts and self.held_out):
            return {}
        parts = replace(self.parts, family=replace(self.parts.family, model=model))
        report, _ = score(parts, self.held_out, Sampling(), 0)
        return {f"f1_{name}": scores["f1"] for name, scores in report["groups"].items()}

    def export(self, model: Any, folder: Path) -> None:
        merge, partly = self.config.model.merge, not all(parameter.requires_grad for parameter in model.parameters())
        if self.base and partly:
            base = base_name(self.config.model.pretrained or "", self.base)
            answerers.save_adapter(folder / "adapter", self.parts, model, self.lora, base)
        if not (self.base and partly) or (self.size <= MERGED_UP_TO if merge is None else merge):
            merge_lora(model)
            answerers.save(folder / "model", self.parts, model)
