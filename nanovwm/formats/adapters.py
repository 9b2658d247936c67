"""LoRA adapters in peft's layout: adapter_config.json and adapter_model.safetensors.

Beside the low-rank pairs, the file may hold whole tensors, such as new heads. Those replace the base's. It may also
hold `LAYER.rows` for the tokens `LAYER.row_ids`, or no pairs at all, with `r` = 0; peft reads neither of those.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..messages import InputError
from ..models.lora import LoRA, LoRAConfig, Rows, merged_weight
from .schema import build
from .weights import read_json, read_weights, write_json, write_tensors

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DIFFUSERS_WEIGHTS = "pytorch_lora_weights.safetensors"
MAX_ADAPTERS = 16  # stacked, each the base of the next
PREFIX = "base_model.model."
FACTOR = re.compile(r"(.+)\.lora_(?:(embedding)_([AB])|([AB])\.weight)")
# With any of these set, peft computes something other than scale · B A.
UNSUPPORTED = (
    *("use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "lora_bias"),
    *("layer_replication", "trainable_token_indices", "target_parameters", "alora_invocation_tokens"),
)


class Adapter(NamedTuple):
    path: Path
    base: str  # a folder or a Hub id
    config: LoRAConfig
    tensors: dict[str, Tensor]  # without PREFIX

    def merged(self, base: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
        """The `base` model's tensors with the adapter applied. `prefix` goes before the layers' names."""
        tensors = dict(base)
        pairs: dict[tuple[str, bool], dict[str, Tensor]] = {}
        for name, tensor in self.tensors.items():
            if found := FACTOR.fullmatch(name):
                pairs.setdefault((f"{prefix}{found[1]}.weight", bool(found[2])), {})[found[3] or found[4]] = tensor
            elif not name.endswith((".rows", ".row_ids")):
                name = name.replace(".base_layer.", ".")
                tensors[prefix + name if prefix + name in base else name] = tensor
        for (name, embedding), pair in pairs.items():
            if name not in tensors or len(pair) != 2 or not fits(tensors[name], **pair, embedding=embedding):
                raise InputError(f"{self.path}: its update to {name} doesn't fit {self.base}. Is that its base?")
            if len(pair["A"]) != self.config.rank:
                raise InputError(
                    f"{self.path}: {name} has rank {len(pair['A'])}, but {CONFIG} gives {self.config.rank}"
                )
            tensors[name] = merged_weight(tensors[name].float(), pair["A"], pair["B"], self.config.scale, embedding)
        for layer in (name.removesuffix(".rows") for name in self.tensors if name.endswith(".rows")):
            try:
                ids, rows = self.tensors[f"{layer}.row_ids"], self.tensors[f"{layer}.rows"]
                tensors[name] = tensors[name := f"{prefix}{layer}.weight"].float().index_copy(0, ids, rows)
            except (LookupError, RuntimeError) as error:
                raise InputError(f"{self.path}: its rows of {layer} don't fit its base, {self.base}") from error
        return tensors


def fits(weight: Tensor, A: Tensor, B: Tensor, embedding: bool) -> bool:
    shape = (*B.shape[:1], *A.shape[1:])
    return (
        min(A.ndim, B.ndim) >= 2 and B.numel() == len(B) * len(A) and weight.shape == shape[:: -1 if embedding else 1]
    )


def tokens_in(tensors: dict[str, Tensor], layer: str) -> int:
    """How many rows an adapter's `tensors` expect an embedding or a head to have, at least."""
    A, B, ids = (tensors.get(f"{layer}.{name}") for name in ("lora_embedding_A", "lora_B.weight", "row_ids"))
    sizes = [*(() if A is None else A.shape[1:]), *(() if B is None else B.shape[:1])]
    return max([0, *sizes, *(() if ids is None else (ids.flatten() + 1).tolist())])


def is_adapter(folder: Path | None) -> bool:
    return folder is not None and (folder / CONFIG).exists()


