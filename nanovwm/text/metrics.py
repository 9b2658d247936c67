"""Score a model's answers: their loss, whether they are the true ones, and how sets of labels overlap."""

import string
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..messages import InputError, progress
from .data.conversations import Batch, Examples
from .formats.answerers import Parts
from .model import ROWS_A_BATCH, Sampling, answer_all, on_model


def answer_losses(model: Any, batch: Batch, groups: Sequence[str]) -> dict[str, Tensor]:
    """Means over the batch. Here an exact match is a row whose every scored token is the likeliest, given the truth."""
    logits, (R, T) = model(batch.ids, batch.media, batch.scored).float(), batch.ids.shape
    each = F.cross_entropy(logits, batch.labels, reduction="none")
    losses = {"loss": each.sum() / max(len(each), 1)}
    for number, name in enumerate(groups):
        losses[f"loss_{name}"] = (each * (own := batch.groups == number)).sum() / own.sum().clamp(min=1)
    misses = (logits.argmax(1) != batch.labels).float()
    worst = each.new_full([R], -1).scatter_reduce(0, batch.scored // T, misses, "amax")  # -1 for a row that is skipped
    return losses | {
        "exact_match": (worst == 0).sum() / (worst >= 0).sum().clamp(min=1),
        "skipped_share": batch.skipped,
    }


def normalised(text: str) -> str:
    """Letter case, spacing, and a stop at the end make no answer wrong."""
    return " ".join(text.casefold().split()).rstrip(".!" + string.whitespace)


def label_set(text: str) -> set[str]:
    return set(filter(None, map(normalised, text.split(","))))


def overlap(pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
    """Of (answer, truth) as sets of labels parted by commas. The counts are pooled over all pairs."""
    sets = [(label_set(answer), label_set(truth)) for answer, truth in pairs]
    right, given, true = (sum(n) for n in zip(*((len(a & t), len(a), len(t)) for a, t in sets), strict=True))
    wholes = {"precision": given, "recall": true, "f1": (given + true) / 2, "iou": given + true - right}
    return {name: right / whole if whole else 0.0 for name, whole in wholes.items()}


@torch.inference_mode()
def score(
    parts: Parts, examples: Examples, sampling: Sampling, seed: int
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """The report, and each answer. The loss is of all a conversation's answers, and the last one is generated."""
    model, groups, answers = parts.family.model, examples.data.groups, list[dict[str, Any]]()
    sums, items = defaultdict[str, float](float), Counter[str]()
    device, waiting, places = next(model.parameters()).device, [], []
    for index in progress(range(len(examples)), "scoring", "record"):
        waiting += (read := [row for row in examples.read(index, None) if row[0]])
        places += [examples.data.sets[examples.rows[index, 0]].where(int(examples.rows[index, 1]))] * len(read)
        if not waiting or (len(waiting) + len(read) <= ROWS_A_BATCH and index < len(examples) - 1):
            continue
        batch, counts = examples.collate(waiting)
        batch = Batch._make([*(x.to(device) for x in batch[:-4]), *on_model(batch.media, model)])
        for name, mean in answer_losses(model, batch, groups).items():
            sums[name], items[name] = sums[name] + mean.item() * counts[name], items[name] + counts[name]
        chats, longest = [chat for chat, _ in waiting if chat], max(sum(row.scored) for _, row in waiting)
        asked = [chat._replace(turns=[*chat.turns[:-1], chat.turns[-1]._replace(answer=None)]) for chat in chats]
        limited = replace(sampling, max_tokens=sampling.max_tokens or 2 * longest + 8)
        given = answer_all(parts, asked, limited, [seed + len(answers) + row for row in range(len(asked))])
        for chat, place, answer in zip(chats, places, given, strict=True):
            question, truth, _ = chat.turns[-1]
            answers.append({"record": place, "group": chat.group, "prompt": question, "truth": truth, "answer": answer})
        waiting, places = [], []
    if not answers:
        raise InputError(f"all {len(examples)} records were skipped, so there is nothing to score")

    def summary(rows: list[dict[str, Any]], loss: str) -> dict[str, float]:
        pairs = [(row["answer"], row["truth"]) for row in rows]
        matches = sum(normalised(answer) == normalised(truth) for answer, truth in pairs) / len(pairs)
        scores = {"answers": len(pairs), "loss": sums[loss] / items[loss], "exact_match": matches}
        return scores | (overlap(pairs) if examples.data.config.prompts else {})

    grouped = {name: rows for name in groups if (rows := [row for row in answers if row["group"] == name])}
    report: dict[str, Any] = summary(answers, "loss")
    commonest = (Counter(normalised(row["truth"]) for row in rows).most_common(1)[0][1] for rows in grouped.values())
    report["baselines"] = {"commonest_answer": {"exact_match": sum(commonest) / len(answers)}}
    report["groups"] = {name: summary(rows, f"loss_{name}") for name, rows in grouped.items()}
    return report | {"skipped": {cause: examples.faults[cause] for cause in ("cut_off", "unreadable")}}, answers
