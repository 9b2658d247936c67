import diffusers.training_utils
import pytest
import torch
import transformers

from nanovwm.formats.schema import build
from nanovwm.models.llama import Llama, LlamaConfig
from nanovwm.training.config import TrainConfig
from nanovwm.training.optim import Muon, learning_rate, make_optimizers, trainable_parameters, update_ema
from nanovwm.training.recipe import bundled, read_settings


@pytest.mark.parametrize(
    ("schedule", "name", "options"),
    [
        ("constant", "constant_with_warmup", {}),
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("cosine_with_restarts", "cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", "polynomial", {"power": 2.0, "lr_end": 0.05}),
    ],
)
def test_schedules_match_transformers(schedule, name, options):
    final = options.get("lr_end", 0) / 0.5
    config = TrainConfig(lr=0.5, warmup_steps=5, schedule=schedule, cycles=3, final_lr_share=final)
    theirs = transformers.get_scheduler(name, torch.optim.SGD([torch.zeros(1)], 0.5), 5, 40, options).lr_lambdas[0]
    # Our warm-up is a step ahead, so that the first update is not wasted at a rate of 0.
    want = [0.5 * theirs(step if step <= 5 else step - 1) for step in range(1, 41)]
    assert [learning_rate(step, 40, config) for step in range(1, 41)] == pytest.approx(want)


def test_a_late_decay_a_scaled_rate_and_a_length_in_epochs():
    config = TrainConfig(epochs=2.5, batch_size=8, lr=1, lr_batch_size=4, schedule="linear", decay_share=0.4)
    assert config.total_steps(30) == 10
    assert [learning_rate(step, 10, config) for step in range(1, 11)] == pytest.approx([2] * 7 + [1.5, 1, 0.5])


def test_muon_matches_torchs():
    start = [torch.randn(shape) for shape in [(24, 40), (24, 40), (40, 8)]]
    ours, theirs = [p.clone() for p in start], [p.clone() for p in start]
    optimizers = Muon(ours, 0.02, 0.1), torch.optim.Muon(theirs, 0.02, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    for a, b, first in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.03 * (b - first).norm()  # torch's works in bfloat16


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "muon"])
def test_only_matrices_decay_and_embeddings_do_not(optimizer):
    model = Llama(LlamaConfig(20, 16, 24, 1, 2))
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    for each in make_optimizers(model, TrainConfig(optimizer=optimizer, lr=0.1, weight_decay=0.5)):
        each.step()
    for name, p in model.named_parameters():
        torch.testing.assert_close(p, before[name] * (1 if "norm" in name or "embed" in name else 0.95))


@torch.no_grad()
def test_the_average_matches_diffusers():
    model = torch.nn.Linear(3, 3)
    theirs = diffusers.training_utils.EMAModel(model.parameters(), decay=0.7)
    theirs.step(model.parameters())  # its first step only copies
    ours = {name: p.clone() for name, p in trainable_parameters(model).items()}
    for update in range(1, 40):
        model.weight.normal_()
        theirs.step(model.parameters())
        update_ema(ours, model, update, 0.7)
        torch.testing.assert_close(list(ours.values()), theirs.shadow_params)


def test_a_warm_up_can_be_a_share_of_the_run():
    by_share, by_steps = TrainConfig(warmup_share=0.1, warmup_steps=5), TrainConfig(warmup_steps=20)
    assert all(learning_rate(step, 200, by_share) == learning_rate(step, 200, by_steps) for step in range(1, 201))
    assert learning_rate(2, 10, by_share) == pytest.approx(by_share.lr * 2 / 5)


def test_decay_can_be_kept_to_some_layers():
    model = torch.nn.ModuleDict({"gated": torch.nn.Linear(2, 2), "plain": torch.nn.Linear(2, 2)})
    (optimizer,) = make_optimizers(model, TrainConfig(weight_decay=0.1, decay_only=("gated",)))
    decays = {p: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    assert [decays[p] for p in model.parameters()] == [0.1, 0, 0, 0]


@pytest.mark.parametrize("name", bundled())
def test_a_short_run_of_any_recipe_soon_reaches_its_rate(name):
    def warmups(*overrides):
        settings = read_settings(name, overrides)
        for table in (settings, settings.get("tokenizer"), settings.get("goal")):
            if table:
                config = build(TrainConfig, table["train"])
                steps = config.steps or 10_000
                yield 1 + max(range(steps)[:6000], key=lambda done: learning_rate(done + 1, steps, config)), config

    short = [f"{stage}train.steps=30" for stage in ("", "tokenizer.", "goal.")[: len(list(warmups()))]]
    assert all(peak <= 3 for peak, _ in warmups(*short))
    assert all(peak == config.warmup_steps for peak, config in warmups() if config.warmup_steps)
    assert next(warmups(*short, "train.warmup_steps=20"))[0] == 20
    assert next(warmups(*short, "train.warmup_steps=500"))[0] == 30
