"""Score the termination head: how well a rollout tells the step that ends the task from the steps that don't.

An ending is an episode's last step, so only one clip of an episode holds it, and random clips hold few. The last clip
of each episode that ended is therefore rolled out too. That makes endings more common than they are, so every score
here is one that doesn't depend on how common they are.

Shapes: B clips, F future frames.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from ... import ranks
from ...data.episodes import at_random
from ..data.clips import Clips
from ..model import ENDING_THRESHOLD, WorldModel
from .report import batches_of, in_batches
from .scores import ClipScores, Networks, Protocol, Scorer


def _clips_that_end(clips: Clips, most: int) -> list[int]:
    """Return up to `most` clips that hold their episode's ending."""
    last_clips = np.unique(clips.offsets[clips.offsets > 0]) - 1
    ends = (clips.endings(last_clips.tolist()) == 1).any(dim=1)
    ending_clips = last_clips[ends.numpy()]
    return ending_clips[at_random(len(ending_clips), most)].tolist()


def summarise(at_endings: np.ndarray, elsewhere: np.ndarray) -> dict[str, Any]:
    """Return the scores, from the predicted probabilities at the true endings and at the other steps."""
    scores: dict[str, Any] = {"endings": len(at_endings), "other_steps": len(elsewhere)}
    scores |= dict.fromkeys(["recall", "false_positive_rate", "auc"])  # None where there is nothing to count
    if len(at_endings):
        scores["recall"] = float(np.mean(at_endings > ENDING_THRESHOLD))
    if len(elsewhere):
        scores["false_positive_rate"] = float(np.mean(elsewhere > ENDING_THRESHOLD))
    if len(at_endings) and len(elsewhere):
        # The area under the ROC curve is the chance that an ending outranks another step. A tie counts half.
        wins = scipy.stats.mannwhitneyu(at_endings.astype(float), elsewhere, method="asymptotic").statistic
        scores["auc"] = float(wins / (len(at_endings) * len(elsewhere)))
    return scores


def evaluate_endings(
    model: WorldModel, clips: Clips, indices: Sequence[int], protocol: Protocol, batch_size: int | None = None
) -> dict[str, Any]:
    """Return the scores of one rollout of each of the clips `indices`, and of up to as many clips that end.

    Every rank must call this. They share the work, and each gets the whole result.
    """
    chosen = sorted({*indices, *_clips_that_end(clips, len(indices))})
    scorer = Scorer(model, clips, chosen, replace(protocol, samples=1), Networks())

    def predict(rows: list[int]) -> ClipScores:
        clip = clips.pixels([chosen[row] for row in rows])
        rollout = scorer.one_pass("model", rows, clip, first_sample=0, decode=False)
        assert rollout.terminated is not None
        return {("model", "terminated"): rollout.terminated[:, 0].cpu().numpy()}

    batches = batches_of(scorer, batch_size, ranks.world_size())
    probs = in_batches(predict, batches, "predicting endings", on_all_ranks=True)["model", "terminated"]  # [B, F]
    labels = clips.endings(chosen)[:, model.context_frames - 1 :].numpy()  # [B, F]: 1, 0, or NaN where unknown
    return summarise(probs[labels == 1], probs[labels == 0])
