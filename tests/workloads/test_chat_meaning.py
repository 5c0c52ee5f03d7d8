"""Nothing that a chat's row says is dropped in silence, by the reader or by the template."""

import bz2
import gzip
import json
import re
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jinja2 import TemplateError

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.training.inspection import inspect
from gsbp_ray.workloads.data.conversations import read_conversation
from gsbp_ray.workloads.data.rows import Row
from gsbp_ray.workloads.models.chat_template import (
    UnfitTemplateError,
    render_conversation,
    tokenize_chats,
    unmarked,
)
from gsbp_ray.workloads.models.hugging_face import HubTokenizer
from gsbp_ray.workloads.models.tokenizers import ByteTokenizer
from tests.workloads.test_chat import as_lines, shown, task_for, turns

CALL = {"name": "dim", "arguments": {"room": "PORCH"}}
TOOL = {
    "name": "dim",
    "description": "Dims a lamp.",
    "parameters": {
        "type": "object",
        "properties": {"room": {"type": "string", "description": "Its room."}},
        "required": ["room"],
    },
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def read(row, **fields):
    return read_conversation(Row(row, "row 1", 0), DataSpec(name="text", path="a", **fields))


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"instruction": "a", "input": "b", "response": "c"}, ["a\n\nb", "c"]),
        ({"Question": "a", "Context": "b", "ANSWER": "c"}, ["a\n\nb", "c"]),
        ({"input": "a", "output": "b", "system_prompt": "s"}, ["s", "a", "b"]),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, [*"abcd"]),
        ({"prompt": "a", "chosen": "b", "rejected": "x"}, [*"ab"]),
        ({"prompt": "a", "chosen": turns("a", "b"), "rejected": turns("a", "x")}, [*"ab"]),
        ({"prompt": "a", "messages": turns("a", "b"), "prompt_id": 7, "label": True}, [*"ab"]),
        (
            {"messages": turns([{"type": "input_text", "text": "a"}], [{"text": "b"}, "c"])},
            ["a", "bc"],
        ),
    ],
)
def test_the_usual_columns_are_read(row, texts):
    conversation, _ = read(row)
    assert [message["content"] for message in conversation.messages] == texts
    assert conversation.answers == [len(texts) - 1]


@pytest.mark.parametrize(
    "calling",
    [
        turn("assistant", None, function_call=CALL | {"arguments": '{"room": "PORCH"}'}),
        turn("assistant", "", tool_calls=json.dumps([CALL])),
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_every_spelling_of_a_tool_call_gives_the_same(calling):
    usual = turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
    assert read({"messages": [turn("user", "a"), calling]})[0].messages[1] == usual


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"question": "a", "answer": "b", "passage": "c"}, "passage"),
        ({"question": "a", "answer": "b", "label": 0}, "label"),
        ({"messages": turns("a", "b", "c"), "completion": "d"}, "completion"),
        ({"messages": [turn("system", "s"), *turns("a", "b")], "system": "other"}, "system"),
        ({"messages": [turn("user", "a"), turn("assistant", "b", train=False)]}, "train"),
        ({"prompt": "a", "response": "b", "rejected": "b"}, "rejected"),
    ],
)
def test_what_could_carry_meaning_is_refused_until_it_is_ignored(row, name):
    with pytest.raises(SetupError, match=f"'{name}', which would not be trained on"):
        read(row)
    [note] = read(row, ignore_columns=[name])[1]
    assert f"'{name}' is not used" in note


