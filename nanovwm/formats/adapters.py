"""Read, write and merge LoRA adapters in peft's layout: adapter_config.json and adapter_model.safetensors.

Besides the low-rank factors A and B, the weights file may hold full tensors, such as new heads, which replace the base
model's. Two more things may be there that peft can't read: `LAYER.rows`, the trained rows of the tokens
`LAYER.row_ids`; and no factors at all, with `r` = 0.

Every family finds an adapter's base model through `base_name_in` and `with_bases`. That is only a name, and the model
behind it may be trained further. So adapter_base.json has hashes of the base's weights, which `check_base` compares.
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

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
BASE_HASHES = "adapter_base.json"  # a file of its own, because peft warns of any key in CONFIG that it doesn't know
DIFFUSERS_WEIGHTS = "pytorch_lora_weights.safetensors"
MAX_ADAPTERS = 16  # stacked, each the base of the next
PREFIX = "base_model.model."  # peft puts this before every tensor's name
# A factor is named LAYER.lora_A.weight, or LAYER.lora_embedding_A in an embedding. Likewise for B.
FACTOR = re.compile(r"(.+)\.lora_(?:(embedding)_([AB])|([AB])\.weight)")
# With any of these set, peft computes an update other than scale * B @ A.
UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "rank_pattern",
    "alpha_pattern",
    "fan_in_fan_out",
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
)


class Adapter(NamedTuple):
    """An adapter as it was read from its folder."""

    path: Path  # the weights file, which errors name
    base: str  # a folder or a Hub id
    config: LoRAConfig
    tensors: dict[str, Tensor]  # named without PREFIX

    def merged(self, base: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
        """Return the `base` model's tensors with the adapter merged in. `base` is not modified.

        `prefix` is what the base's names have in front of the adapter's layer names.
        """
        tensors = dict(base)

        # Full tensors replace the base's at once. Factors are collected by (weight's name, is it an embedding).
        factors: dict[tuple[str, bool], dict[str, Tensor]] = {}
        for name, tensor in self.tensors.items():
            match = FACTOR.fullmatch(name)
            if match:
                layer, embedding, embedding_letter, linear_letter = match.groups()
                pair = factors.setdefault((f"{prefix}{layer}.weight", embedding is not None), {})
                pair[embedding_letter or linear_letter] = tensor
            elif not name.endswith((".rows", ".row_ids")):
                name = name.replace(".base_layer.", ".")  # peft's name for the layer inside a LoRA wrapper
                if prefix + name in base:
                    name = prefix + name
                tensors[name] = tensor

        for (name, is_embedding), pair in factors.items():
            self._merge_factors(tensors, name, pair, is_embedding)
        for name in self.tensors:
            if name.endswith(".rows"):
                self._merge_rows(tensors, name.removesuffix(".rows"), prefix)
        return tensors

    def _merge_factors(self, tensors: dict[str, Tensor], name: str, pair: dict[str, Tensor], embedding: bool) -> None:
        """Replace `tensors[name]` with the weight plus its low-rank update."""
        is_complete = name in tensors and len(pair) == 2
        if not is_complete or not fits(tensors[name], pair["A"], pair["B"], embedding):
            raise InputError(f"{self.path}: its update to {name} doesn't fit {self.base}. Is that its base?")
        rank = len(pair["A"])
        if rank != self.config.rank:
            raise InputError(f"{self.path}: {name} has rank {rank}, but {CONFIG} gives {self.config.rank}")
        tensors[name] = merged_weight(tensors[name].float(), pair["A"], pair["B"], self.config.scale, embedding)

    def _merge_rows(self, tensors: dict[str, Tensor], layer: str, prefix: str) -> None:
        """Replace the layer's weight in `tensors` with a copy that has the adapter's trained token rows."""
        name = f"{prefix}{layer}.weight"
        try:
            ids = self.tensors[f"{layer}.row_ids"]
            rows = self.tensors[f"{layer}.rows"]
            tensors[name] = tensors[name].float().index_copy(0, ids, rows)
        except (LookupError, RuntimeError) as error:
            raise InputError(f"{self.path}: its rows of {layer} don't fit its base, {self.base}") from error


def fits(weight: Tensor, A: Tensor, B: Tensor, embedding: bool) -> bool:
    """Return whether B [out, rank] @ A [rank, in] has the shape of `weight`.

    A convolution's factors have kernel dimensions too, which must be 1 in B.
    """
    if A.ndim < 2 or B.ndim < 2:
        return False
    rank = len(A)
    if B.numel() != len(B) * rank:
        return False
    update_shape = (len(B), *A.shape[1:])
    if embedding:  # stored as [in, out], unlike a linear layer
        update_shape = update_shape[::-1]
    return weight.shape == update_shape


def tokens_in(tensors: dict[str, Tensor], layer: str) -> int:
    """Return the smallest vocabulary that an adapter's `tensors` need in `layer`, an embedding or an output head."""
    sizes = [0]
    embedding_A = tensors.get(f"{layer}.lora_embedding_A")  # [rank, vocabulary]
    if embedding_A is not None:
        sizes.extend(embedding_A.shape[1:])
    head_B = tensors.get(f"{layer}.lora_B.weight")  # [vocabulary, rank]
    if head_B is not None:
        sizes.extend(head_B.shape[:1])
    ids = tensors.get(f"{layer}.row_ids")
    if ids is not None:
        sizes.extend((ids.flatten() + 1).tolist())
    return max(sizes)


