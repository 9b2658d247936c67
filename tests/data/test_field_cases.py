"""Every episode format in field_cases.py reads right, through `read_episodes` and through a training run's cache."""

import re
from pathlib import Path

import pytest

import field_cases
from field_cases import Refusal, differences
from nanovwm import read_episodes
from nanovwm.data.episodes import Episode
from nanovwm.data.find import find_episodes
from nanovwm.messages import InputError
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.loading import training_sources

NO_EPISODES = ("chat_", "sharegpt", "llava", "alpaca", "captions_")
NAMES = [name for name in field_cases.CASES if not name.startswith(NO_EPISODES)]


def assert_refused(message, refusal, case):
    assert str(case.path) in message
    assert re.search(refusal.cause, message.replace(str(case.path), ""), re.IGNORECASE)


def assert_same(want, got):
    assert differences(want, got) == []
    assert want.instruction in (None, got.instruction)


def episode_of(source):
    """The episode as training sees it."""
    everything = slice(None)
    steps = source.steps(everything)
    return Episode(
        source.frames(everything),
        steps[:, : source.action_size] if source.action_size else None,
        steps[:, -1] if source.has_rewards else None,
        source.terminated and source.terminated(everything),
        source.states and source.states(everything),
        source.instruction,
    )


def split(case, size, **options):
    return training_sources(DataConfig(str(case.path), camera=case.camera, clip_frames=2, **options), size)[:2]


@pytest.mark.parametrize("name", NAMES)
def test_a_format_reads_right(name, capsys):
    case = field_cases.write(name, Path("data"))
    if case.refusal:
        with pytest.raises(InputError) as error:
            list(read_episodes(case.path, case.camera))
        assert_refused(str(error.value), case.refusal, case)
        return

    wanted = [want for want in case.episodes if not isinstance(want, Refusal)]
    refusals = [want for want in case.episodes if isinstance(want, Refusal)]
    for want, got in zip(wanted, read_episodes(case.path, case.camera), strict=True):
        assert_same(want, got)
    skipped = [line for line in capsys.readouterr().err.splitlines() if line.startswith("skipped")]
    for refusal, line in zip(refusals, skipped, strict=True):
        assert_refused(line, refusal, case)

    # It is found from a folder above it too.
    entries = find_episodes(case.path, case.camera)[1]
    numbers = {entry.name: number for number, entry in enumerate(entries)}
    assert [entry.name for entry in find_episodes("data", case.camera)[1]] == list(numbers)

    size = wanted[0].frames.shape[1]
    train, held = split(case, size)
    assert len(train + held) == len(wanted)
    for source in train + held:
        assert_same(case.episodes[numbers[source.name]], episode_of(source))
    if case.held_out is not None:
        assert [numbers[source.name] for source in held] == case.held_out

    for group in case.together:
        for rule, holdout in (("hashed", 0.1), ("hashed", 0.5), ("hashed", 0.9), ("last", 0.3)):
            found = split(case, size, split=rule, holdout=holdout)
            sides = [{numbers[source.name] for source in side} for side in found]
            assert all(sides)
            assert any(set(group) <= side for side in sides)
