"""Score an LLM's or VLM's answers: cross-entropy loss, exact match, and precision, recall, F1 and IoU of label sets.

Shapes: R rows of conversation, T tokens, S tokens that carry loss (over all rows), V vocabulary.
"""

import string
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..messages import InputError, progress
from .chat import Conversation, Encoded
from .data.conversations import Batch, Examples
from .loading import Parts
from .model import BATCH_SIZE, Sampling, answer_all
from .network import to_model


def answer_losses(model: Any, batch: Batch, groups: Sequence[str]) -> dict[str, Tensor]:
    """Return the batch's mean loss per answer token, the same for each of `groups`, and its exact-match rate.

    This exact match is teacher-forced: a row matches if every answer token is the argmax, given the true tokens before.
    """
    R, T = batch.ids.shape
    logits = model(batch.ids, batch.media, batch.scored).float()  # [S, V]
    token_losses = F.cross_entropy(logits, batch.labels, reduction="none")  # [S]
    losses = {"loss": token_losses.sum() / max(len(token_losses), 1)}  # S is 0 if every row was skipped
    for number, name in enumerate(groups):
        in_group = batch.groups == number  # [S]
        losses[f"loss_{name}"] = (token_losses * in_group).sum() / in_group.sum().clamp(min=1)

    is_wrong = (logits.argmax(dim=1) != batch.labels).float()  # [S]
    row_of_token = batch.scored // T  # [S]
    # A row ends up as 1 if any of its tokens is wrong, and 0 if none is. A skipped row has no tokens, so it stays -1.
    row_is_wrong = token_losses.new_full([R], -1).scatter_reduce(0, row_of_token, is_wrong, "amax")  # [R]
    matched_rows = (row_is_wrong == 0).sum()
    scored_rows = (row_is_wrong >= 0).sum()
    losses["exact_match"] = matched_rows / scored_rows.clamp(min=1)
    losses["skipped_share"] = batch.skipped
    return losses


def normalised(text: str) -> str:
    """Return `text` without the differences that don't make an answer wrong: case, spacing and a final . or !."""
    words = text.casefold().split()
    return " ".join(words).rstrip(".!" + string.whitespace)


def label_set(text: str) -> set[str]:
    """Return the normalised labels of a comma-separated list."""
    labels = {normalised(label) for label in text.split(",")}
    labels.discard("")
    return labels


