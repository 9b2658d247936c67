"""The int8 layers, against torch's float32 ones."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nanovwm.fast.int8 import (
    FBGEMMProduct,
    Int8Conv,
    Int8Linear,
    Int8Upsample,
    OneDNNProduct,
    input_bits,
    quantized_weight,
)
from tiny_runs import ROOT

pytestmark = pytest.mark.skipif(input_bits() == 0, reason="torch has no int8 kernels for this processor")


def error(got, want):
    return float((got - want).norm() / want.norm())


def layers(bits):
    """Each int8 layer, the float32 function that it stands for, and a batch of inputs."""
    torch.manual_seed(0)
    weight = torch.randn(37, 96)
    conv = nn.Conv2d(12, 20, 3, padding=1).requires_grad_(False)
    upsample = nn.ConvTranspose2d(12, 8, 4, stride=2, padding=1).requires_grad_(False)
    return [
        (Int8Linear(weight, bits), lambda x: F.linear(x, weight), torch.randn(3, 5, 96)),
        (Int8Conv(conv.weight, conv.bias, bits), conv, F.silu(torch.randn(3, 12, 5, 7))),
        (Int8Upsample(upsample, bits), upsample, torch.randn(3, 12, 5, 7)),
    ]


@pytest.mark.parametrize("bits", sorted({7, input_bits()}))
def test_layers_are_close_to_float32_for_inputs_of_any_size_or_sign(bits):
    for layer, reference, x in layers(bits):
        for inputs in (x, 1e-6 * x, 1e6 * x, x.abs() + 1, -x.abs() - 1):
            assert error(layer(inputs), reference(inputs)) < 0.025
        torch.testing.assert_close(layer(0 * x), reference(0 * x))


@pytest.mark.parametrize("product", [OneDNNProduct, FBGEMMProduct])
@pytest.mark.parametrize("shape", [(1,), (1, 1), (3, 5), (300,)])
def test_both_kernels_multiply_the_rounded_integers(product, shape):
    torch.manual_seed(0)
    integers, scales = quantized_weight(torch.randn(37, 96))
    levels = torch.randint(-63, 64, (*shape, 96)).double()
    largest = torch.rand(*shape, 1) + 0.5
    x = (levels + 0.8 * (torch.rand(levels.shape) - 0.5)).clamp(-63, 63) / 63 * largest
    want = levels / 63 @ (integers * scales[:, None]).double().T
    torch.testing.assert_close(product(integers, scales, 7)(x.float(), largest), want.float(), atol=1e-4, rtol=1e-5)


def test_a_row_is_the_same_whatever_the_other_rows_hold():
    for layer, _, x in layers(input_bits()):
        other = torch.cat([x[:1], 1000 * x[1:2], x[2:] * torch.nan])
        assert torch.equal(layer(other)[0], layer(x)[0])
        assert layer(other)[2].isnan().all()


def test_an_outlier_channel_costs_far_less_than_with_plain_rounding():
    torch.manual_seed(0)
    weight = torch.randn(64, 256)
    weight[:, 3] = 0
    x = torch.randn(32, 256)
    x[:, 3] = 100
    step = 100 / (2 ** (input_bits() - 1) - 1)
    plain = F.linear((x / step).round() * step, weight)
    want = F.linear(x, weight)
    assert error(Int8Linear(weight, input_bits())(x), want) < error(plain, want) / 3


@pytest.mark.slow
def test_without_vnni_eight_bits_saturate_and_seven_are_chosen():
    check = "from nanovwm.fast.int8 import *; assert not kernels_work(8) and input_bits() == 7"
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", check], env=environment, cwd=ROOT, check=True)
