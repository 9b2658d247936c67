"""LPIPS (Zhang et al., 2018): the distance between two pictures' VGG-16 features, with learned channel weights.

The back bone is torchvision's, as timm mirrors it. The five heads are `vgg.pth`, in the authors' `lpips` package.
"""

import importlib.util
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.weights import assign, find_folder, read_tensors, sha256
from ..messages import InputError

BACK_BONE = "timm/vgg16.tv_in1k"
STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # width and convolutions; each ends in a tap
SHIFT, SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)


class LPIPS(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.taps: list[int] = []
        self.features, inputs = nn.Sequential(), 3  # numbered as in torchvision
        for width, depth in STAGES:
            if self.taps:
                self.features.append(nn.MaxPool2d(2))
            for _ in range(depth):
                self.features.append(nn.Conv2d(inputs, inputs := width, 3, padding=1)).append(nn.ReLU(inplace=True))
            self.taps.append(len(self.features))
        self.heads = nn.ParameterList(torch.zeros(1, width, 1, 1) for width, _ in STAGES)

    def embed(self, pixels: Tensor) -> list[Tensor]:
        """Of [B, 3, H, W] in 0..1: each tap's features, of unit length at every position."""
        x = (2 * pixels - 1 - pixels.new_tensor(SHIFT)[:, None, None]) / pixels.new_tensor(SCALE)[:, None, None]
        embedded = []
        for number, layer in enumerate(self.features, 1):
            x = layer(x)
            if number in self.taps:
                embedded.append(F.normalize(x.float(), dim=1, eps=1e-10))
        return embedded

    def distance(self, first: list[Tensor], second: list[Tensor]) -> Tensor:
        taps = zip(first, second, self.heads, strict=True)
        return torch.stack([((a - b).square() * head).sum(1).mean((1, 2)) for a, b, head in taps]).sum(0)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """[B] for pictures [B, 3, H, W] in 0..1."""
        return self.distance(self.embed(x), self.embed(y))


def find_heads(folder: Path) -> Path:
    package = importlib.util.find_spec("lpips")  # not imported, as it would want torchvision
    places = [folder] + ([Path(package.origin).parent / "weights/v0.1"] if package and package.origin else [])
    if heads := next((place / "vgg.pth" for place in places if (place / "vgg.pth").is_file()), None):
        return heads
    raise InputError("LPIPS needs its heads, vgg.pth: pip install --no-deps lpips")


def load_lpips(source: str | None) -> tuple[LPIPS, dict[str, str]]:
    """The frozen network and its files' hashes. `source` has the back bone's model.safetensors, and maybe vgg.pth."""
    heads = find_heads(Path(source or BACK_BONE).expanduser())  # first, or 528 MB might be downloaded in vain
    back_bone = find_folder(source or BACK_BONE, ["model.safetensors"]) / "model.safetensors"
    tensors = {name: tensor for name, tensor in read_tensors(back_bone).items() if name.startswith("features.")}
    try:
        stored = read_tensors(heads)
        tensors |= {f"heads.{i}": stored[f"lin{i}.model.1.weight"] for i in range(len(STAGES))}
    except (InputError, KeyError) as error:
        raise InputError(f"{heads} doesn't hold the heads of LPIPS. Take it from the lpips package.") from error
    with torch.device("meta"):
        network = LPIPS()
    assign(network, tensors, back_bone)
    return network.requires_grad_(False).eval(), {file.name: sha256(file) for file in (back_bone, heads)}
