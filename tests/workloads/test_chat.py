"""Chat and instruction data: its layouts, its tokens and masks, and what a job makes of it."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

from gsbp_ray.cli.main import app
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.stored import checked, unchecked
from gsbp_ray.training.inspection import inspect
from gsbp_ray.workloads.models.chat_template import unmarked
from gsbp_ray.workloads.tasks import open_task
from harness.local_run import run_locally
from tests.support.language import sentences, write_tiny_llama
from tests.support.layouts import write

MINI = {"name": "gpt-mini", "options": {"layers": 1, "width": 32}}
PAIRS = [
    (f"{n} {ask.strip()}", "naïve peer" + " block" * (n % 3)) for n, ask in enumerate(sentences(40))
]


def turns(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[n % 2], text), strict=True)) for n, text in enumerate(texts)]


LAYOUTS = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "parts": lambda q, a: {"messages": turns(*([{"type": "text", "text": t}] for t in (q, a)))},
    "as text": lambda q, a: {"messages": json.dumps(turns(q, a))},
    "sharegpt": lambda q, a: {
        "conversations": turns(q, a, roles=("human", "gpt"), keys=("from", "value"))
    },
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "lists": lambda q, a: {"prompt": turns(q), "completion": turns(q, a)[1:]},
    "question": lambda q, a: {"id": 3, "question": q, "answer": a},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a, "text": "all of it"},
}


def as_lines(path, rows):
    write(path, "".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def task_for(path, model=MINI, **fields):
    spec = JobSpec(model=model, data={"name": "text", "path": str(path), **fields})
    return open_task(spec, torch.device("cpu"))


def shown(task):
    """Each example, with its scored parts in brackets."""
    decode, found = task._family.tokenizer.decode, []
    for marked, _ in (task._examples[n] for n in range(len(task._examples))):
        edges = [0, *((marked >= 0).diff().nonzero().flatten() + 1).tolist()]
        parts = [decode(unmarked(part).tolist()) for part in marked.tensor_split(edges[1:])]
        found.append("".join(f"[{part}]" if n % 2 else part for n, part in enumerate(parts)))
    return found


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"), longest=4096)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    rows = [LAYOUTS["question"](*pair) for pair in PAIRS]
    return as_lines(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format_gives_the_same_examples(tmp_path, layout):
    rows = [LAYOUTS[layout](*pair) for pair in PAIRS]
    as_lines(tmp_path / "a.jsonl", rows)
    as_lines(tmp_path / "lines.json", rows)
    listed = json.dumps(rows, indent=2, ensure_ascii=False)
    write(tmp_path / "set/list.JSON", listed, encoding="utf-8-sig", newline="\r\n")
    write(tmp_path / "set/README.md", "About the data")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = [f"User:\n{q}\n\nAssistant:\n[{a}<|endoftext|>]" for q, a in PAIRS]
    for name in ("a.jsonl", "lines.json", "set", "a.parquet"):
        assert shown(task_for(tmp_path / name)) == expected


def test_what_is_scored_and_what_is_left_out(tmp_path):
    unweighted = turns("a", "b", "c", "d")
    unweighted[1]["weight"] = 0
    rows = [
        {"system": "Be brief.", "instruction": "Add", "input": "1 2", "output": 3},
        {"messages": turns("a", "b", "c", "d", "thanks")},
        {"messages": unweighted},
        {"prompt": turns("a", "b", "c"), "completion": "e"},
        {"messages": turns("unanswered")},
        {"prompt": "a", "completion": " "},
        {"prompt": "a", "completion": "long " * 30},
    ]
    task = task_for(as_lines(tmp_path / "a.jsonl", rows), sequence_length=100)
    assert [text.replace("<|endoftext|>", "$").replace("\n", " ") for text in shown(task)] == [
        "System: Be brief.  User: Add  1 2  Assistant: [3$]",
        "User: a  Assistant: [b$]User: c  Assistant: [d$]User: thanks  ",
        "User: a  Assistant: b$User: c  Assistant: [d$]",
        "User: a  Assistant: b$User: c  Assistant: [e$]",
    ]
    assert [(entry.reason, entry.examples) for entry in inspect(task).left_out] == [
        ("the example has no answer", ["row 5 of a.jsonl", "row 6 of a.jsonl"]),
        ("the example is over data.sequence_length, 100 tokens", ["row 7 of a.jsonl"]),
    ]


def test_other_columns_can_be_named_and_dropping_the_prompts_is_said(tmp_path, pairs):
    path = as_lines(tmp_path / "a.jsonl", [{"q": q, "a": a} for q, a in PAIRS])
    assert shown(task_for(path, prompt_column="q", answer_column="a")) == shown(task_for(pairs))
    [warning, *_] = task_for(pairs, text_column="answer", sequence_length=8).data.findings.warnings
    assert "only their answer is used" in warning


def test_a_validation_example_that_is_trained_on_is_not_scored(tmp_path):
    rows = [LAYOUTS["question"](*pair) for pair in PAIRS]
    as_lines(tmp_path / "train.jsonl", rows[:30])
    as_lines(tmp_path / "validation.jsonl", [LAYOUTS["sharegpt"](*pair) for pair in PAIRS[27:]])
    data = task_for(tmp_path).data
    assert (len(data.train), len(data.validation)) == (30, 10)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"text": "a"}, "expected line 2 of .* to have messages; .*found text"),
        ({"messages": [{"role": "bob", "content": "a"}]}, "line 2 .* has the role bob"),
        ({"messages": ["a"]}, "expected a list of messages in line 2"),
        ({"messages": turns([{"type": "image"}], "a")}, "a part that is not text"),
        ({"question": "a", "answer": {"text": "b"}}, "expected text in line 2 .* found a dict"),
    ],
)
def test_a_bad_row_is_named(tmp_path, second, message):
    with pytest.raises(SetupError, match=message):
        task_for(as_lines(tmp_path / "a.jsonl", [{"question": "a", "answer": "b"}, second]))


@pytest.mark.parametrize("template", ["smollm2", "llama3", "qwen2_5", "gemma", "phi3", "qwen3"])
def test_tokens_and_masks_are_those_of_trl(tmp_path, llama, template):
    import datasets
    import trl

    source = Path(trl.__file__).parent / f"chat_templates/{template}.jinja"
    folder = shutil.copytree(llama, tmp_path / "model")
    shutil.copy(source, folder / "chat_template.jinja")
    files = {"completion_only_loss": [LAYOUTS["lists"](*pair) for pair in PAIRS[:4]]}
    # For the others, TRL's training template renders or marks earlier turns in a way of its own.
    if template in ("smollm2", "llama3", "qwen2_5", "gemma"):
        files["assistant_only_loss"] = [
            {"messages": turns(*PAIRS[n], *PAIRS[n + 1])} for n in (0, 2)
        ]
    for option, rows in files.items():
        path = as_lines(tmp_path / f"{option}.jsonl", rows)
        settings = {"use_cpu": True, "bf16": False, "report_to": [], option: True}
        arguments = trl.SFTConfig(str(tmp_path), **settings)
        data = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path))
        theirs = trl.SFTTrainer(str(folder), arguments, train_dataset=data).train_dataset
        ours = task_for(path, {"name": f"hf:{folder}"})._examples
        assert len(ours) == len(theirs) == len(rows)
        for (marked, _), example in zip(
            map(ours.__getitem__, range(len(ours))), theirs, strict=True
        ):
            assert unmarked(marked).tolist() == example["input_ids"]
            assert marked.where(marked >= 0, -100).tolist() == example["labels"]


def test_answers_are_found_where_a_template_rewrites_earlier_turns(tmp_path, llama):
    import trl

    folder = shutil.copytree(llama, tmp_path / "model")
    shutil.copy(
        Path(trl.__file__).parent / "chat_templates/qwen3.jinja", folder / "chat_template.jinja"
    )
    rows = [{"messages": turns(n, "<think>\nhm\n</think>\n\nb", "c", "d")} for n in "12"]
    first, _ = shown(task_for(as_lines(tmp_path / "a.jsonl", rows), {"name": f"hf:{folder}"}))
    assert "assistant\n[b<|im_end|>\n]<|im_start|>user" in first
    assert first.endswith("assistant\n[<think>\n\n</think>\n\nd<|im_end|>\n]")


def test_each_answers_token_weighs_the_same_however_a_batch_is_split(pairs):
    task = task_for(pairs)
    model, places = task.build_model(), torch.arange(6)

    def gradient(parts):
        losses = (task.loss(model, task.training_batch(part)) / len(parts) for part in parts)
        return torch.autograd.grad(sum(losses), [*model.parameters()])

    torch.testing.assert_close(gradient([places]), gradient(places.split(1)))
    batch = task.training_batch(places)
    scored, logits = batch[:, 1:] >= 0, task.outputs(model, batch)
    mean = torch.nn.functional.cross_entropy(logits[scored], batch[:, 1:][scored])
    torch.testing.assert_close(task.loss(model, batch), mean)


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.full
def test_a_lora_job_on_a_bf16_base_is_exported_merged_and_asked(tmp_path, llama, pairs):
    import transformers

    base = shutil.copytree(llama, tmp_path / "base")
    published = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16)
    published.save_pretrained(base)
    spec = {
        "model": {"name": f"hf:{base}", "lora_rank": 8, "base_dtype": "bf16"},
        "data": {"name": "text", "path": str(pairs)},
        "compression": {"ratio": 10},
        "optimizer": {"lr": 0.01},
        "training": {"epochs": 10},
    }
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    assert "Assistant:\n[[naïve peer" in command("inspect", tmp_path / "spec.json")
    run = run_locally(tmp_path / "runs", **spec)
    summary = run.read_status().summary
    # The frozen, random head limits what any adapter can gain, so dense training sets the bound.
    # In so few steps, gsbp gets three quarters as far.
    dense = run_locally(tmp_path / "dense", **spec | {"compression": {"method": "dense"}})
    start, best = summary.initial_scores["eval_loss"], dense.read_status().summary.score
    assert start - summary.score > 0.7 * (start - best) > 0.7

    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    command("export", run.path, "-o", adapter)
    command("export", run.path, "-o", merged, "--merge")
    adapters = safetensors.torch.load_file(adapter / "adapter_model.safetensors")
    assert {(".lora_" in name, t.dtype) for name, t in adapters.items()} == {(True, torch.float32)}
    assert len({path.stat().st_mode for path in merged.iterdir()}) == 1
    weights = safetensors.torch.load_file(merged / "model.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    prompt = tokenizer("User:\nthe worker\n\nAssistant:\n", return_tensors="pt")["input_ids"]
    for folder in (run.path, adapter, merged):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        answer = model.generate(prompt, max_new_tokens=5, eos_token_id=tokenizer.eos_token_id)
        expected = tokenizer.decode(answer[0, prompt.shape[1] :], skip_special_tokens=True)
        assert expected
        assert command("predict", folder, "the worker", "--max-tokens", 5) == f"{expected}\n"
    for output, flags in {merged: (), adapter: ("--merge",), run.path: ()}.items():
        with pytest.raises(SetupError, match="another"):
            command("export", run.path, "-o", output, *flags)


def test_gpt_mini_exports_the_template_that_it_was_trained_with(tmp_path, pairs):
    from transformers import AutoTokenizer

    task = task_for(pairs)
    for name, content in task.model_files().items():
        (tmp_path / name).write_bytes(content)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokens = tokenizer.apply_chat_template(turns(*PAIRS[0]), return_dict=True)
    assert tokens["input_ids"] == unmarked(task._examples[0][0]).tolist()


def test_a_table_of_unknown_columns_says_how_to_name_them(tmp_path):
    pq.write_table(pa.table({"q": ["a"], "r": ["b"]}), tmp_path / "a.parquet")
    with pytest.raises(SetupError, match=r"found q, r\. Name the columns"):
        task_for(tmp_path / "a.parquet")


def test_a_stored_lora_job_goes_on_exporting_a_merged_model():
    spec = JobSpec(model={"name": "hf:a", "lora_rank": 2}, data={"name": "text", "path": "t"})
    stored = spec.model_dump(exclude={"model": {"merge_lora", "base_dtype"}, "script": True})
    assert spec.model.exports_adapter
    assert not checked(unchecked(JobSpec, stored, "spec")).model.exports_adapter
