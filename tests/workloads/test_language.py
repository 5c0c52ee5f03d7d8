import json
import math
import shutil
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.workloads.data import documents
from gsbp_ray.workloads.data.sources import text as text_source
from gsbp_ray.workloads.generation import save_merged
from gsbp_ray.workloads.tasks import open_task
from harness.local_run import continue_locally, create_run, load_model, run_locally
from tests.support.language import sentences, text_data, write_tiny_llama
from tests.support.layouts import write

SMALL = {"name": "gpt-mini", "options": {"layers": 1, "width": 64}}
DOCUMENTS = ["".join(sentences(3, seed)) for seed in range(4)]


def task_for(path, model=SMALL, roots=None, **fields):
    data = {"name": "text", "path": str(path), "sequence_length": 8, **fields}
    return open_task(JobSpec(model=model, data=data), torch.device("cpu"), roots)


def tokens_of(task):
    return task.data.train._whole._tokens.tolist()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return text_data(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_every_format_gives_the_same_tokens(tmp_path, saved):
    for number, document in enumerate(DOCUMENTS):
        write(tmp_path / f"plain/{number}.TXT", document, **saved)
    rows = [{"id": 1, "text": text} for text in (*DOCUMENTS, "", None)]
    write(tmp_path / "rows.jsonl", "\n\n".join(map(json.dumps, rows)), **saved)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet", row_group_size=3)
    expected = [token for document in DOCUMENTS for token in (*document.encode(), 256)]
    for name in ("plain", "rows.jsonl", "rows.parquet"):
        task = task_for(tmp_path / name)
        assert tokens_of(task) == expected
        assert sum(entry.count for entry in task.data.findings.left_out()) == 2 * (name != "plain")


def test_splits_by_name_but_not_by_a_documents_subject(tmp_path):
    for name in ("set/train-0.txt", "set/valid.txt", "set/test.txt"):
        write(tmp_path / name, DOCUMENTS[0] * (3 if "train" in name else 1))
    for number, name in enumerate(("train_wreck", "unit_test", "poems")):
        write(tmp_path / f"books/{name}.txt", f"{number}{DOCUMENTS[0][1:]}")
    split, books = task_for(tmp_path / "set").data, task_for(tmp_path / "books").data
    assert len(split.train) // len(split.validation) == 3
    assert [entry.examples for entry in split.findings.left_out()] == [["test.txt"]]
    assert len(books.train) + len(books.validation) == len(split.train)


def test_text_is_tokenised_once_and_never_whole_in_memory(tmp_path, monkeypatch):
    write(path := tmp_path / "long.txt", DOCUMENTS[0] * 200_000)
    tracemalloc.start()
    task = task_for(path, sequence_length=1024)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5
    assert len(task.data.validation) == 128
    monkeypatch.setattr(text_source, "_tokenize", None)
    assert len(task_for(path, sequence_length=512).data.validation) == 256


def test_cutting_a_file_into_pieces_changes_no_token(tmp_path, llama, monkeypatch):
    write(tmp_path / "a.txt", whole := "".join(sentences(99)).replace(" a ", "   a\n\n  "))
    monkeypatch.setattr(documents, "PIECE", 50)
    task = task_for(tmp_path / "a.txt", {"name": f"hf:{llama}"})
    tokenizer = task._family.tokenizer.inner
    assert tokens_of(task) == [*tokenizer(whole)["input_ids"], tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "é".encode("utf-16") * 20, "a.txt is not UTF-8"),
        ("a.txt", b"short", "gave 6 tokens, and one sequence takes 9"),
        ("a.jsonl", b'{"text": "a"}\n{"text', "line 2 of .* is not JSON"),
        ("a.jsonl", b'{"prompt": "a"}', "found prompt. Name the columns of examples"),
        ("a.jsonl", b'{"text": ["a"]}', "found a list"),
        ("a.parquet", b"PAR", "as Parquet"),
    ],
)
def test_bad_text_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=message):
        task_for(tmp_path / name)


