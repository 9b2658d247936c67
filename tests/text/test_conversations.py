"""Prompt formats, what carries loss, and the files that conversations are read from."""

import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers

from nanovwm.formats.tokenizer import byte_tokenizer, read_tokenizer
from nanovwm.messages import InputError
from nanovwm.text.chat import FORMATS, Chat, Conversation, Turn
from nanovwm.text.data.conversations import Examples
from nanovwm.text.data.questions import Questions
from nanovwm.text.metrics import overlap
from tiny_chats import PROMPTS, opened, png, write_mimicit
from tiny_families import chat, from_hub, load, noise, train_sentencepiece, write_family, write_lines

TURNS = [Turn("Q1", "A1", [[noise(0)]]), Turn("Q2", "A2")]


def byte_chat(name, **options):
    words = byte_tokenizer(["<s>", "</s>", "<image>"])
    made = Chat(words, FORMATS[name], lambda media, _: ([2], [np.zeros(1)]), **options)
    words.add(made.special_tokens())
    return made


def marked(made, turns):
    (row,) = made.encode([Conversation(turns)])
    pieces = (
        f"⟦{made.tokenizer.decode([n])}⟧" if s else made.tokenizer.decode([n]) for n, s in zip(*row[:2], strict=True)
    )
    return "".join(pieces).replace("⟧⟦", "")


@pytest.mark.parametrize(
    ("name", "options", "text"),
    [
        ("simple", {}, "<s><image>User:Q1 GPT:<answer>⟦A1<|endofchunk|>⟧User:Q2 GPT:<answer>⟦A2<|endofchunk|></s>⟧"),
        (
            "simple",
            {"answer_marker": False},
            "<s><image>User:Q1 GPT:⟦A1<|endofchunk|>⟧User:Q2 GPT:⟦A2<|endofchunk|></s>⟧",
        ),
        (
            "simple",
            {"end_marker": False},
            "<s><image>User:Q1 GPT:<answer>⟦A1<|endofchunk|>⟧User:Q2 GPT:<answer>⟦A2<|endofchunk|>⟧",
        ),
        (
            "llama2",
            {},
            "<s>[INST]<image>\nQ1[/INST]<answer>⟦A1<|endofchunk|>⟧[INST]Q2[/INST]<answer>⟦A2<|endofchunk|></s>⟧",
        ),
        ("fuyu", {}, "<image><s>User:Q1 Assistant:<0x04>⟦ A1</s>⟧<s>User:Q2 Assistant:<0x04>⟦ A2</s>⟧"),
        (
            "llama2-chat",
            {"system": "S"},
            "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\n<image>Q1 [/INST]⟦ A1 </s>⟧<s>[INST] Q2 [/INST]⟦ A2 </s>⟧",
        ),
        (
            "idefics",
            {},
            "<s>User:<image>Q1<end_of_utterance>\nAssistant:<answer>⟦A1<end_of_utterance>⟧\n"
            "User:Q2<end_of_utterance>\nAssistant:<answer>⟦A2<end_of_utterance></s>⟧",
        ),
    ],
)
def test_formats(name, options, text):
    assert marked(byte_chat(name, **options), TURNS) == text


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "florence"])
def test_any_text_stays_text_and_only_answers_carry_loss(name):
    train_sentencepiece(Path("t"))
    made, rng = Chat(words := read_tokenizer(Path("t")), FORMATS[name], None), random.Random(0)
    words.add(made.special_tokens())
    bits = ["<s>", "</s>", "{text}", "{eos}", "<answer>", "<|im_end|>", "<0x04>", "what", " ", "\n", "é"]

    def specials(turns):
        return [n for n in made.encode([Conversation(turns)])[0].ids if words.tokens[n] in words.special]

    for _ in range(30):
        turns = [Turn(f"Q{''.join(rng.choices(bits, k=4))}", f"A{''.join(rng.choices(bits, k=4))}.") for _ in range(2)]
        row, prompt = made.encode([Conversation(turns), Conversation([turns[0], turns[1]._replace(answer=None)])])
        assert specials(turns) == specials([Turn("q", "a")] * 2) and row.ids[: len(prompt.ids)] == prompt.ids
        scored = words.decode([n for n, is_scored in zip(row.ids, row.scored, strict=True) if is_scored], special=False)
        assert "".join(scored.split()) == "".join("".join(turn.answer for turn in turns).split())
        assert row.scored[-1] and words.tokens[row.ids[-1]] in words.special


