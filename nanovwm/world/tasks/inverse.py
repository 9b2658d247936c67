"""An inverse dynamics loss for the tokenizer: recover each action from the change in the codes' vectors.

Pixels alone give a tokenizer no reason to spend much on the agent, which is often the smallest thing in view, or to
encode nearby positions alike. This loss gives it both. The head is linear on purpose: an action must then move the
vectors in a straight line wherever the agent is, and that is a rule that a small transformer learns quickly.
The head is dropped when the tokenizer is saved.

Shapes: B clips, C context frames, F consecutive future frames, N codes per future frame, d the size of a code's
vector, A the size of a normalised action.
"""

import math

from torch import Tensor, nn

from ...models.compressive_vq import CompressiveVQ, Reconstruction


class WithActionHead(nn.Module):
    def __init__(self, tokenizer: CompressiveVQ, action_inputs: int) -> None:
        super().__init__()
        config = tokenizer.config
        codes_per_frame = math.prod(config.future_grid)
        self.tokenizer = tokenizer
        self.head = nn.Linear(codes_per_frame * config.code_size, action_inputs)

    def forward(self, clip: Tensor) -> tuple[Reconstruction, Tensor]:
        """Return the reconstruction of `clip` [B, C + F, 3, H, W], and the actions [B, F - 1, A] between its frames."""
        out = self.tokenizer(clip)
        vectors = out.future.vectors.flatten(2)  # [B, F, N·d]
        return out, self.head(vectors.diff(dim=1))


def without_head(model: nn.Module) -> CompressiveVQ:
    tokenizer = model.tokenizer if isinstance(model, WithActionHead) else model
    assert isinstance(tokenizer, CompressiveVQ)
    return tokenizer
