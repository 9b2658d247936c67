"""What a model and its ancestors trained on and held out, so that no later run or score takes one for the other.

A model's ancestors are the model that it was fine-tuned from, the run of its tokenizer, and theirs in turn. Each run
adds its own episodes to their lists, and saves those in nanovwm.json. An episode is listed by the start of the hashes
that it shares with its copies and views, so it is known under any name, in any format and with other rewards. The
lists are sorted, and tell nothing of names, order or data sets.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from ...data.identity import Identity
from ...models.spaces import Metadata

DIGITS = 12  # 50,000 episodes take 1.3 MB, and a new one is then mistaken for one of them once in a billion times
# "new" is in neither list. It is "unknown" instead if the lists aren't complete.
Status = Literal["trained_on", "held_out", "new", "unknown"]


class Lineage(NamedTuple):
    trained_on: frozenset[str]
    held_out: frozenset[str]
    complete: bool  # false if an ancestor listed nothing that it trained on, as published and older models don't

    @classmethod
    def of(cls, *models: Metadata) -> "Lineage":
        """Return the lineage of all of these models together."""
        trained_on = []
        held_out = []
        for model in models:
            trained_on += model.trained_on.split()
            held_out += model.held_out.split()
            if not model.held_out:  # an older model has only its data sets' lists, and the oldest only fingerprints
                held_out += [key for info in model.datasets.values() for key in info.held_out_hashes or info.held_out]
        return cls(_short(trained_on), _short(held_out), all(model.lineage_complete for model in models))

    def after(self, trained_on: Iterable[Identity], held_out: Iterable[Identity], views: bool = True) -> "Lineage":
        """Return the lineage of a descendant that used these episodes. Without `views`, only their frames count."""
        keys = slice(None if views else 1)
        return self._replace(
            trained_on=self.trained_on | _short(key for episode in trained_on for key in episode.copies[keys]),
            held_out=self.held_out | _short(key for episode in held_out for key in episode.copies[keys]),
        )

    def recorded(self) -> dict[str, Any]:
        """Return it as fields of `Metadata`."""
        return {
            "lineage_complete": self.complete,
            "trained_on": " ".join(sorted(self.trained_on)),
            "held_out": " ".join(sorted(self.held_out - self.trained_on)),
        }

    def status(self, episode: Identity) -> Status:
        """Return what an episode is to the model. Training by any run outweighs being held out by another."""
        keys = _short([*episode.copies, episode.content, episode.fingerprint])
        if not self.trained_on.isdisjoint(keys):
            return "trained_on"
        if not episode.content or not self.held_out.isdisjoint(keys):  # generated episodes to score are made apart
            return "held_out"
        return "new" if self.complete else "unknown"


NO_ANCESTORS = Lineage(frozenset(), frozenset(), complete=True)


def _short(hashes: Iterable[str]) -> frozenset[str]:
    return frozenset(text[:DIGITS] for text in hashes)


def doubts(model: Metadata, scored: Sequence[Identity]) -> list[str]:
    """Return sentences on what can't be known of whether a model was trained on the episodes `scored`."""
    if model.lineage_complete or not any(episode.content for episode in scored):
        return []
    if model.trained_on:
        sentences = ["A model that this one was made from doesn't list what it trained on, which may include these."]
    else:
        sentences = [
            "This model doesn't list what it trained on. It, or one that it was made from, may have seen these."
        ]

    held_out = Counter(key for info in model.datasets.values() if not info.held_out_hashes for key in info.held_out)
    found = Counter(episode.fingerprint for episode in scored)
    alike = sum(found[key] for key, count in held_out.items() if found[key] > count)
    if alike:
        sentences.append(
            f"It knows its held-out episodes only by their end frames and actions. {alike} episodes that count as held"
            " out are alike in those, so some may have been trained on."
        )
    return sentences