@pytest.mark.parametrize(("model", "name"), [("SmolLM2-135M-Instruct", "chatml"), ("SmolVLM-256M-Instruct", "smolvlm")])
def test_whole_conversations_equal_the_published_templates(model, name):
    folder = from_hub(f"HuggingFaceTB/{model}")
    texts = {"system": "Be brief.", "user": "Hi, 12 é", "assistant": "Hello."}
    messages = [{"role": role, "content": texts[role]} for role in ("system", *["user", "assistant"] * 2)]
    want = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"]
    asked = Conversation([Turn(texts["user"], texts["assistant"])] * 2, texts["system"])
    assert Chat(read_tokenizer(folder), FORMATS[name], None).encode([asked])[0].ids == want[:-1]  # less a last newline


def shade(picture):
    return int(picture[0, 0, 0])


def summary(conversation):
    return [(q, a, [[shade(frame) for frame in medium] for medium in media]) for q, a, media in conversation.turns]


@pytest.fixture
def pictures():
    Path("d").mkdir()
    for value in range(6):
        Path(f"d/{value}.png").write_bytes(png(value))


@pytest.mark.usefixtures("pictures")
def test_the_ways_that_chat_files_place_pictures():
    def two(first, second, **more):
        return {"messages": chat(first, "a")["messages"] + chat(second, "b")["messages"]} | more

    text = {"type": "text", "text": "q"}
    np.savez("d/clip.npz", image=np.arange(5, dtype=np.uint8)[:, None, None, None] + np.zeros((8, 8, 3), np.uint8))
    records = [
        two("q", "r", image="1.png"),
        two("<image>\nq", "r <image>", images=["1.png", "2.png"]),
        two([text, {"type": "image"}], [{"type": "image", "image": "3.png"}, text], images=["1.png"]),
        two("q", "what is <image>?", video=[f"{n}.png" for n in range(5)]),
        two("q", "r", video="clip.npz"),
    ]
    (file,) = opened(path=write_lines("d/c.jsonl", records), clip_frames=3).sets
    assert [summary(file.read(index, None)[0]) for index in range(5)] == [
        [("q", "a", [[1]]), ("r", "b", [])],
        [("q", "a", [[1]]), ("r", "b", [[2]])],
        [("q", "a", [[1]]), ("q", "b", [[3]])],
        [("q", "a", [[0, 2, 4]]), ("what is <image>?", "b", [])],
        [("q", "a", [[0, 2, 4]]), ("r", "b", [])],
    ]


@pytest.mark.usefixtures("pictures")
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat("q", "a", "9.png"), "9.png' is missing"),
        (chat("q", "a", "1.png") | {"images": [7]}, "must be a path"),
        (chat("q", None), '"content"'),
        (chat("<image><image>", "a", "1.png"), "marks more"),
        (chat("<image>", "a", "1.png", "2.png"), "lists more"),
        ({"messages": chat("q", "a")["messages"][::-1]}, "take turns"),
        ({"messages": []}, "take turns"),
        ({"conversations": []}, "the keys conversations"),
        ([], "JSON object"),
    ],
)
def test_a_malformed_line_is_named(record, message):
    with pytest.raises(InputError, match=f"c.jsonl, line 2: .*{message}"):
        opened(path=write_lines("d/c.jsonl", [chat("q", "a"), record]))


