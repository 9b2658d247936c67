"""The package as others get it: its imports point one way, its files can be copied, and it works once installed."""

import ast
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import field_cases
import nanovwm
from tiny_amused import tiny_pipeline
from tiny_runs import DYNAMICS, ROOT, TOKENIZER

PACKAGE = ROOT / "nanovwm"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXAMPLES = dict(re.findall(r"### (\S+)\n.*?```python\n(.*?)```", (ROOT / "docs/vendoring.md").read_text(), re.DOTALL))
REQUIRED = {"torch", "numpy", "safetensors", "sentencepiece", "PIL", "imageio", "scipy", "tqdm"}
REQUIRED |= {"jinja2"}  # by torch
ORACLES = {"transformers", "accelerate", "diffusers", "peft", "tokenizers"}
# A file may import from its own folder, and from the layers before its own. Folders of one layer are strangers.
LAYERS = [
    "models",
    "messages",
    "arguments cores devices ranks",
    "formats",
    "data metrics training fast",
    "world image text",
    "api",
    "cli",
    "__init__ __main__",
]
WORLD_LAYERS = [
    "__init__ files checks",
    "data saving",
    "model",
    "control metrics",
    "cli tasks",
]
TEXT_MODELS = {  # none is imported until a model of its type is asked for
    "Otter": "otter mpt",
    "IDEFICS": "idefics",
    "Fuyu": "fuyu",
    "SmolVLM": "smolvlm",
    "Florence-2": "florence bart davit",
}
FILES = {".".join(file.relative_to(PACKAGE).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}


def imports(name, source, skip_lazy=False):
    """What the module `name`, such as models.llama, imports: our modules named likewise, and other packages."""
    package = ".".join(["nanovwm", *name.split(".")[:-1]])
    waiting, ours, others = [ast.parse(source)], set(), set()
    while waiting:
        node, targets = waiting.pop(), []
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING" and skip_lazy:
            waiting += node.orelse
        elif not (skip_lazy and isinstance(node, ast.FunctionDef)):
            waiting += ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            targets = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            targets = [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            literals = [argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant)]
            targets = [importlib.util.resolve_name(literal, package) for literal in literals]
        for target in targets:
            top, _, inner = target.partition(".")
            if top != "nanovwm":
                others.add(top)
                continue
            while inner and inner not in FILES and f"{inner}.__init__" not in FILES:
                inner = inner.rpartition(".")[0]  # a name inside a module
            ours.add(inner or "__init__")
    return ours, others - sys.stdlib_module_names


def points_down(importer, imported, layers):
    depth = {folder: number for number, layer in enumerate(layers) for folder in layer.split()}
    importer, imported = importer.partition(".")[0], imported.partition(".")[0]
    return importer == imported or depth[imported] < depth[importer]


def wrong_imports(name, source):
    ours, others = imports(name, source)
    wrong = {other for other in ours if not points_down(name, other, LAYERS)} | (others & ORACLES)
    if name.startswith("world."):
        inside = {other for other in ours if other.startswith("world.")}
        wrong |= {other for other in inside if not points_down(name[6:], other[6:], WORLD_LAYERS)}
    if name in ("training.loop", "training.trainer"):
        wrong |= {other for other in ours if other.startswith("models")}
    allowed = {"torch", "numpy", "safetensors"} if name.startswith("models.") else REQUIRED
    return wrong | (imports(name, source, skip_lazy=True)[1] - allowed)


def test_every_import_points_one_way_and_needs_only_the_required_packages():
    found = {name: wrong_imports(name, file.read_text()) for name, file in FILES.items()}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize(
    ("name", "source", "wrong"),
    [
        ("world.model", "def f():\n    from ..text import model", "text.model"),
        ("world.model", "import nanovwm.image.uvit", "image.uvit"),
        ("text.task", "class A:\n    def f(self):\n        from nanovwm.world.model import WorldModel", "world.model"),
        ("image.sample", "importlib.import_module('nanovwm.text.model')", "text.model"),
        ("data.find", "from nanovwm import WorldModel", "__init__"),
        ("data.find", "from ..training import loop", "training.loop"),
        ("world.checks", "from .model import WorldModel", "world.model"),
        ("world.metrics.report", "from ..control.env import WorldEnv", "world.control.env"),
        ("training.loop", "from ..models.llama import Llama", "models.llama"),
        ("formats.hub", "def f():\n    import transformers", "transformers"),
        ("data.find", "try:\n    import h5py\nexcept ImportError:\n    pass", "h5py"),
    ],
)
def test_the_check_on_imports_finds(name, source, wrong):
    assert wrong_imports(name, source) == {wrong}


def test_no_text_model_needs_anothers_files():
    needs = {name: imports(name, file.read_text(), skip_lazy=True)[0] for name, file in FILES.items()}
    for names in TEXT_MODELS.values():
        own = {f"text.families.{name}" for name in names.split()}
        assert own <= needs.keys()
        assert [name for name in needs.keys() - own if needs[name] & own] == []


def test_no_class_of_the_world_model_reaches_into_anothers_private_names():
    owners = {"self", "child", "torch"}  # a fork is a State too
    private = re.compile("_(?!replace|asdict|fields|version|modules|parameters)[a-z]")  # of NamedTuple and of torch
    for file in (PACKAGE / "world").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and private.match(node.attr):
                assert ast.unparse(node.value) in owners, f"{file}:{node.lineno}"


def test_a_world_model_trains_is_scored_and_rolls_out_with_the_other_families_deleted():
    shutil.copytree(PACKAGE, "nanovwm", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.rmtree("nanovwm/image")
    shutil.rmtree("nanovwm/text")
    commands = [
        ["train", *TOKENIZER, "train.steps=2"],
        ["train", *DYNAMICS, "train.steps=2"],
        ["eval", "--model", "runs/demo", "--data", "pushing", "--examples", "2", "--lpips", "off", "--fvd", "off"],
        ["sample", "--model", "runs/demo"],
    ]
    code = f"""
import os, nanovwm.cli.main
assert nanovwm.__file__ == os.path.abspath("nanovwm/__init__.py")
for words in {commands}: assert nanovwm.cli.main.main(argv=words) == 0
from nanovwm import WorldEnv, plan
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert json.loads(Path("runs/eval/metrics.json").read_text())["psnr"] > 0
    assert Path("rollout.gif").exists()


def test_the_public_names():
    functions = ["collect", "plan", "read_episode", "read_episodes", "train", "write_episode"]
    assert sorted(nanovwm.__all__) == ["ImageModel", "TextModel", "WorldModel", *functions]
    assert all(getattr(nanovwm, name).__name__ == name for name in (*nanovwm.__all__, "WorldEnv", "WorldVectorEnv"))


def test_single_files_run_alone(case_folder):
    assert list(EXAMPLES) == ["llama.py", "vq.py", "clip.py", "lora.py", "maskgit.py"]
    Path("ivideogpt").symlink_to(case_folder("ivideogpt-tiny-action-free"))
    tiny_pipeline(False).save_pretrained("amused")
    for name in EXAMPLES:
        shutil.copy(PACKAGE / "models" / name, name)
    code = "import sys, torch; sys.modules['nanovwm'] = None\n"
    code += f"for example in {list(EXAMPLES.values())}: torch.manual_seed(0); exec(example, {{}})"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_networks_need_no_other_file_and_the_core_needs_no_leaf():
    def needs(names):
        return set().union(*(imports(name, FILES[name].read_text(), skip_lazy=True)[0] for name in names))

    networks = {f"models.{name}" for name in ("vq", "compressive_vq", "llama", "dynamics")}
    core = networks | {f"models.{name}" for name in ("simulator", "state", "windows", "context", "spaces")}
    assert needs(networks) <= networks and needs(core) <= core


def with_required_only(folder):
    """A new environment, with links to the required packages and to theirs. Returns its bin/."""
    venv.create(folder, symlinks=True)
    site, waiting, seen = (
        Path(sysconfig.get_path("purelib", vars={"base": folder})),
        list(PROJECT["dependencies"]),
        set(),
    )
    while waiting:
        wanted = Requirement(waiting.pop())
        if wanted.name not in seen and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            seen.add(wanted.name)
            found = importlib.metadata.distribution(wanted.name)
            assert wanted.specifier.contains(found.version, prereleases=True)
            waiting += found.requires or []
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_works_installed_with_only_the_required_packages(source, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {"CUDA_VISIBLE_DEVICES": ""}

    def call(*words, status=0):
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=environment, timeout=600)
        assert done.returncode == status, done.stderr[-3000:]
        return done.stdout + done.stderr

    shutil.copytree(PACKAGE, "source/nanovwm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    scripts, pip, plain = (
        with_required_only(tmp_path / "env"),
        [sys.executable, "-m", "pip"],
        ["--no-build-isolation", "--no-deps"],
    )
    if source == "wheel":
        call(*pip, "wheel", *plain, "./source")
        target = next(Path().glob("nanovwm-*.whl"))
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m source"):
            call("git", "-C", "source", *words.split())
        target = f"git+{(tmp_path / 'source').as_uri()}"
    call(*pip, "--python", scripts / "python", "install", *plain, target)
    shutil.rmtree("source")

    command, python = scripts / "nanovwm", scripts / "python"
    assert "demo-tokenizer" in call(command, "train", "--help")
    model = "nanovwm/demo_model"
    if source == "git":
        call(command, "train", *TOKENIZER, "train.steps=2")
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nproc_per_node=2",
            "--rdzv_backend=c10d",
            "--rdzv_endpoint=127.0.0.1:0",
        ]
        call(python, *torchrun, "--local_addr=127.0.0.1", "-m", "nanovwm", "train", *DYNAMICS, "train.steps=2")
        model = "runs/demo"
    assert "No LPIPS" in call(command, "eval", "--model", model, "--data", "pushing", "--examples", 2)
    call(command, "sample")
    assert Path("rollout.gif").exists() and Path("runs/eval/report.html").exists()

    Path("a.lance/_versions").mkdir(parents=True)
    for name in ("a.hdf5", "a.mp4", "a.parquet", "a.yaml", "a.lance/_versions/1.manifest"):
        Path(name).touch()
    for name in ("rlds", "umi_zarr_zip"):
        field_cases.write(name, Path())
    needs = {
        "sample --model owner/name": "huggingface_hub",
        "sample --out b.mp4": "imageio-ffmpeg",
        "sample --input a.mp4": "imageio-ffmpeg",
        "sample --input a.hdf5": "h5py",
        "sample --input rlds": "protobuf",
        "sample --input umi_zarr_zip": "zarr",
        "sample --input a.lance": "pylance",
        "train --config shots data.path=a.parquet": "pyarrow",
        "train --config otter data.path=a.yaml": "PyYAML",
        "train --config shots train.log_to=wandb": "wandb",
        "train --config shots train.log_to=tensorboard": "tensorboard",
        "train --config shots train.optimizer=adamw8bit": "bitsandbytes",
    }
    code = f"from nanovwm.cli.main import main\nfor words in {list(needs)}: assert main(argv=words.split()) == 2\n"
    code += "from nanovwm import WorldModel; WorldModel.from_pretrained('nanovwm/demo_model')\n"
    code += "from nanovwm import WorldEnv"
    named = re.findall(r"pip install ([\w-]+)$", call(python, "-c", code, status=1), re.MULTILINE)
    assert named == [*needs.values(), "gymnasium"]
    named.append("google-crc32c")  # asked for once protobuf is there: see test_rlds.py
    named.append("stable-baselines3")  # asked for once gymnasium is there: see test_policies.py
    assert set(named) == {Requirement(x).name for extra in PROJECT["optional-dependencies"].values() for x in extra}