def base_name_in(folder: Path) -> str | None:
    """Return the folder or Hub id that the adapter in `folder` names as its base, or None if it is no adapter.

    peft's layout must name one. diffusers' has no place for it, so ours add a nanovwm.json, and others' give None.
    """
    if is_adapter(folder):
        base = read_json(folder / CONFIG).get("base_model_name_or_path")
        if not isinstance(base, str) or not base:
            raise InputError(
                f"{folder / CONFIG} names no base model. Set base_model_name_or_path to its folder or Hub id."
            )
        return base
    is_diffusers_adapter = (folder / DIFFUSERS_WEIGHTS).exists() and not (folder / "vqvae").is_dir()
    if is_diffusers_adapter and (folder / "nanovwm.json").exists():
        return read_json(folder / "nanovwm.json").get("base")
    return None


def with_bases(folder: Path, find: Callable[[str], Path]) -> list[Path]:
    """Return `folder`, then its base's folder, and so on, down to one that names no base.

    `find` turns a base's name into a folder. Each family has its own, which fetches only that family's files.
    """
    folders = [folder]
    while True:
        base = base_name_in(folders[-1])
        if not base:
            return folders
        if len(folders) > MAX_ADAPTERS:
            raise InputError(f"{folder} rests on over {MAX_ADAPTERS} adapters, or on itself. Check their bases.")
        try:
            folders.append(find(base))
        except InputError as error:
            named_in = f"{CONFIG} needs its base_model_name_or_path"
            if not is_adapter(folders[-1]):
                named_in = "nanovwm.json needs its base"
            raise InputError(f"{folders[-1]}/{named_in}: {error}") from error


def read_adapter(folder: Path) -> Adapter:
    table = read_json(path := folder / CONFIG)
    refused = [key for key in UNSUPPORTED if table.get(key)]
    refused += ["peft_type"] * (table.get("peft_type") != "LORA")
    # The other initialisations change the base's weights too.
    refused += ["init_lora_weights"] * (table.get("init_lora_weights", True) not in (True, False, "gaussian"))
    if refused:
        raise InputError(f"{path}: {refused[0]} is {table.get(refused[0])!r:.60}, but only plain LoRA is supported")
    base = base_name_in(folder)
    assert base is not None
    keys = {"rank": table.get("r"), "alpha": table.get("lora_alpha"), "rslora": table.get("use_rslora", False)}
    config = build(LoRAConfig, keys | {"alpha": keys["alpha"] if keys["rank"] else None}, str(path))
    stored, file = read_weights(folder, "adapter_model")
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}
    return Adapter(file, base, config, tensors)


def write_adapter(folder: Path, model: nn.Module, config: LoRAConfig, base: str, prefix: str = "") -> None:
    """Save what `model` trains. `prefix` is dropped from names, so that they are those of the part peft knows."""
    tensors: dict[str, Tensor] = {}
    saved = set()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            owner, _, last = name.rpartition(".")
            layer, owner = model.get_submodule(owner), PREFIX + re.sub(r"(\.base)+$", "", owner).removeprefix(prefix)
            if isinstance(layer, LoRA):
                last = f"lora_embedding_{last}" if isinstance(layer.base, nn.Embedding) else f"lora_{last}.weight"
            elif isinstance(layer, Rows):
                tensors[f"{owner}.row_ids"] = torch.tensor(layer.ids)
            # A tied layer's is saved under both names, and safetensors takes no two views of one tensor.
            name = f"{owner.rstrip('.')}.{last}"
            tensors[name] = parameter.detach().clone() if parameter in saved else parameter.detach()
            saved.add(parameter)
    table = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": config.rank,
        "lora_alpha": config.alpha or config.rank,
        "lora_dropout": config.dropout,
        "use_rslora": config.rslora,
        "init_lora_weights": "gaussian" if config.init == "gaussian" else True,
        "target_modules": list(config.targets),
    }
    write_json(folder / CONFIG, table)
    write_tensors(tensors, folder / WEIGHTS)
