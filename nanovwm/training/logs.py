"""metrics.jsonl, and the same figures and pictures in TensorBoard and wandb. Only the first rank logs."""

import contextlib
import json
import sys
import uuid
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..formats.weights import replacing
from ..messages import InputError, brief, import_extra


def check_extras(log_to: tuple[str, ...]) -> None:
    for name in log_to:
        import_extra(name, name, "train.log_to")


def peak_gigabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if sys.platform == "win32":
        return 0.0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def rewind(path: Path, step: int) -> None:
    """Drop the rows after `step`, which are about to be made again, and a row that a crash cut short."""
    rows = []
    for line in path.read_text().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            rows += [f"{line}\n"] * (json.loads(line)["step"] <= step)
    with replacing(path) as partial:
        partial.write_text("".join(rows))


class Logs:
    def __init__(self, out: Path, step: int, log_to: tuple[str, ...], recipe: dict[str, Any]) -> None:
        self.out = out
        self.board: Any = None
        self.wandb: Any = None
        rewind(out / "metrics.jsonl", step)
        if "tensorboard" in log_to:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(out / "tensorboard", purge_step=step + 1)
        if "wandb" in log_to:
            self.wandb = start_wandb(out, recipe)

    def write(self, step: int, values: dict[str, float], pictures: list[Path]) -> None:
        with (self.out / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step, **values}), file=file)
        if self.board is not None:
            for name, value in values.items():
                self.board.add_scalar(name, value, step)
            for number, picture in enumerate(pictures):
                self.board.file_writer.add_summary(image_summary(f"samples/{number}", picture), step)
        if self.wandb is not None:
            import wandb

            shown = {
                f"samples/{number}": wandb.Video(str(p), format="gif") if p.suffix == ".gif" else wandb.Image(str(p))
                for number, p in enumerate(pictures)
            }
            self.wandb.log({"step": step, **values, **shown})

    def close(self) -> None:
        if self.board is not None:
            self.board.close()
        if self.wandb is not None:
            self.wandb.finish()


def image_summary(tag: str, picture: Path) -> Any:
    """TensorBoard plays a GIF that it is given whole. torch's `add_video` would need moviepy to make one."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    with Image.open(picture) as opened:
        image = Summary.Image(width=opened.width, height=opened.height, encoded_image_string=picture.read_bytes())
    return Summary(value=[Summary.Value(tag=tag, image=image)])


def start_wandb(out: Path, recipe: dict[str, Any]) -> Any:
    """A resumed run goes on in the same wandb run. WANDB_PROJECT, WANDB_ENTITY and WANDB_MODE apply."""
    import wandb

    if not (saved := out / "wandb-id").exists():
        with replacing(saved) as partial:
            partial.write_text(uuid.uuid4().hex[:12])
    try:
        run = wandb.init(name=out.name, dir=out, id=saved.read_text().strip(), resume="allow", config=recipe)
    except wandb.Error as error:
        raise InputError(
            f"wandb didn't start: {brief(error)}. Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    run.define_metric("*", step_metric="step")  # wandb's own counter can't go back to a checkpoint
    return run