def overlap(pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
    """Return micro-averaged precision, recall, F1 and IoU over (answer, truth) pairs of comma-separated labels."""
    correct = 0
    predicted = 0
    actual = 0
    for answer, truth in pairs:
        answer_labels = label_set(answer)
        true_labels = label_set(truth)
        correct += len(answer_labels & true_labels)
        predicted += len(answer_labels)
        actual += len(true_labels)
    if correct == 0:  # which covers every case of a zero denominator
        return {"precision": 0.0, "recall": 0.0, "f1": 0.0, "iou": 0.0}
    return {
        "precision": correct / predicted,
        "recall": correct / actual,
        "f1": 2 * correct / (predicted + actual),
        "iou": correct / (predicted + actual - correct),
    }


@torch.inference_mode()
def score(
    parts: Parts, examples: Examples, sampling: Sampling, seed: int
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Return the report for metrics.json, and the lines for answers.jsonl.

    The loss covers all of a conversation's answers. Only its last answer is generated and compared with the truth.
    """
    model = parts.family.model
    totals: defaultdict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    answers: list[dict[str, Any]] = []
    for rows, locations in scoring_batches(examples):
        batch, batch_counts = examples.collate(rows)
        batch = to_model(batch, model)
        for name, mean in answer_losses(model, batch, examples.data.groups).items():
            totals[name] += mean.item() * batch_counts[name]
            counts[name] += batch_counts[name]

        generated = generate_last_answers(parts, rows, sampling, first_seed=seed + len(answers))
        for (conversation, _), location, answer in zip(rows, locations, generated, strict=True):
            last_turn = conversation.turns[-1]
            line = {
                "record": location,
                "group": conversation.group,
                "prompt": last_turn.question,
                "truth": last_turn.answer,
                "answer": answer,
            }
            answers.append(line)
    if not answers:
        raise InputError(f"all {len(examples)} records were skipped, so there is nothing to score")

    means = {name: total / counts[name] for name, total in totals.items() if counts[name]}
    return make_report(answers, means, examples), answers


def scoring_batches(examples: Examples) -> Iterator[tuple[list[tuple[Conversation, Encoded]], list[str]]]:
    """Yield batches of the conversations that aren't skipped, with the file and record that each came from.

    A record's conversations stay in one batch, so that their shared image is encoded once.
    """
    rows = []
    locations = []
    for index in progress(range(len(examples)), "scoring", "record"):
        location = examples.where(index)
        added = 0
        for conversation, encoded in examples.read(index, None):
            if conversation is not None:
                rows.append((up_to_last_trained_answer(conversation), encoded))
                locations.append(location)
                added += 1
        is_full = len(rows) + added > BATCH_SIZE  # another record like this one wouldn't fit
        is_last = index == len(examples) - 1
        if rows and (is_full or is_last):
            yield rows, locations
            rows = []
            locations = []


def up_to_last_trained_answer(conversation: Conversation) -> Conversation:
    """Drop any final turns whose answers have weight 0. They are no truth to compare a generated answer with."""
    end = len(conversation.turns)
    while end - 1 in conversation.untrained:
        end -= 1
    return conversation._replace(turns=conversation.turns[:end])


def generate_last_answers(
    parts: Parts, rows: Sequence[tuple[Conversation, Encoded]], sampling: Sampling, first_seed: int
) -> list[str]:
    """Return what the model answers in each conversation's last turn, given the true earlier turns."""
    prompts = []
    for conversation, _ in rows:
        *earlier_turns, last_turn = conversation.turns
        turns = [*earlier_turns, last_turn._replace(answer=None)]
        prompts.append(conversation._replace(turns=turns))
    if not sampling.max_tokens:
        # An answer far longer than the truth is wrong anyway, so don't wait for its end.
        longest_truth = max(sum(encoded.scored) for _, encoded in rows)
        sampling = replace(sampling, max_tokens=2 * longest_truth + 8)
    return answer_all(parts, prompts, sampling, seed=range(first_seed, first_seed + len(prompts)))


def make_report(answers: list[dict[str, Any]], means: dict[str, float], examples: Examples) -> dict[str, Any]:
    """Return the scores overall and by group, beside the baseline of always giving each group's commonest answer."""
    is_table = bool(examples.data.config.prompts)
    group_scores = {}
    baseline_matches = 0
    for name in examples.data.groups:
        group_answers = [line for line in answers if line["group"] == name]
        if group_answers:
            group_scores[name] = summarise(group_answers, means[f"loss_{name}"], is_table)
            truth_counts = Counter(normalised(line["truth"]) for line in group_answers)
            baseline_matches += max(truth_counts.values())

    report: dict[str, Any] = summarise(answers, means["loss"], is_table)
    report["baselines"] = {"commonest_answer": {"exact_match": baseline_matches / len(answers)}}
    report["groups"] = group_scores
    report["skipped"] = {"cut_off": 0, "unreadable": 0} | dict(examples.faults)
    return report


def summarise(answers: list[dict[str, Any]], loss: float, is_table: bool) -> dict[str, float]:
    """Return the scores of some generated answers. A table's answers are also scored as sets of labels."""
    pairs = [(line["answer"], line["truth"]) for line in answers]
    matches = sum(normalised(answer) == normalised(truth) for answer, truth in pairs)
    scores = {"answers": len(pairs), "loss": loss, "exact_match": matches / len(pairs)}
    if is_table:
        scores |= overlap(pairs)
    return scores
