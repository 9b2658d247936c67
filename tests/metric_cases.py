"""Pictures and LPIPS weights made by a rule. As a script, this records what piqa and lpips say of them.

Both import torchvision, so run it in an environment of its own: pip install torchvision piqa lpips safetensors
"""

import json
from importlib.metadata import version

import numpy as np
import torch
from safetensors.torch import save_file

from recorded import CASES, weight

RECORD = CASES / "metrics.json"
CONVOLUTIONS = {0: 64, 2: 64, 5: 128, 7: 128, 10: 256, 12: 256, 14: 256} | dict.fromkeys((17, 19, 21, 24, 26, 28), 512)


def pictures():
    """Truths [4, 3, 32, 48] in 0..1, and guesses from equal to far off."""
    rng = np.random.RandomState(0)
    truth = np.kron(rng.rand(4, 3, 8, 12), np.ones((4, 4)))
    guess = truth + np.array([0, 0.02, 0.1, 0.5])[:, None, None, None] * rng.randn(*truth.shape)
    return torch.tensor(truth).float(), torch.tensor(guess).float().clamp(0, 1)


def lpips_weights():
    back_bone, inputs = {}, 3
    for number, width in CONVOLUTIONS.items():
        for name, shape in (
            (f"features.{number}.weight", (width, inputs, 3, 3)),
            (f"features.{number}.bias", (width,)),
        ):
            back_bone[name] = torch.from_numpy(weight(name, shape)) * 1.4
        inputs = width
    widths = {f"lin{i}.model.1.weight": width for i, width in enumerate((64, 128, 256, 512, 512))}
    return back_bone, {name: torch.from_numpy(weight(name, (1, w, 1, 1))).abs() * 10 for name, w in widths.items()}


def write_lpips(folder):
    back_bone, heads = lpips_weights()
    save_file(back_bone | {"head.fc.bias": torch.zeros(3)}, folder / "model.safetensors")
    torch.save(heads, folder / "vgg.pth")
    return folder


if __name__ == "__main__":
    import lpips
    import piqa

    (truth, guess), (back_bone, heads) = pictures(), lpips_weights()
    oracle = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    for name, parameter in oracle.named_parameters():  # it calls features.17 net.slice4.17
        parameter.data = heads[name] if name in heads else back_bone[f"features.{name.split('.', 2)[2]}"]
    scores = {
        "psnr": piqa.PSNR(reduction="none")(guess, truth),
        "ssim": piqa.SSIM(reduction="none")(guess, truth),
        "lpips": oracle(guess, truth, normalize=True).flatten(),
    }
    versions = {package: version(package) for package in ("piqa", "lpips", "torch")}
    RECORD.write_text(json.dumps({k: v.tolist() for k, v in scores.items()} | {"versions": versions}, indent=1) + "\n")
