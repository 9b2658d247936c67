"""One process, accumulation, DDP and FSDP all make the same run."""

import contextlib
import functools
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from nanovwm import WorldModel
from tiny_runs import ROOT, SHORT, TOKENIZER, assert_same_run, logged, on_ranks, perform, torchrun

CASES = ("text", "tokenizer", "adamw", "muon", "lora")
MODES = {
    "ddp": ["train.micro_batch_size=2"],
    # Shares of 3 and 2 examples, one at a time: the second rank has to make a pass that counts for nothing.
    "fsdp": ["train.parallel=fsdp", "train.micro_batch_size=1", "train.gradient_checkpointing=true"],
}
NOISY = ["model.dropout=0.1", "train.workers=1", "train.ema_decay=0.9"]
ROUNDING = 5e-5
# The runs on two ranks that `make test` makes. Starting ranks is slow, so these share one start, and the rest another.
QUICK = ("text-ddp", "text-fsdp", "adamw-ddp", "lora-fsdp", "tokenizer-fsdp", "shares")
QUICK += ("text-fsdp-resumed", "text-fsdp-to-1", "text-1-to-fsdp")


def by_speed(*names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def made(tmp_path_factory, base, dynamics):
    """A finished run's folder, by its name: CASE, CASE-MODE, or one of those with how it was stopped and resumed."""
    root = tmp_path_factory.mktemp("parallel")
    (root / "text.toml").write_text('task = "text"\ntrain.lr = 1e-2')
    recipes = {
        "text": ["--config", "text.toml", *SHORT, "train.optimizer=muon", "train.ema_decay=0.9"],
        # Sliding clips repeat their frames, so codes start in equal pairs, and rounding decides which of a pair lives.
        "tokenizer": [*TOKENIZER, "data.sliding=false"],
        "adamw": [*dynamics, "train.optimizer=adamw", "train.ema_decay=0.9"],
        "muon": [*dynamics, "train.optimizer=muon"],
        "lora": [*dynamics, "train.optimizer=adamw", f"model.pretrained={base}/dynamics", "lora.rank=3"],
        "noisy": [*dynamics, "train.optimizer=muon", *NOISY],
    }
    alone = recipes | {f"{case}-accumulated": [*recipes[case], "train.micro_batch_size=2"] for case in CASES}
    on_two = {"shares": recipes["text"]}
    for mode, flags in MODES.items():
        on_two |= {f"{case}-{mode}": recipe + flags for case, recipe in recipes.items()}
        on_two |= {f"{case}-{mode}-resumed": recipes[case] + flags for case in ("text", "noisy")}
        on_two |= {f"{case}-{mode}-to-1": recipes[case] + flags for case in ("text", "adamw", "tokenizer")}
    on_two |= {f"{case}-1-to-fsdp": recipes[case] + MODES["fsdp"] for case in ("text", "adamw")}

    @functools.cache
    def run_on_two_ranks(quick):
        jobs = []
        for name in (name for name in on_two if (name in QUICK) == quick):
            resume = [f"train.out={name}", "--resume"]
            if "-1-to-" in name:
                perform([*recipes[name.partition("-")[0]], *resume], stop_at=3)
            if name.endswith(("-resumed", "-to-1")):
                jobs.append((on_two[name] + resume, 3))
            if not name.endswith("-to-1"):
                jobs.append((on_two[name] + resume,))
        on_ranks(2, jobs, root)

    @functools.cache
    def made(name):
        with contextlib.chdir(root):
            if name in alone:
                perform([*alone[name], f"train.out={name}"])
            else:
                run_on_two_ranks(name in QUICK)
            if name.endswith("-to-1"):
                assert logged(name, "step") == [1, 2, 3]
                perform([*recipes[name.partition("-")[0]], f"train.out={name}", "--resume"])
        return root / name

    return made


@pytest.mark.parametrize(
    "name",
    [
        "text-accumulated",
        "adamw-accumulated",
        *by_speed("tokenizer-accumulated", "muon-accumulated", "lora-accumulated"),
        *by_speed(*(f"{case}-{mode}" for case in CASES for mode in MODES)),
    ],
)
def test_the_same_weights_and_losses(made, name):
    assert_same_run(made(name), made(name.partition("-")[0]), ROUNDING)


def test_each_rank_loads_only_its_share(made):
    whole = Path(f"{made('text')}.seen-by-0").read_text().splitlines()
    shares = [Path(f"{made('shares')}.seen-by-{rank}").read_text().splitlines() for rank in (0, 1)]
    assert [" ".join(pair) for pair in zip(*shares, strict=True)] == whole
    first_epoch = " ".join(whole).split()[:11]
    assert sorted(map(int, first_epoch)) == list(range(11))


@pytest.mark.parametrize("name", by_speed(*(f"{case}-{mode}-resumed" for case in ("text", "noisy") for mode in MODES)))
def test_resuming_on_two_ranks_is_exact(made, name):
    assert_same_run(made(name), made(name.removesuffix("-resumed")))


@pytest.mark.parametrize(
    "name",
    by_speed(
        *(f"{case}-{mode}-to-1" for case in ("text", "adamw", "tokenizer") for mode in MODES),
        *("text-1-to-fsdp", "adamw-1-to-fsdp"),
    ),
)
def test_a_run_resumes_on_another_number_of_ranks(made, name):
    assert_same_run(made(name), made(name.partition("-")[0]), ROUNDING)


@torch.no_grad()
def assert_opens_in_transformers(run, like):
    folder = Path(run) / "model/transformer"
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(folder)).eval()
    tensors = load_file(folder / "model.safetensors")
    theirs.load_state_dict({name[4:]: tensor for name, tensor in tensors.items() if name.startswith("llm.")})
    ids = torch.randint(50, (2, 40))
    torch.testing.assert_close(
        theirs(ids).logits, WorldModel.from_pretrained(like).dynamics.llm(ids), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("name", by_speed("adamw-fsdp", "lora-fsdp"))
def test_a_sharded_runs_export_opens_in_transformers(made, name):
    assert_opens_in_transformers(made(name), like=made(name.partition("-")[0]))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_run_is_the_same_and_compiles_each_pass_once(base, dynamics, backend):
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        perform([*dynamics, "train.compile=true", "train.out=compiled"])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 2  # one is for its own samples
    assert_same_run("compiled", base / "dynamics", ROUNDING)
    assert_opens_in_transformers("compiled", like=base / "dynamics")


@pytest.mark.slow
def test_resuming_on_three_ranks_is_exact(dynamics, tmp_path):
    wide = [*dynamics, "model.llama.hidden_size=256", "model.llama.intermediate_size=512"]  # for several DDP buckets
    jobs = [([*wide, "train.out=a"],), ([*wide, "train.out=b"], 3), ([*wide, "train.out=b", "--resume"],)]
    on_ranks(3, jobs, tmp_path)
    assert_same_run("b", "a")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_the_demo_recipes_run_on_eight_ranks(tmp_path, parallel):
    short = ["train.steps=3", "train.eps=1e-4", "data.max_episodes=40", "data.val_examples=2", "train.device=cpu"]
    for recipe in ("demo-tokenizer", "demo"):
        torchrun(8, ROOT / "train.py", "--config", recipe, *short, f"train.parallel={parallel}", cwd=tmp_path)
        perform(["--config", recipe, *short, f"train.out=one-{recipe}"])
        assert_same_run(f"runs/{recipe}", f"one-{recipe}", ROUNDING)


@pytest.mark.slow
def test_ranks_that_do_not_share_the_run_folder_are_refused_before_any_data_is_read(tmp_path):
    script = tmp_path / "nodes.py"
    script.write_text("""
import os, pytest, nanovwm
from nanovwm.training import run_folder
run_folder.SHARING_SECONDS = 1
os.mkdir(os.environ["RANK"])
os.chdir(os.environ["RANK"])  # so runs/world is another folder on each rank
with pytest.raises(ValueError, match="rank 1 doesn't see rank 0's runs/world. Set train.out"):
    nanovwm.train("world", {"data.path": "missing", "train.device": "cpu"})
""")
    torchrun(2, script, cwd=tmp_path)
    assert not [path for path in tmp_path.glob("*/runs/**/*") if path.is_file()]
