"""The package as others get it: its imports point one way, its files can be copied, and it works once installed."""

import ast
import importlib.metadata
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
from safetensors.torch import load_file

import nanovwm
from tiny_amused import tiny_pipeline
from tiny_runs import DYNAMICS, ROOT, TOKENIZER

PACKAGE, PROJECT = ROOT / "nanovwm", tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
HELPERS = {"messages", "ranks", "devices", "arguments"}
BELOW = {"models": set(), "formats": {"models", *HELPERS}} | dict.fromkeys(HELPERS, HELPERS)
BELOW["data"] = {"formats", *BELOW["formats"]}
BELOW |= {name: {"data", *BELOW["data"]} for name in ("world", "pipelines")} | {"training": {"formats", *HELPERS}}
BELOW["metrics"] = {"world", "pipelines", *BELOW["world"]}
BELOW["tasks"] = {"training", "metrics", *BELOW["metrics"]}
BELOW["cli"] = {"tasks", *BELOW["tasks"]}
FAMILIES = {
    "aMUSEd": "models/uvit formats/amused pipelines/images tasks/amused tasks/vq cli/image",
    "Otter": "models/otter models/mpt formats/families/otter",
    "IDEFICS": "models/idefics formats/families/idefics",
    "Fuyu": "models/fuyu formats/families/fuyu",
    "SmolVLM": "models/smolvlm formats/families/smolvlm",
    "Florence-2": "models/florence models/davit formats/families/florence",
}
EXAMPLES = dict(re.findall(r"## ([^\n]+)\n.*?```python\n(.*?)```", (ROOT / "docs/vendoring.md").read_text(), re.DOTALL))


def imports(file, everywhere=True):
    """Our own as paths such as models/llama, and others' as their top names."""
    tree, ours, others = ast.parse(file.read_text()), set(), set()
    for node in ast.walk(tree) if everywhere else tree.body:
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for path in (base / alias.name for alias in node.names):
                ours.add((path if path.is_dir() or path.with_suffix(".py").exists() else base).relative_to(PACKAGE))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
            others |= {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    return {path.as_posix() for path in ours}, others


def module_files():
    return {f.relative_to(PACKAGE).with_suffix("").as_posix(): f for f in PACKAGE.rglob("*.py") if f.stem != "__main__"}


def test_imports_point_one_way_and_need_only_the_required_packages():
    required = {"torch", "numpy", "safetensors", "sentencepiece", "PIL", "imageio", "scipy", "tqdm"}
    for name, file in module_files().items():
        (ours, others), folder = imports(file), name.partition("/")[0]
        if name != "__init__":
            assert {path.partition("/")[0] for path in ours} <= BELOW[folder] | {folder}, name
        assert imports(file, everywhere=False)[1] <= ({"torch"} if folder == "models" else required), name
        assert not others & {"transformers", "accelerate", "diffusers", "peft", "tokenizers"}, name


def test_no_file_needs_another_familys_and_the_world_model_needs_none():
    needs = {name: imports(file, everywhere=False)[0] for name, file in module_files().items()}
    for files in (set(names.split()) for names in FAMILIES.values()):
        assert files <= needs.keys() and [name for name in needs.keys() - files if needs[name] & files] == []
    reached = {"cli/main", "cli/train", "cli/eval", "cli/sample", "tasks/tokenizer", "tasks/dynamics", "world/env"}
    for _ in needs:
        reached |= {other for name in reached for other in needs.get(name, ())}
    assert not reached & {"models/clip", "models/answerer", "formats/tokenizer", *" ".join(FAMILIES.values()).split()}


def test_the_public_names():
    assert sorted(nanovwm.__all__) == ["ImageModel", "TextModel", "WorldModel", "plan", "read_episode"]
    assert all(getattr(nanovwm, name).__name__ == name for name in (*nanovwm.__all__, "WorldEnv", "WorldVectorEnv"))


@pytest.mark.parametrize("title", ["llama.py", "vq.py", "clip.py", "lora.py", "maskgit.py", "The world model"])
def test_a_copied_file_runs_alone(title, case_folder):
    Path("ivideogpt").symlink_to(folder := case_folder("ivideogpt-tiny-action-free"))
    code = "import sys; sys.modules['nanovwm'] = None\n" + EXAMPLES[title]
    if "amused/" in code:
        tiny_pipeline(False).save_pretrained("amused")
    if title.endswith(".py"):
        shutil.copy(PACKAGE / "models" / title, title)
    else:
        Path("world").mkdir()
        for name in ("vq", "compressive_vq", "llama", "dynamics"):
            shutil.copy(PACKAGE / f"models/{name}.py", "world")
        code += (
            "import safetensors.torch as s; s.save_file({'context': context, 'frames': torch.cat(frames, 1)}, 'out')"
        )
    subprocess.run([sys.executable, "-c", code], check=True)
    if not title.endswith(".py"):
        made = load_file("out")
        want = nanovwm.WorldModel.from_pretrained(folder).rollout(made["context"], frames=3, temperature=0)
        assert made["frames"].clamp(0, 1).allclose(want.frames[:, 0], atol=1e-4)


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
    call(command, "train", *TOKENIZER, "train.steps=2")
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--rdzv_backend=c10d",
        "--rdzv_endpoint=127.0.0.1:0",
    ]
    call(python, *torchrun, "--local_addr=127.0.0.1", "-m", "nanovwm", "train", *DYNAMICS, "train.steps=2")
    assert "No LPIPS" in call(command, "eval", "--model", "runs/demo", "--data", "pushing", "--examples", 2)
    call(command, "sample")
    assert Path("rollout.gif").exists() and Path("runs/eval/report.html").exists()

    for name in ("a.hdf5", "a.mp4", "a.parquet", "a.yaml"):
        Path(name).touch()
    needs = {
        "sample --model owner/name": "huggingface_hub",
        "sample --out b.mp4": "imageio-ffmpeg",
        "sample --input a.mp4": "imageio-ffmpeg",
        "sample --input a.hdf5": "h5py",
        "train --config shots data.path=a.parquet": "pyarrow",
        "train --config otter data.path=a.yaml": "PyYAML",
        "train --config shots train.log_to=wandb": "wandb",
        "train --config shots train.log_to=tensorboard": "tensorboard",
        "train --config shots train.optimizer=adamw8bit": "bitsandbytes",
    }
    code = f"from nanovwm.cli.main import main\nfor words in {list(needs)}: assert main(argv=words.split()) == 2\n"
    code += "from nanovwm import WorldEnv"
    named = re.findall(r"pip install ([\w-]+)$", call(python, "-c", code, status=1), re.MULTILINE)
    assert named == [*needs.values(), "gymnasium"]
    assert set(named) == {Requirement(x).name for extra in PROJECT["optional-dependencies"].values() for x in extra}
