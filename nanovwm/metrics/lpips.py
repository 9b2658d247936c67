"""LPIPS (Zhang et al., 2018), a perceptual distance between two images, used as a metric and as a loss.

It compares VGG-16 features at five depths, with a learned weight per channel. The backbone is torchvision's VGG-16, as
timm mirrors it. The channel weights, called heads, are `vgg.pth` in the authors' `lpips` package.

Shapes: B images, C channels, H height, W width.
"""

import importlib.util
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.weights import assign, find_folder, read_tensors, sha256
from ..messages import InputError

BACK_BONE = "timm/vgg16.tv_in1k"
STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # VGG-16: each stage's channels and its convolutions
# ImageNet's mean and standard deviation per channel, for pixels in -1..1.
SHIFT = (-0.030, -0.088, -0.188)
SCALE = (0.458, 0.448, 0.450)


class LPIPS(nn.Module):
    """The VGG-16 backbone and the five heads. `load_lpips` gives it the published weights."""

    def __init__(self) -> None:
        super().__init__()
        self.taps: list[int] = []  # features are taken after this many layers, at the end of each stage
        self.features = nn.Sequential()  # numbered as in torchvision
        in_channels = 3
        for stage, (channels, depth) in enumerate(STAGES):
            if stage > 0:
                self.features.append(nn.MaxPool2d(2))
            for _ in range(depth):
                self.features.append(nn.Conv2d(in_channels, channels, 3, padding=1))
                self.features.append(nn.ReLU(inplace=True))
                in_channels = channels
            self.taps.append(len(self.features))
        self.heads = nn.ParameterList(torch.zeros(1, channels, 1, 1) for channels, _ in STAGES)

    def embed(self, pixels: Tensor) -> list[Tensor]:
        """Return each stage's features of `pixels` [B, 3, H, W] in 0..1, scaled to unit length at every position."""
        shift = pixels.new_tensor(SHIFT)[:, None, None]
        scale = pixels.new_tensor(SCALE)[:, None, None]
        x = (2 * pixels - 1 - shift) / scale
        features = []
        for layers_run, layer in enumerate(self.features, 1):
            x = layer(x)
            if layers_run in self.taps:
                features.append(F.normalize(x.float(), dim=1, eps=1e-10))
        return features

    def distance(self, first: list[Tensor], second: list[Tensor]) -> Tensor:
        """Return the distances [B] between two results of `embed`."""
        stage_distances = []
        for first_features, second_features, head in zip(first, second, self.heads, strict=True):
            weighted = (first_features - second_features).square() * head  # [B, C, H, W], at this stage's size
            stage_distances.append(weighted.sum(dim=1).mean(dim=(1, 2)))
        return torch.stack(stage_distances).sum(dim=0)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the distances [B] between images [B, 3, H, W] in 0..1."""
        return self.distance(self.embed(x), self.embed(y))


def find_heads(folder: Path) -> Path:
    """Return the path of vgg.pth: in `folder`, or else in the installed `lpips` package."""
    candidates = [folder / "vgg.pth"]
    package = importlib.util.find_spec("lpips")  # found without importing it, which would need torchvision
    if package and package.origin:
        candidates.append(Path(package.origin).parent / "weights/v0.1/vgg.pth")
    for path in candidates:
        if path.is_file():
            return path
    raise InputError("LPIPS needs its heads, vgg.pth: pip install --no-deps lpips")


def load_lpips(source: str | None) -> tuple[LPIPS, dict[str, str]]:
    """Return the frozen network, and the SHA-256 of its files by name.

    `source` is a folder or a Hub id with the backbone's model.safetensors. A folder may hold vgg.pth too.
    """
    source = source or BACK_BONE
    heads_file = find_heads(Path(source).expanduser())  # first, or 528 MB might be downloaded in vain
    backbone_file = find_folder(source, ["model.safetensors"]) / "model.safetensors"
    vgg = read_tensors(backbone_file)
    tensors = {name: tensor for name, tensor in vgg.items() if name.startswith("features.")}  # not the classifier
    try:
        heads = read_tensors(heads_file)
        for stage in range(len(STAGES)):
            tensors[f"heads.{stage}"] = heads[f"lin{stage}.model.1.weight"]
    except (InputError, KeyError) as error:
        raise InputError(f"{heads_file} doesn't hold the heads of LPIPS. Take it from the lpips package.") from error

    with torch.device("meta"):
        network = LPIPS()
    assign(network, tensors, backbone_file)
    hashes = {file.name: sha256(file) for file in (backbone_file, heads_file)}
    return network.requires_grad_(False).eval(), hashes
