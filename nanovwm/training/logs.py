"""Log metrics to metrics.jsonl, and metrics and sample images to TensorBoard and wandb. Only rank 0 logs."""

import json
import sys
import uuid
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..formats.atomic import replacing
from ..messages import InputError, brief, import_extra


def check_extras(log_to: tuple[str, ...]) -> None:
    """Raise an error that gives the install command, if a logger in `log_to` is not installed."""
    for name in log_to:
        import_extra(name, name, "train.log_to")


def peak_gigabytes(device: torch.device) -> float:
    """Return this process's peak memory in GB: that of the GPU if it uses one, or else its peak resident set."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if sys.platform == "win32":  # it has no `resource` module
        return 0.0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return peak * bytes_per_unit / 1e9


def rewind(path: Path, step: int) -> None:
    """Cut the JSON Lines file `path` back to `step`, since a resumed run will log the later steps again."""
    lines = []
    if path.exists():
        lines = path.read_text().splitlines()
    kept = []
    for line in lines:
        try:
            row = json.loads(line)
        except ValueError:  # a crash cut this row short
            continue
        if row["step"] <= step:
            kept.append(f"{line}\n")
    with replacing(path) as partial:
        partial.write_text("".join(kept))


class Logs:
    """The logs of the run folder `out`. Only rank 0 opens them and writes."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.board: Any = None  # TensorBoard's writer
        self.wandb: Any = None  # the wandb run

    def open(self, step: int, log_to: tuple[str, ...], recipe: dict[str, Any]) -> None:
        """Begin logging after `step`, and drop any later rows."""
        rewind(self.out / "metrics.jsonl", step)
        if "tensorboard" in log_to:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(self.out / "tensorboard", purge_step=step + 1)
        if "wandb" in log_to:
            self.wandb = start_wandb(self.out, recipe)

    def write(self, step: int, values: dict[str, float], pictures: list[Path]) -> None:
        """Log one row of metrics, and the image files `pictures`."""
        with (self.out / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step, **values}), file=file)

        if self.board is not None:
            for name, value in values.items():
                self.board.add_scalar(name, value, step)
            for number, path in enumerate(pictures):
                summary = image_summary(f"samples/{number}", path)
                self.board.file_writer.add_summary(summary, step)

        if self.wandb is not None:
            media = {f"samples/{number}": wandb_media(path) for number, path in enumerate(pictures)}
            self.wandb.log({"step": step, **values, **media})

    def has_row(self, step: int) -> bool:
        lines = (self.out / "metrics.jsonl").read_text().splitlines()
        return any(json.loads(line)["step"] == step for line in lines)

    def close(self) -> None:
        if self.board is not None:
            self.board.close()
        if self.wandb is not None:
            self.wandb.finish()


def image_summary(tag: str, picture: Path) -> Any:
    """Return a TensorBoard summary that holds the image file as it is.

    TensorBoard plays a GIF that it is given this way. torch's `add_video` would need moviepy to make one.
    """
    from tensorboard.compat.proto.summary_pb2 import Summary

    with Image.open(picture) as opened:
        image = Summary.Image(width=opened.width, height=opened.height, encoded_image_string=picture.read_bytes())
    return Summary(value=[Summary.Value(tag=tag, image=image)])


def wandb_media(path: Path) -> Any:
    import wandb

    if path.suffix == ".gif":
        return wandb.Video(str(path), format="gif")
    return wandb.Image(str(path))


def start_wandb(out: Path, recipe: dict[str, Any]) -> Any:
    """Return the wandb run of the run folder `out`. WANDB_PROJECT, WANDB_ENTITY and WANDB_MODE apply.

    Its id is kept in the folder, so that a resumed run continues the same wandb run.
    """
    import wandb

    id_file = out / "wandb-id"
    if not id_file.exists():
        with replacing(id_file) as partial:
            partial.write_text(uuid.uuid4().hex[:12])
    run_id = id_file.read_text().strip()
    try:
        run = wandb.init(name=out.name, dir=out, id=run_id, resume="allow", config=recipe)
    except wandb.Error as error:
        message = f"wandb didn't start: {brief(error)}. Run `wandb login`, or set WANDB_MODE=offline."
        raise InputError(message) from error
    run.define_metric("*", step_metric="step")  # plot against our step: wandb's own can't go back to a checkpoint
    return run
