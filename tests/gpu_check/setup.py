"""What every check starts from: a GPU or its stand-ins, and small models."""

import importlib.metadata
import platform
import sys
import traceback
import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch

import pretend_graphs
from gpu_check.__main__ import RESULT, ROOT
from nanovwm import WorldModel
from nanovwm.formats.tokenizer import byte_tokenizer
from nanovwm.formats.weights import write_json, write_tensors
from nanovwm.messages import brief
from nanovwm.models.dynamics import Dynamics
from nanovwm.models.llama import Llama, LlamaConfig
from recorded import CASES

DEMO = ROOT / "nanovwm/demo_model"
TINY = CASES / "v2/sliding"


class Target(NamedTuple):
    device: torch.device

    @property
    def is_real(self):
        return self.device.type == "cuda"

    @property
    def model(self):
        """The folder of a trained world model. The pretend GPU is slow, so it gets a tiny one."""
        return DEMO if self.is_real else TINY


def run(check, stand_ins):
    """Run one check, as the whole work of this process."""
    device = torch.device("cuda", 0)
    graphs = nullcontext()
    if stand_ins:
        import pretend_gpu

        device = pretend_gpu.install()
        graphs = pretend_graphs.installed()
    warnings.filterwarnings("error", ".*runs eagerly")  # falling back is a failure here
    torch.manual_seed(0)
    try:
        with graphs:
            for line in check(Target(device)):
                print(RESULT + line)
    except Exception as error:
        traceback.print_exc()
        print(f"{RESULT}{type(error).__name__}: {brief(error)}")
        sys.exit(1)


def machine(target):
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = None
    versions = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, Triton {triton}"
    yield f"Python {platform.python_version()}, torch {torch.__version__}, {versions}"
    if not target.is_real:
        yield "No GPU was used: these are the CPU stand-ins, whose times mean nothing"
        return
    fix = "`make gpu-check STAND_INS=1` runs the checks on a CPU."
    if not torch.backends.cuda.is_built():
        raise RuntimeError(f"no GPU: this torch was built without CUDA. Set PYTHON to one with a CUDA build. {fix}")
    if not torch.cuda.is_available():
        raise RuntimeError(f"no GPU: torch finds none. Check nvidia-smi and CUDA_VISIBLE_DEVICES. {fix}")
    gpu = torch.cuda.get_device_properties(target.device)
    yield f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"


def llama_sizes(vocab_size):
    """Two layers with grouped queries, whose weights are large enough that attention matters."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.125}
    return sizes | {"vocab_size": vocab_size, "num_attention_heads": 4, "num_key_value_heads": 2}


def random_world(target, dtype=torch.float32, reward=False, **metadata):
    """Return a world model with a random transformer and a horizon of 4. `metadata` changes how it decodes."""
    trained = WorldModel.from_pretrained(target.model, target.device)
    layout = trained.dynamics.layout
    dynamics = Dynamics(LlamaConfig(**llama_sizes(layout.vocab_size)), layout, trained.dynamics.action_size, reward)
    torch.nn.init.normal_(dynamics.action_linear.weight, std=0.125)
    dynamics.to(target.device, dtype).eval()
    return WorldModel(trained.tokenizer, dynamics, replace(trained.metadata, horizon=4, **{"overlap": 0} | metadata))


def write_llama(folder):
    """Write a random text model that reads bytes and never ends an answer."""
    folder.mkdir()
    tokenizer = byte_tokenizer(["<s>"])
    tokenizer.save(folder)
    sizes = llama_sizes(len(tokenizer))
    write_json(folder / "config.json", sizes | {"model_type": "llama"})
    write_tensors(Llama(LlamaConfig(**sizes)).state_dict(), folder / "model.safetensors")
    return folder


def random_frames(model, rows):
    """Return a context for each of `rows`."""
    return torch.rand(rows, model.context_frames, 3, model.resolution, model.resolution)


def graphs_of(model):
    """Return a world model's `GraphedForward`."""
    _, sampler = model.networks(thorough=True)
    return sampler.transformer.forward
