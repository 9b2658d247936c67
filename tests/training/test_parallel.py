"""One process, accumulation, DDP and FSDP all make the same run."""

import contextlib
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


@pytest.fixture(scope="module")
def runs(tmp_path_factory, base, dynamics):
    root = tmp_path_factory.mktemp("parallel")
    (root / "text.toml").write_text('task = "text"\ntrain.lr = 1e-2')
    recipes = {
        "text": ["--config", "text.toml", *SHORT],
        # Sliding clips repeat their frames, so codes start in equal pairs, and rounding decides which of a pair lives.
        "tokenizer": [*TOKENIZER, "data.sliding=false"],
        "adamw": [*dynamics, "train.optimizer=adamw", "train.ema_decay=0.9"],
        "muon": [*dynamics, "train.optimizer=muon"],
        "lora": [*dynamics, "train.optimizer=adamw", f"model.pretrained={base}/dynamics", "lora.rank=3"],
    }
    jobs = []
    for mode, flags in MODES.items():
        jobs += [([*recipe, *flags, f"train.out={name}-{mode}"],) for name, recipe in recipes.items()]
        noisy = [*recipes["muon"], *flags, *NOISY]
        jobs += [([*noisy, f"train.out=unbroken-{mode}"],), ([*noisy, f"train.out=resumed-{mode}"], 3)]
        jobs += [([*noisy, f"train.out=resumed-{mode}", "--resume"],)]
        jobs += [([*recipes[name], *flags, f"train.out={name}-{mode}-to-1"], 3) for name in ("adamw", "tokenizer")]
    jobs += [([*recipes["text"], "train.out=shares"],)]
    jobs += [([*recipes["adamw"], *MODES["fsdp"], "train.out=1-to-fsdp", "--resume"],)]
    with contextlib.chdir(root):
        perform([*recipes["adamw"], "train.out=1-to-fsdp"], stop_at=3)
        on_ranks(2, jobs, root)
        for name, recipe in recipes.items():
            perform([*recipe, f"train.out={name}"])
            perform([*recipe, f"train.out={name}-accumulated", "train.micro_batch_size=2"])
        for mode in MODES:
            for name in ("adamw", "tokenizer"):
                assert logged(f"{name}-{mode}-to-1", "step") == [1, 2, 3]
                perform([*recipes[name], f"train.out={name}-{mode}-to-1", "--resume"])
    return root


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", ["accumulated", *MODES])
def test_the_same_weights_and_losses(runs, case, mode):
    assert_same_run(runs / f"{case}-{mode}", runs / case, ROUNDING)


def test_each_rank_loads_only_its_share(runs):
    whole, *shares = (
        (runs / name).read_text().splitlines() for name in ("text.seen-by-0", "shares.seen-by-0", "shares.seen-by-1")
    )
    assert [" ".join(pair) for pair in zip(*shares, strict=True)] == whole
    first_epoch = " ".join(whole).split()[:11]
    assert sorted(map(int, first_epoch)) == list(range(11))


@pytest.mark.parametrize("mode", MODES)
def test_resuming_on_two_ranks_is_exact(runs, mode):
    assert_same_run(runs / f"resumed-{mode}", runs / f"unbroken-{mode}")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", ["adamw", "tokenizer"])
def test_two_ranks_resume_on_one(runs, mode, case):
    assert_same_run(runs / f"{case}-{mode}-to-1", runs / case, ROUNDING)


def test_one_rank_resumes_on_two(runs):
    assert_same_run(runs / "1-to-fsdp", runs / "adamw", ROUNDING)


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


@pytest.mark.parametrize("case", ["adamw", "lora"])
def test_a_sharded_runs_export_opens_in_transformers(runs, case):
    assert_opens_in_transformers(runs / f"{case}-fsdp", like=runs / case)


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
