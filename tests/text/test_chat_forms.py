"""Chat files in the forms that people have: OpenAI, ShareGPT, LLaVA and Alpaca, with their marks and weights."""

import json
import os
import random
from pathlib import Path

import pytest

import field_cases
from field_cases import messages, same_pictures, save_json, spoken
from nanovwm import TextModel
from nanovwm.formats.tokenizer import byte_tokenizer
from nanovwm.messages import InputError
from nanovwm.text.chat import FORMATS, Chat
from nanovwm.text.data.conversations import Examples
from nanovwm.text.task import preview_text
from tiny_chats import opened, png, write_mimicit
from tiny_families import write_family
from tiny_runs import logged, perform

CHAT_CASES = [name for name in field_cases.CASES if name.startswith(("chat_", "sharegpt", "llava", "alpaca"))]


def read_all(path):
    (file,) = opened(path=str(path)).sets
    return [file.read(index, None)[0] for index in range(len(file.keys))]


def summary(conversation):
    """Each turn's question, and the shade of each frame of each of its media."""
    turns = []
    for turn in conversation.turns:
        shades = [[int(frame[0, 0, 0]) for frame in medium] for medium in turn.media]
        turns.append((turn.question, shades))
    return turns


@pytest.fixture
def pictures():
    Path("clip").mkdir()
    for shade in range(4):
        Path(f"{shade}.png").write_bytes(png(shade))
        Path(f"clip/{shade}.png").write_bytes(png(10 + shade))


@pytest.mark.parametrize("name", CHAT_CASES)
def test_a_field_case_reads_right(name):
    case = field_cases.write(name, Path())
    if case.refusal:
        with pytest.raises(InputError, match=case.refusal.cause):
            read_all(case.path)
        return
    for got, want in zip(read_all(case.path), case.conversations, strict=True):
        assert got.system == want.system
        for number, (turn, wanted) in enumerate(zip(got.turns, want.turns, strict=True)):
            assert (turn.question, turn.answer) == (wanted.question, wanted.answer)
            assert (number not in got.untrained) == wanted.trained
            assert all(same_pictures(*pair) for pair in zip(wanted.media, turn.media, strict=True))


def test_a_conversation_reads_the_same_in_every_form_and_container():
    rng = random.Random(0)
    bits = ["a", " ", "\n", "é", '"', "[", "\u2028", "東"]
    for _ in range(20):
        texts = ["x" + "".join(rng.choices(bits, k=5)) for _ in range(2 * rng.randint(1, 3))]
        system = rng.choice([None, "Be brief."])
        pairs = [texts[n : n + 2] for n in range(0, len(texts), 2)]
        opening = [{"role": "system", "content": system}] if system else []
        records = [
            {"messages": opening + messages(*texts)},
            {"conversations": opening + messages(*texts), "messages": None, "images": None},
            {"conversations": spoken(*texts), "system": system or ""},
            {"instruction": texts[-2], "input": None, "output": texts[-1], "history": pairs[:-1], "system": system},
        ]
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        path = Path(rng.choice(["c.json", "c.jsonl"]))
        path.write_text(rng.choice([lines, json.dumps(records, indent=1)]), rng.choice(["utf-8-sig", "utf-16"]))
        got = [(c.system, [[turn.question, turn.answer] for turn in c.turns]) for c in read_all(path)]
        assert got == [(system, pairs)] * 4


@pytest.mark.usefixtures("pictures")
@pytest.mark.parametrize(
    ("questions", "keys", "want"),
    [
        (["<video> q <image>", "r"], {"image": "1.png", "videos": ["clip"]}, [[[10, 11, 12, 13], [1]], []]),
        (["<video>q", "<video>r"], {"videos": [["0.png", "1.png"], ["2.png"]]}, [[[0, 1]], [[2]]]),
        (["q", "r\n<image>"], {"video": ["0.png", "1.png"]}, [[], [[0, 1]]]),
        (["q", "<image>r"], {"image": "3.png", "video": ["0.png", "1.png"]}, [[[0, 1]], [[3]]]),
        (["q", [{"type": "image", "url": ""}, {"type": "text", "text": "r"}]], {"images": ["2.png"]}, [[], [[2]]]),
        (["q", [{"type": "image_url", "image_url": {"url": "1.png"}}, {"type": "text", "text": "r"}]], {}, [[], [[1]]]),
    ],
)
def test_marks_give_each_medium_its_turn(questions, keys, want):
    record = {"messages": messages(questions[0], "a", questions[1], "b")} | keys
    (conversation,) = read_all(save_json(Path("c.json"), [record]))
    assert summary(conversation) == list(zip("qr", want, strict=True))