def loss_from_pretrained(run):
    """Of the run's folder, as a user of transformers would load it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, info = AutoModelForCausalLM.from_pretrained(run.path, output_loading_info=True)
    assert not any(info.values())
    task = open_task(run.read_run().spec, torch.device("cpu"))
    [expected] = task._family.tokenizer.encode([sample := f" {DOCUMENTS[0]}\t€"])
    assert AutoTokenizer.from_pretrained(run.path)(sample)["input_ids"] == list(expected)
    batch = task.validation_batch(torch.arange(len(task.data.validation)))
    with torch.no_grad():
        logits = model(batch[:, :-1]).logits
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()))


def test_gpt_mini_learns_and_loads_as_gpt2(tmp_path, text):
    training = {"max_steps": 150, "eval_every_steps": 50}
    run = run_locally(tmp_path, model=SMALL, data=text, training=training)
    summary, last = run.read_status().summary, list(run.metrics.read())[-1]
    loss = summary.scores["eval_loss"]
    assert loss < 1.2, "knowing only how often each byte comes gives 2.8"
    assert summary.scores == {"eval_loss": last.eval_loss, "perplexity": math.exp(loss)}
    assert (summary.accuracy, summary.compression_ratio >= 100) == (None, True)
    assert last.tokens_per_s == pytest.approx(2 * 16 * 32 * 1000 / last.step_ms)
    assert loss_from_pretrained(run) == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(load_model(run, "best"), load_model(run))  # lower is better


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 8}], ids=["whole", "lora"])
def test_a_hugging_face_model_trains_resumes_and_loads(tmp_path, text, llama, settings):
    spec = {
        "model": {"name": f"hf:{llama}", **settings},
        "data": text,
        "compression": {"ratio": 20},
        "optimizer": {"lr": 0.01},
        "training": {"max_steps": 20},
        "checkpoint": {"every_steps": 10},
    }
    run = continue_locally(continue_locally(create_run(tmp_path, **spec), last_step=10))
    summary, start = (
        run.read_status().summary,
        safetensors.torch.load_file(llama / "model.safetensors"),
    )
    assert summary.score < math.log(320) - 0.3
    assert loss_from_pretrained(run) == pytest.approx(summary.score, abs=1e-5)
    embedding = load_model(run).get(name := "model.embed_tokens.weight")
    assert embedding is None if settings else not torch.equal(embedding, start[name])
    assert summary.initial_scores["eval_loss"] == pytest.approx(math.log(320), abs=0.1)
    torch.testing.assert_close(
        load_model(run), load_model(run_locally(tmp_path, **spec)), rtol=0, atol=0
    )


@pytest.mark.parametrize("merges", [True, False])
@pytest.mark.parametrize("kind", ["Mixtral", "Qwen2Moe", "GPT2"])
def test_an_export_with_lora_computes_what_the_trained_model_does(
    tmp_path, text, llama, kind, merges
):
    import peft
    import transformers

    sizes = {"vocab_size": 320, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind != "GPT2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2}
    if kind == "Qwen2Moe":
        sizes |= {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 8}
    start, auto = shutil.copytree(llama, tmp_path / "start"), transformers.AutoModelForCausalLM
    published = auto.from_config(getattr(transformers, f"{kind}Config")(**sizes))
    published.generation_config.repetition_penalty = 1.3
    published.save_pretrained(start)

    task = task_for(text["path"], {"name": f"hf:{start}", "lora_rank": 2, "merge_lora": merges})
    model, batch = task.build_model().eval(), task.validation_batch(torch.arange(4))
    adapters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert any("experts" in name for name in adapters) == (kind != "GPT2")
    for parameter in adapters.values():
        torch.nn.init.normal_(parameter, std=0.3)
    (export := tmp_path / "export").mkdir()
    for name, content in task.model_files().items():
        (export / name).write_bytes(content)
    weights = {name: t.contiguous() for name, t in task.exported_state(model).items()}
    name = f"{'adapter_' * (not merges)}model.safetensors"
    safetensors.torch.save_file(weights, export / name, task.model_metadata())
    if not merges:
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(export)
        torch.testing.assert_close(task.outputs(adapted, batch), task.outputs(model, batch))
        save_merged(export, export := tmp_path / "merged")
    loaded, info = auto.from_pretrained(export, output_loading_info=True)
    assert not any(info.values())
    assert loaded.generation_config.repetition_penalty == 1.3
    torch.testing.assert_close(task.outputs(loaded, batch), task.outputs(model, batch))


def test_a_model_from_its_configuration_with_options(text, llama):
    options = {"num_hidden_layers": 1, "tie_word_embeddings": "no"}
    model = {"name": f"hf:{llama}", "pretrained": False, "options": options}
    built = task_for(text["path"], model).build_model()
    start = safetensors.torch.load_file(llama / "model.safetensors")["model.embed_tokens.weight"]
    assert len(built.model.layers) == 1
    assert built.lm_head.weight is not built.model.embed_tokens.weight
    assert not torch.equal(built.model.embed_tokens.weight, start)


def test_a_models_own_code_runs_only_on_request(tmp_path, text, llama, monkeypatch):
    import transformers.dynamic_module_utils as modules

    monkeypatch.setattr(modules, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, flag = shutil.copytree(llama, tmp_path / "theirs"), tmp_path / "ran"
    own = {"model_type": "theirs", "auto_map": {"AutoConfig": "own.Config"}}
    write(folder / "config.json", json.dumps(json.loads((llama / "config.json").read_text()) | own))
    code = f"from transformers import LlamaConfig\nopen({str(flag)!r}, 'w').close()\n"
    write(folder / "own.py", f"{code}class Config(LlamaConfig): ...\n")
    with pytest.raises(SetupError, match=r"only with model\.trust_remote_code"):
        task_for(text["path"], {"name": f"hf:{folder}"})
    with pytest.raises(SetupError, match="has no trust_remote_code"):
        task_for(text["path"], {"name": f"hf:{llama}", "options": {"trust_remote_code": True}})
    assert not flag.exists()
    task_for(text["path"], {"name": f"hf:{folder}", "trust_remote_code": True})
    assert flag.exists()


def test_model_folders_keep_to_the_data_roots(tmp_path, llama, monkeypatch):
    data, roots = text_data(tmp_path, 20), [str(tmp_path)]
    monkeypatch.chdir(llama.parent)
    for name in (llama, llama.name):
        with pytest.raises(SetupError, match=r"outside the data roots|there is no"):
            task_for(data["path"], {"name": f"hf:{name}"}, roots)
    shutil.copytree(llama, tmp_path / "inside")
    assert task_for(data["path"], {"name": "hf:inside"}, roots).tokens_per_sample == 8
    index = {"weight_map": {"a": str(llama / "model.safetensors")}}
    write(tmp_path / "inside/model.safetensors.index.json", json.dumps(index))
    with pytest.raises(SetupError, match="outside the data roots"):
        task_for(data["path"], {"name": "hf:inside"}, roots)


def test_what_a_model_cannot_do_is_refused(tmp_path, text, llama):
    from transformers import BertConfig

    encoder = shutil.copytree(llama, tmp_path / "encoder")
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    BertConfig(vocab_size=320, initializer_range=1.0, **sizes).save_pretrained(encoder)
    ours = {"name": f"hf:{llama}", "lora_rank": 2}
    for message, model in {
        "looks ahead": {"name": f"hf:{encoder}", "pretrained": False},
        "has no layer attn": ours | {"lora_targets": ["q_proj", "attn"]},
        "lm_head is tied": ours | {"lora_targets": ["lm_head"]},
        "a multiple of its heads": {"name": "gpt-mini", "options": {"heads": 3}},
    }.items():
        with pytest.raises(SetupError, match=message):
            task_for(text["path"], model).build_model()
    with pytest.raises(SetupError, match="takes at most 64"):
        task_for(text["path"], ours, sequence_length=65)


def test_the_defaults_follow_the_model_and_yield_to_the_user():
    def settings(**sections):
        spec = JobSpec(data={"name": "text", "path": "t"}, **sections)
        assert JobSpec.model_validate(spec.model_dump()) == spec
        return spec.optimizer.name, spec.optimizer.lr, spec.training.max_steps

    assert settings() == ("adamw", 0.003, 1000)
    assert settings(training={"epochs": 2}, optimizer={"name": "sgd"}) == ("sgd", 0.1, None)
    assert settings(model={"name": "hf:gpt2"}) == ("adamw", 0.0001, None)
    assert settings(model={"name": "hf:gpt2", "lora_rank": 4})[1] == 0.0005