def test_mimicits_groups():
    part = write_mimicit()

    def example(index, data=(), **keys):
        return summary(
            opened(mixture=[part | keys], **{"keep_symbols": False} | dict(data)).sets[0].read(index, None)[0]
        )

    assert example(1) == example(1, images="images.parquet") == [("b é?", "B", [[1]])]
    assert example(1, {"related": True, "keep_symbols": True}) == [("a:  é?", "A", [[1]]), ("b:  é?", "B", [])]
    assert example(2, {"clip_frames": 2}, group="VIDEO_TEXT") == [("c é?", "C", [[2, 5]])]
    assert example(0, group="TEXT_ONLY", images=None) == [("a é?", "A", [])]
    in_context = example(0, group="IMAGE_TEXT_IN_CONTEXT", train_config="train.json")
    assert in_context == [("a é?", "A", [[0]]), ("b é?", "B", [[1]]), ("c é?", "C", [[2, 3, 4, 5]])]


def test_mimicits_text_is_read_as_it_was_written():
    texts = ["3+4=7", "-5", "50% of $8: a/b", "if x:\n    y[0]"]
    data = {str(number): {"instruction": text, "answer": text} for number, text in enumerate(texts)}
    Path("ins.json").write_text(json.dumps({"data": data}))
    (records,) = opened(mixture=[{"name": "x", "path": "ins.json", "group": "TEXT_ONLY"}]).sets
    assert [records.read(index, None)[0].turns[0][:2] for index in range(4)] == [(text, text) for text in texts]