def is_adapter(folder: Path | None) -> bool:
    """Return whether `folder` holds an adapter in peft's layout."""
    return folder is not None and (folder / CONFIG).exists()


def base_name_in(folder: Path) -> str | None:
    """Return the folder or Hub id that the adapter in `folder` names as its base, or None if it is no adapter.

    An adapter in peft's layout must name its base. diffusers' layout has no place for one, so nanovwm writes it in a
    nanovwm.json; a diffusers adapter without that file gives None.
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


def record_base(folder: Path, hashes: dict[str, str]) -> None:
    """Record what the adapter in `folder` was trained on: the `digest` of each of its base's parts, by name."""
    write_json(folder / BASE_HASHES, hashes)


def check_base(folder: Path, base: Path, hash_base: Callable[[], dict[str, str]]) -> None:
    """Refuse the adapter in `folder` if it was trained on other weights than `base` has now.

    `hash_base` returns the hashes of the parts that are being loaded. It is called only if the adapter has a record.
    """
    if not (folder / BASE_HASHES).exists():
        return
    recorded = read_json(folder / BASE_HASHES)
    changed = [part for part, current in hash_base().items() if recorded.get(part, current) != current]
    if changed:
        raise InputError(
            f"{folder} was trained on other {' and '.join(changed)} weights than {base} has now. Restore that base, or "
            f"use the run's merged model/. To merge it anyway, use a copy of the adapter without its {BASE_HASHES}."
        )


def read_adapter(folder: Path) -> Adapter:
    """Read the adapter in `folder`, refusing any variant other than plain LoRA or rsLoRA."""
    path = folder / CONFIG
    table = read_json(path)
    refused = [key for key in UNSUPPORTED if table.get(key)]
    if table.get("peft_type") != "LORA":
        refused.append("peft_type")
    if table.get("init_lora_weights", True) not in (True, False, "gaussian"):
        refused.append("init_lora_weights")  # the other initialisations change the base's weights too
    if refused:
        key = refused[0]
        raise InputError(f"{path}: {key} is {table.get(key)!r:.60}, but only plain LoRA is supported")

    base = base_name_in(folder)
    assert base is not None
    settings = {"rank": table.get("r"), "alpha": table.get("lora_alpha"), "rslora": table.get("use_rslora", False)}
    if not settings["rank"]:  # there are no factors to scale
        settings["alpha"] = None
    config = build(LoRAConfig, settings, str(path))
    stored, file = read_weights(folder, "adapter_model")
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}
    return Adapter(file, base, config, tensors)


def _trained_tensors(model: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Return the trainable parameters of `model` under peft's names."""
    tensors: dict[str, Tensor] = {}
    seen = set()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            continue
        layer_name, _, leaf = name.rpartition(".")
        layer = model.get_submodule(layer_name)
        unwrapped_name = re.sub(r"(\.base)+$", "", layer_name)  # LoRA and Rows keep the layer they wrap as `.base`
        peft_layer = PREFIX + unwrapped_name.removeprefix(prefix)
        if isinstance(layer, LoRA) and isinstance(layer.base, nn.Embedding):
            leaf = f"lora_embedding_{leaf}"
        elif isinstance(layer, LoRA):
            leaf = f"lora_{leaf}.weight"
        elif isinstance(layer, Rows):
            tensors[f"{peft_layer}.row_ids"] = torch.tensor(layer.ids)

        tensor = parameter.detach()
        if parameter in seen:  # a tied parameter is saved under both names, and safetensors refuses shared memory
            tensor = tensor.clone()
        seen.add(parameter)
        tensors[f"{peft_layer.rstrip('.')}.{leaf}"] = tensor
    return tensors


def write_adapter(folder: Path, model: nn.Module, config: LoRAConfig, base: str, prefix: str = "") -> None:
    """Save the trainable parameters of `model` as an adapter of `base`, a folder or a Hub id.

    `prefix` is removed from the names, so that they are relative to the part of the model that peft knows.
    """
    tensors = _trained_tensors(model, prefix)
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