def test_ids_and_rejected_answers_are_counted_in_any_format(tmp_path):
    rows = [{"id": n, "prompt": "a", "completion": f"b{n}", "label": n != 1} for n in range(3)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in tmp_path / "a.parquet", as_lines(tmp_path / "a.jsonl", rows):
        task = task_for(path)
        assert [text[-16:-14] for text in shown(task)] == ["b0", "b2"]
        [rejected] = (report := inspect(task)).left_out
        assert (rejected.count, "bad answer" in rejected.reason) == (1, True)
        assert (
            f"In 2 examples, such as row 1 of {path.name}, the column 'id' is not used."
            in report.warnings
        )


LINES = b'{"prompt": "a, \\"b\\"", "completion": "c\\nd"}\n{"prompt": "e", "completion": "007"}\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.jsonl.gz", gzip.compress(LINES)),
        ("train.json.BZ2", bz2.compress(LINES)),
        ("train.jsonl.zst", pa.compress(LINES, "zstd", asbytes=True)),
        ("train.csv", b'prompt,completion\n"a, ""b""","c\nd"\ne,007\n'),
        (
            "train.csv",
            b'\xef\xbb\xbfsep=;\r\nPrompt;Completion\r\n"a, ""b""";"c\r\nd"\r\ne;007\r\n;\r\n',
        ),
        ("train.tsv.gz", gzip.compress(b'\tprompt\tcompletion\n0\ta, "b"\t"c\nd"\n1\te\t007')),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_packed_file_or_a_table_is_read_and_not_its_notes(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "README.md").write_text("About these chats. " * 100)
    assert shown(task_for(tmp_path)) == [
        'User:\na, "b"\n\nAssistant:\n[c\nd<|endoftext|>]',
        "User:\ne\n\nAssistant:\n[007<|endoftext|>]",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.arrow", b"?", "files beside its notes; found README.md, train.arrow"),
        ("train.jsonl.xz", b"?", "unpack it first"),
        ("train.jsonl.gz", gzip.compress(LINES)[:-12], "cannot unpack"),
        ("chats.txt", LINES, "not prose: give it the suffix .jsonl"),
        ("train.csv", b'prompt,completion\na,b\nc,"d\ne,f\n', "row 2 .* quote left open"),
        ("train.csv", b"prompt,completion\na,b,c\n", "row 1 .* has 3 cells"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_notes_do_not_stand_in_for_a_file_that_cannot_be_read(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "README.md").write_text("About these chats. " * 100)
    with pytest.raises(SetupError, match=message):
        task_for(tmp_path)


# Words in capitals are the answers'. Those with a digit are what the model is only given.
CHATS = {
    "plain": {"messages": turns("ask1", "FIRST", "ask2", "SECOND")},
    "system": {"messages": [turn("system", "rule1"), *turns("ask1", "FIRST", "ask2", "SECOND")]},
    "tool": {
        "messages": [
            turn("user", "ask1"),
            turn("assistant", None, tool_calls=[{"type": "function", "function": CALL}]),
            turn("tool", "result1"),
            turn("assistant", "FIRST"),
        ],
        "tools": [TOOL],
    },
    "reasoning": {"messages": [turn("user", "ask1"), turn("assistant", "FIRST", thinking="HMM")]},
}
TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "_training" not in path.stem)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("bytes")
    for name, content in ByteTokenizer().files().items():
        (folder / name).write_bytes(content)
    return HubTokenizer(AutoTokenizer.from_pretrained(folder))


def tokens_of(chat, tokenizer):
    rendered, _ = render_conversation(read(chat)[0], tokenizer)
    return next(tokenize_chats([rendered], tokenizer))


def given_and_scored(tokenizer, template, chat):
    tokenizer.inner.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    marked = tokens_of(chat, tokenizer)
    return [
        tokenizer.decode(unmarked(marked[(marked >= 0) == is_scored]).tolist())
        for is_scored in (False, True)
    ]


@pytest.mark.parametrize("template", NAMES)
def test_each_of_trls_templates_masks_rightly_or_is_refused_with_the_cause(tokenizer, template):
    refusals = {}
    for kind, chat in CHATS.items():
        try:
            given, scored = given_and_scored(tokenizer, template, chat)
        except (UnfitTemplateError, TemplateError) as error:
            refusals[kind] = str(error)
        else:
            for word in re.findall(r"\b[A-Z]{3,}\b|\b[a-z]+\d\b", json.dumps(chat)):
                assert (word in given, word in scored) == (word.islower(), word.isupper()), word
            assert '\\"' not in scored
    causes = {
        "system": "(?i)system|roles must alternate",
        "tool": "drops (a tool|the description)|roles must alternate|Only user|role 'tool'",
        "reasoning": "drops the reasoning",
    }
    assert all(re.search(causes[kind], text) for kind, text in refusals.items()), refusals


@pytest.mark.parametrize(
    "template", ["qwen3", "qwen3_5_think", "gemma4", "llama3_1", "mistral_nemo"]
)
def test_templates_that_know_tools_take_a_plain_call(tokenizer, template):
    assert "PORCH" in given_and_scored(tokenizer, template, CHATS["tool"])[1]


def test_a_template_that_drops_a_call_is_refused(tokenizer):
    with pytest.raises(UnfitTemplateError, match="drops a tool call in message 2"):
        given_and_scored(tokenizer, "smollm2", CHATS["tool"])


def test_the_work_on_a_chat_grows_as_its_length():
    class Counting(ByteTokenizer):
        characters = 0

        def render(self, *arguments):
            self.characters += len(text := super().render(*arguments))
            return text

    (counting := Counting()).prepare_for_chat()
    tokens = tokens_of({"messages": turns(*["word " * 40] * 400)}, counting)
    assert (tokens >= 0).sum() == 200 * 201
    assert counting.characters < 5 * len(tokens)
