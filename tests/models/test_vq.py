import diffusers
import pytest
import torch
from torch.testing import assert_close

from nanovwm.models.vq import VectorQuantizer, VQConfig, VQModel


@pytest.mark.parametrize("attention", [False, True])
@torch.no_grad()
def test_matches_diffusers(attention):
    theirs = diffusers.VQModel(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[8, 16, 16],
        latent_channels=6,
        vq_embed_dim=4,
        num_vq_embeddings=32,
        norm_num_groups=4,
        mid_block_add_attention=attention,
    ).eval()
    theirs.quantize.embedding.weight.normal_(std=0.3)
    ours, pixels = VQModel(VQConfig.from_dict(dict(theirs.config))), torch.rand(2, 3, 16, 24)
    ours.load_state_dict(theirs.state_dict())
    quantized, (_, _, (_, _, codes)) = ours.encode(pixels), theirs.quantize(theirs.encode(pixels).latents)
    assert torch.equal(quantized.codes.flatten(), codes.flatten()) and len(codes.unique()) > 3
    assert_close(ours.decode(quantized.vectors), theirs(pixels).sample, atol=1e-4, rtol=0)


def test_gradients_pass_straight_through_and_reach_the_codebook():
    quantizer, latents = VectorQuantizer(5, 3), torch.randn(20, 3, requires_grad=True)
    out = quantizer(latents)
    assert torch.equal(out.codes, torch.cdist(latents, quantizer.embedding.weight).argmin(1))
    (out.vectors.sum() + out.loss).backward()
    pull = 2 * (latents - out.vectors).detach() / latents.numel()
    assert_close(latents.grad, 1 + pull)
    assert_close(quantizer.embedding.weight.grad, torch.zeros(5, 3).index_add(0, out.codes, -pull))


def test_revival_moves_only_dead_codes_and_to_where_the_error_is():
    quantizer = VectorQuantizer(4, 2)
    before = quantizer.embedding.weight.detach().clone()
    latents = torch.cat([before[:1].expand(500, 2), torch.tensor([[40.0, 40], [-40, 40]])])
    quantizer.revive(torch.tensor([False, True, False, True]), latents, torch.Generator().manual_seed(0))
    assert torch.equal(quantizer.embedding.weight[::2], before[::2])
    assert sorted(quantizer.embedding.weight[1::2].tolist()) == [[-40, 40], [40, 40]]
