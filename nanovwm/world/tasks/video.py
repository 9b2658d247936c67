"""`VideoTask`: what the tokenizer, dynamics and goal tasks share. Each trains on clips of episodes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...data.cameras import view_count
from ...data.episodes import evenly
from ...formats.pictures import as_floats, write_pictures
from ...messages import InputError, note
from ...models.compressive_vq import CompressiveVQConfig
from ...models.spaces import Metadata
from ...training.task import Task, check_inputs
from .. import files
from ..data.config import DataConfig
from ..data.dataset import Mixture
from ..data.lineage import Lineage

PREVIEW_CLIPS = 4
PREVIEW_FRAMES = 16


class OtherEpisodes(InputError):
    """A run can't resume, because its episodes aren't those that it began with."""

    has_new = True  # false if some were only removed


class VideoTask(Task):
    def load_data(
        self,
        data: DataConfig,
        tokenizer: CompressiveVQConfig,
        parents: Sequence[str | None],
        terminations: bool = False,
        states: bool = False,
    ) -> None:
        """Set `self.mixture` to the data sets at the tokenizer's frame size, split as they were earlier in the run.

        `parents` name the models that this one is made from, where there are any. Their split is kept too.
        With `terminations`, training clips may run past the step that ended the task. With `states`, all need those.
        """
        C = self.context = tokenizer.context_length
        if data.clip_frames <= C:
            raise InputError(f"data.clip_frames is {data.clip_frames}, which leaves no frame after {C} of context")
        if data.goal and C < 2:
            raise InputError("data.goal takes one of the context frames, so it needs a tokenizer that has two or more")
        cameras, name = max((view_count(part.camera), name) for name, (_, part) in data.parts().items())
        if tokenizer.keypoints and cameras != tokenizer.views:
            raise InputError(
                f"data.camera gives {name} {cameras} of its cameras, but the tokenizer's keypoints are for"
                f" {tokenizer.views}. For another number, train a new tokenizer, with that as its model.vq.views."
            )
        if "ancestors" not in self.history:  # a resumed run keeps those that it began with, whatever became of them
            records = [files.load_metadata(files.find(parent)) for parent in parents if parent]
            self.history["ancestors"] = Lineage.of(*records).recorded()
        self.mixture = Mixture(data, tokenizer.frame_size, C, terminations, self.history, states)
        self.read_ahead = any(dataset.on_demand for dataset in self.mixture.datasets)
        self.inputs |= self.mixture.hashes()
        self.history |= self.mixture.history()

    def before_save(self) -> None:
        self.mixture.note_decoded()

    def with_lineage(self, metadata: Metadata) -> Metadata:
        """Return `metadata` for an export, with all that the model and its ancestors have trained on so far."""
        return replace(metadata, **self.mixture.lineage().recorded())

    def preview(self, picture: Path) -> None:
        """Show a few clips of each data set, in which a wrong camera, a flip or too small a stride is plain to see."""
        rng = np.random.default_rng(0)
        clips_per_dataset = max(1, PREVIEW_CLIPS // len(self.mixture.datasets))
        clips = {}
        for dataset in self.mixture.datasets:
            indices = np.resize(evenly(len(dataset.train), clips_per_dataset), clips_per_dataset)  # too few repeat
            frames = [self.mixture.clip(dataset, index, rng, slice(PREVIEW_FRAMES)) for index in indices.tolist()]
            clips[dataset.name] = as_floats(torch.stack(frames))
        write_pictures(picture, clips, self.context)

    def check_resume(self, saved: dict[str, Any], checkpoint: Path) -> bool:
        """The run can go on with more episodes (`data.add_episodes`), but with no other change."""
        of_episodes = {name: fingerprint for name, fingerprint in self.inputs.items() if name.startswith("episodes")}
        others = {name: self.inputs[name] for name in self.inputs if name not in of_episodes}
        check_inputs(others, saved, checkpoint)
        if self.mixture.added_episodes:  # loading them has checked that all the old ones are there
            note(f"episodes added: {self.mixture.added_episodes:,}")
            return True
        advice = " To go on with added episodes, set data.add_episodes=true."
        if "splits" not in saved["history"]:
            advice = " It is too old for data.add_episodes, so to add some, start one with it as model.pretrained."
        try:
            check_inputs(of_episodes, saved, checkpoint, advice)
        except InputError as error:
            other = OtherEpisodes(error)
            other.has_new = not _episodes_in(self.history) <= _episodes_in(saved["history"])
            raise other from None
        return False


def _episodes_in(history: dict[str, Any]) -> set[str]:
    return {episode for split in history.get("splits", ()) for side in split.values() for episode in side}
