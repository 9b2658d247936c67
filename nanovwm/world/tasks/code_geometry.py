"""Tell the transformer which codes look alike. To it they are unrelated ids, but the tokenizer has their vectors."""

import torch
from torch import Tensor

from ...models.compressive_vq import CompressiveVQ
from ...models.dynamics import Dynamics, TokenLayout


@torch.no_grad()
def embed_codebooks(dynamics: Dynamics, tokenizer: CompressiveVQ) -> None:
    """Add a random projection of each code's codebook vector to its initial token embedding, in place.

    Codes that look alike then start with similar embeddings, which the transformer would otherwise have to learn.
    """
    embeddings = dynamics.llm.model.embed_tokens.weight  # [vocabulary, width]
    init_std = dynamics.llm.config.initializer_range
    first_id = 0
    for quantizer in (tokenizer.quantize, tokenizer.dynamics_quantize):  # the context's codes, then the future frames'
        codebook = quantizer.embedding.weight  # [codes, code size]
        centred = codebook - codebook.mean(dim=0)
        projection = torch.randn(codebook.shape[1], embeddings.shape[1])
        projected = centred @ projection  # [codes, width]
        projected = projected * init_std / projected.std().clamp(min=1e-9)

        rows = embeddings[first_id : first_id + len(codebook)]
        rows.mul_(0.5)  # keep the random initialisation too, at half its size
        rows.add_(projected)
        first_id += len(codebook)


@torch.no_grad()
def token_distances(tokenizer: CompressiveVQ, layout: TokenLayout) -> Tensor:
    """Return the distance [vocabulary, vocabulary] between each pair of tokens, for the code distance loss.

    Between two codes of future frames, it is the Euclidean distance of their codebook vectors, scaled to a mean of 1.
    Any other two different tokens are 1 apart.

    Cross-entropy treats every wrong code as equally wrong. A loss on the expected distance teaches the model to miss
    narrowly, so that an object in a sampled frame moves by a pixel and doesn't vanish. It also makes it overconfident.
    """
    codebook = tokenizer.dynamics_quantize.embedding.weight  # [codes, code size]
    code_distances = torch.cdist(codebook, codebook)  # [codes, codes]
    distances = 1 - torch.eye(layout.vocab_size, device=codebook.device)
    code_ids = layout.dynamics_ids  # the slice of the vocabulary that holds these codes
    distances[code_ids, code_ids] = code_distances / code_distances.mean().clamp(min=1e-9)
    return distances