@pytest.mark.usefixtures("pictures")
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": messages([{"type": "image", "url": ""}], "a")}, "marks more pictures than the 0"),
        ({"messages": messages("<video>q", "a"), "image": "0.png"}, "marks more videos than the 0"),
        ({"messages": messages("<image>q", "a", "<image>r", "b"), "image": "0.png"}, "marks more pictures than the 1"),
        ({"messages": messages("<video>q", "a"), "videos": ["clip", "clip"]}, "lists more videos"),
        ({"messages": messages("q", "a"), "videos": ["gone.mp4"]}, "the video 'gone.mp4' is missing"),
        ({"messages": messages("q", "a"), "image": "data:image/png;base64,AAAA"}, "is a URL"),
        ({"messages": messages("q", [{"type": "image", "path": "0.png"}])}, "assistant message has a picture"),
        ({"messages": [*messages("q"), {"role": "assistant", "content": "a", "weight": 0.5}]}, '"weight" 0.5'),
        ({"messages": [{"role": "system", "content": "A"}, *messages("q", "a")], "system": "B"}, "Keep one"),
        ({"conversations": [*spoken("q"), {"from": "function_call", "value": "{}"}]}, "function_call.*take turns"),
        ({"conversations": ["q", "a"]}, "must be an object"),
        ({"instruction": "q", "chosen": "a"}, '"output" must be text'),
        ({"instruction": "q", "output": "a", "history": ["ab"]}, '"history" must be a list of'),
        ({"prompt": "q", "completion": "a"}, "the keys prompt, completion"),
        ("text", "must be a JSON object"),
    ],
)
def test_a_bad_record_of_a_list_is_named(record, message):
    save_json(Path("c.json"), [{"instruction": "q", "output": "a"}, record])
    with pytest.raises(InputError, match=f"c.json, record 2: .*{message}"):
        opened(path="c.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not readable JSON"), ("[]", "holds no records"), ('[\n{"instruction": "q', "not one whole.* line 2")],
)
def test_an_empty_or_truncated_file_is_named(text, message):
    Path("c.json").write_text(text)
    with pytest.raises(InputError, match=f"c.json .*{message}"):
        opened(path="c.json")


def weighted(*weights):
    said = []
    for number, weight in enumerate(weights):
        question, answer = messages(f"Q{number}", f"A{number}")
        said += [question, answer | {"weight": weight}]
    return {"messages": said}


def test_an_answer_of_weight_zero_carries_no_loss():
    data = opened(path=str(save_json(Path("c.jsonl"), [weighted(0, 1, 0, None, 0)])))
    chat = Chat(byte_tokenizer(["<s>", "</s>"]), FORMATS["plain"], None)
    ((_, row),) = Examples(data, data.all, chat, 99).read(0, None)
    assert preview_text(row, chat.tokenizer) == "<s>Q0\nA0</s>Q1\n⟦A1</s>⟧Q2\nA2</s>Q3\n⟦A3</s>⟧"


def test_eval_takes_no_answer_of_weight_zero_for_the_truth(run):
    write_family("llama", Path("m"))
    save_json(Path("c.jsonl"), [weighted(1, 0), weighted(0)])
    printed = run("eval", "--model", "m", "--data", "c.jsonl", "--out", "scores")
    assert json.loads(Path("scores/answers.jsonl").read_text())["truth"] == "A0"
    assert "line 2: all of its answers have weight 0" in printed and "1 of weight 0" in printed


def test_a_train_config_may_give_one_id_without_its_list():
    part = write_mimicit() | {"train_config": "train.json"}
    Path("ins.json").write_text(Path("ins.json").read_text().replace('"a"', '"first"'))
    Path("train.json").write_text('{"c": "first"}')
    (conversation,) = opened(mixture=[part]).sets[0].read(0, None)
    assert [turn.answer for turn in conversation.turns] == ["A", "C"]
    Path("train.json").write_text('{"c": 3}')
    with pytest.raises(InputError, match=r"train\.json, record c: .* must be a list"):
        opened(mixture=[part])


def test_an_empty_prompt_in_a_batch_is_reported_as_empty(monkeypatch):
    write_family("llama", Path("m"))
    monkeypatch.setitem(FORMATS, "bare", type(FORMATS["plain"])(ask="{text}", start=""))
    with pytest.raises(InputError, match="tokens, but has 0"):
        TextModel.from_pretrained("m", format="bare").generate(["hello", ""])


def test_a_real_alpaca_file_reads_and_trains():
    if not os.environ.get("NANOVWM_FIELD"):
        pytest.skip("set NANOVWM_FIELD to a folder with llama-factory/identity.json")
    path = Path(os.environ["NANOVWM_FIELD"], "llama-factory/identity.json")
    want = [(record["instruction"], record["output"]) for record in json.loads(path.read_bytes())]
    assert [conversation.turns[0][:2] for conversation in read_all(path)] == want and len(want) == 91

    write_family("llama", Path("m"))
    short = ["train.steps=4", "train.batch_size=4", "train.lr=1e-2", "train.warmup_steps=0", "train.log_every=1"]
    perform(["--config", "instruct", "model.pretrained=m", f"data.path={path}", *short, "train.workers=0"])
    losses = logged("runs/instruct")
    assert losses[-1] < losses[0] and max(logged("runs/instruct", "skipped_share")) == 0