def test_mimicits_list_with_counts_and_descriptions():
    write_mimicit()
    Path("list.yaml").write_text(
        "IMAGE_TEXT:\n  LA:\n    mimicit_path: ins.json\n    images_path: images.parquet\n    num_samples: 7\n"
        "    task_description: [one, two]\n"
        "TEXT_ONLY:\n  few:\n    mimicit_path: ins.json\n    num_samples: 2\n  all:\n    mimicit_path: ins.json\n"
        "    num_samples: -1\nVIDEO_TEXT:\n"
    )
    data, rng = opened(path="list.yaml"), np.random.default_rng(0)
    assert Counter(data.train[:, 0].tolist()) == {0: 7, 1: 2, 2: 3} and data.groups == ["IMAGE_TEXT", "TEXT_ONLY"]
    assert {data.sets[0].read(0, rng)[0].system for _ in range(20)} == {"one", "two"}
    assert opened(path="list.yaml", descriptions=False).sets[0].read(0, rng)[0].system is None


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("ins.json", '"i1"', '"i9"', "ins.json, record b: the image 'i9' is missing from images.json"),
        ("ins.json", '"answer": "B"', '"answer": 3', 'ins.json, record b: it needs an "answer"'),
        ("ins.json", '["i1"]', "[]", 'record b: it needs a list of "image_ids"'),
        ("train.json", '"b"', '"z"', "train.json, record c: 'z' is not a record's id"),
    ],
)
def test_a_malformed_mimicit_record_is_named(file, old, new, message):
    part = write_mimicit() | {"train_config": "train.json"}
    Path(file).write_text(Path(file).read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        opened(mixture=[part])


@pytest.mark.usefixtures("pictures")
def test_a_table_reads_alike_in_each_form():
    rows = [{"image": "0.png", "Color": ["red", "blue"], "Lighting Type": "sun"}, {"image": "1.png", "Color": []}]
    write_lines("d/t.jsonl", rows)
    Path("d/t.csv").write_text("image,color,LIGHTING TYPE\n0.png,\"['red', 'blue']\",sun\n1.png,[],\n")
    Path("d/u.csv").write_text("\ufeffimage;Color;Lighting Type\r\n0.png;red, blue; sun\r\n1.png;;\r\n;;\r\n")
    Path("d/v.csv").write_text("image,Color,Lighting Type\n0.png,['red' 'blue'],['sun']\n1.png,,\n")
    Path("hub/data").mkdir(parents=True)
    for n, row in enumerate(rows):
        table = pa.Table.from_pylist([{"Lighting Type": None} | row | {"image": {"bytes": png(n), "path": "x"}}])
        pq.write_table(table, f"hub/data/train-{n}.parquet")
    for path in ("d/t.jsonl", "d/t.csv", "d/u.csv", "d/v.csv", "hub"):
        (table,) = opened(path=path, prompts=PROMPTS).sets
        assert [turn for index in (0, 1) for asked in table.read(index, None) for turn in summary(asked)] == [
            ("<COLOR>", "red, blue", [[0]]),
            ("<LIGHTING_TYPE>", "sun", [[0]]),
            ("<COLOR>", "unspecified color", [[1]]),
            ("<LIGHTING_TYPE>", "unspecified lighting type", [[1]]),
        ]
    with pytest.raises(InputError, match=r"no column 'Colour'\. Its columns are: image, color, LIGHTING TYPE"):
        opened(path="d/t.csv", prompts={"<COLOR>": "Colour"})
    Path("d/t.csv").write_bytes("image,Color,Lighting Type\n0.png,doré,sun\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"t\.csv is not text in UTF-8 or UTF-16 \(line 2"):
        opened(path="d/t.csv", prompts=PROMPTS)
    Path("d/1.png").unlink()
    with pytest.raises(InputError, match=r"u\.csv, row 2: the picture 'd/1.png' is missing"):
        opened(path="d/u.csv", prompts=PROMPTS)


def test_the_split_is_seeded_and_keeps_a_pictures_records_together():
    for n in range(100):
        Path(f"{n}.png").touch()
    path = write_lines("c.jsonl", [chat(f"q{n}", "a", f"{n % 100}.png") for n in range(300)])

    def split(seed):
        data = opened(path=path, holdout=0.09, test=0.01, split_seed=seed)
        return [set((rows[:, 1] % 100).tolist()) for rows in (data.train, data.validation, data.test)]

    assert list(map(len, split(0))) == [90, 9, 1] and len(set.union(*split(0))) == 100
    assert split(0) == split(0) != split(1)


@pytest.mark.usefixtures("pictures")
def test_cut_off_and_damaged_examples_are_counted_and_take_no_pictures_along(capsys):
    write_family("fuyu", Path("m"))
    Path("d/5.png").write_bytes(b"no picture")
    long = {"messages": chat("<image>q", "a")["messages"] + chat("<image>" + "é" * 99, "b")["messages"]}
    records = [chat("é" * 99, "a", "0.png"), long | {"images": ["1.png", "2.png"]}, chat("q", "a", "5.png")]
    data, made = opened(path=write_lines("d/c.jsonl", [*records, chat("q", "é" * 99, "3.png")])), load("m").chat
    examples = Examples(data, np.array([(0, n) for n in range(4)]), made, 40)
    batch, counts = examples.load([0, 1, 2, 3], [None] * 4)
    assert examples.faults == {"cut_off": 1, "unreadable": 1} and batch.skipped == 0.5 and counts["exact_match"] == 2
    assert batch.shown.tolist() == [[-1], [0], [-1], [1]] and (batch.ids == 340).sum() == len(batch.pixels)
    assert batch.ids.shape[1] == 40 and counts["loss"] == len(batch.labels)
    assert "c.jsonl, line 1: none of its answer" in (said := capsys.readouterr().err) and "line 3: d/5.png" in said


def test_the_pushing_worlds_answers_are_what_its_pixels_show():
    questions, checked = Questions(), Counter()
    for index in range(40):
        asked = {c.group: c.turns[0] for c in questions.read(index, None)}
        frame = asked["disc colour"].media[0][0].astype(int)
        disc, square = (
            np.argwhere(m).mean(0) / 256 for m in (frame[..., 0] > 240, (frame[..., 0] < 125) & (frame[..., 1] > 160))
        )
        seen = {"square down": square[0] - 0.5, "square across": square[1] - 0.5}
        for name, value in (seen | {"disc down": disc[0] - square[0], "disc across": disc[1] - square[1]}).items():
            if name in asked:
                assert (asked[name].answer in ("Right.", "Bottom.", "Below.")) == (value > 0)
                checked[asked[name].answer] += 1
    assert len(checked) == 6


def test_label_scores_pool_their_counts():
    scores = overlap([("Red, blue", "red"), ("green", "green, red, cyan"), ("", "red")])
    assert scores == pytest.approx({"precision": 2 / 3, "recall": 2 / 5, "f1": 0.5, "iou": 2 / 6})
