"""The trainers' own scripts for DDP under `gsbp run`, and TRL's waits for the link."""

import json
import os
import socket
import subprocess
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from gsbp_ray.transport import script_calls
from harness.ranks import run_ranks
from harness.service import BIN, clean_environment
from harness.trainers import pretend_launched
from tests.support.language import sentences, write_tiny_llama
from tests.support.scripts import all_equal, batch, flat, loss_of, mlp
from tests.takeover.hooked import take_over, totals

pytestmark = pytest.mark.full


def score(model):
    return float(loss_of(model, 999, 999, 2000).detach())


def samples():
    return [{"inputs": x, "labels": y} for x, y in zip(*batch(0, 0, 1280), strict=True)]


def with_accelerate(folder, epochs):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), mlp()
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), 0.003))
    model, loader = accelerator.prepare(model, torch.utils.data.DataLoader(samples(), 16))
    if os.listdir(folder):
        accelerator.load_state(folder)
    for rows in loader:
        accelerator.backward(
            torch.nn.functional.cross_entropy(model(rows["inputs"]), rows["labels"])
        )
        optimizer.step()
        optimizer.zero_grad()
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        accelerator.save_state(folder)
    return flat(model.eval()), score(model.module), totals()


def with_lightning(folder, epochs):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, rows, _):
            self.seen = totals()
            return torch.nn.functional.cross_entropy(self.net(rows["inputs"]), rows["labels"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.003)

    (module := Module()).net, path = mlp(), folder / "last.ckpt"
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = "ddp_find_unused_parameters_true"
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=epochs, **quiet
    )
    trainer.fit(
        module,
        torch.utils.data.DataLoader(samples(), 16),
        ckpt_path=path if path.exists() else None,
    )
    trainer.save_checkpoint(path)
    return flat(module), score(module.net), module.seen


def with_a_trainer(folder, epochs):
    from transformers import Trainer, TrainingArguments

    class Own(Trainer):
        def __init__(self, *arguments, ratio, **keywords):
            super().__init__(*arguments, **keywords)
            self.ratio = ratio

        def compute_loss(self, model, rows, **_):
            return torch.nn.functional.cross_entropy(model(rows["inputs"]), rows["labels"])

    settings = {"learning_rate": 0.003, "lr_scheduler_type": "constant", "save_strategy": "epoch"}
    settings |= {"use_cpu": True, "remove_unused_columns": False, "per_device_train_batch_size": 16}
    arguments = TrainingArguments(str(folder), num_train_epochs=epochs, report_to=[], **settings)
    trainer = Own(model := mlp(), arguments, train_dataset=samples(), ratio="its own")
    trainer.train(resume_from_checkpoint=epochs > 1)
    assert (trainer.ratio, type(trainer).__name__) == ("its own", "Own")
    return flat(model), score(model), totals()


def train(rank, script, is_taken_over, *arguments):
    pretend_launched()
    if is_taken_over:
        take_over()
    return script(*arguments)


@pytest.mark.parametrize("script", [with_accelerate, with_lightning, with_a_trainer])
def test_it_is_compressed_and_shares_its_checkpoints_with_ddp(script, tmp_path):
    losses = []
    for epochs, is_taken_over in enumerate([True, False, True], start=1):
        weights, (loss, _), (stats, _) = zip(
            *run_ranks(2, train, script, is_taken_over, tmp_path, epochs), strict=True
        )
        assert all_equal(weights)
        assert [round(each.compression_ratio, -2) for each in stats] == [100] * is_taken_over
        losses.append(loss)
    assert losses[0] < 0.55  # from 1.39
    assert max(losses[1:]) < 0.8 * losses[0]


class Calls:
    def __init__(self):
        self.count = 0
        script_calls.listen(self.note)

    def note(self, *_):
        self.count += 1


def tune(rank, kind, model, folder, waits):
    """Returns the log, and how many collective calls each step has made."""
    pretend_launched()
    take_over(every=3, delay=2, ratio=20)
    import datasets
    import transformers
    import trl

    from gsbp_ray.transformers import CompressionMixin

    if waits:
        del CompressionMixin.compute_loss, CompressionMixin.get_batch_samples
    lines = sentences(300)
    rows = [{"text": text} for text in lines]
    if kind == "DPO":
        rows = [{"prompt": a, "chosen": " " + a, "rejected": " " + b} for a, b in pairwise(lines)]
    calls, counts = Calls(), []

    class Count(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            counts.append(calls.count)

    settings = {"max_steps": 40, "logging_steps": 20, "gradient_accumulation_steps": 2}
    settings |= {"use_cpu": True, "bf16": False, "per_device_train_batch_size": 2, "report_to": []}
    arguments = getattr(trl, f"{kind}Config")(str(folder), learning_rate=0.001, **settings)
    data = datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{kind}Trainer")(
        str(model), args=arguments, train_dataset=data, callbacks=[Count()]
    )
    trainer.train()
    dist.barrier()
    return flat(trainer.model), trainer.state.log_history[:2], (counts[-1] - counts[21]) / 18


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_no_longer_waits_in_every_step_and_trains_the_same(kind, tmp_path):
    model = write_tiny_llama(tmp_path / "model")
    ours, plain = (run_ranks(2, tune, kind, model, tmp_path, waits)[0] for waits in (False, True))
    assert torch.equal(ours[0], plain[0])
    assert ours[2] < 0.5 < 8 < plain[2]
    for logged, expected in zip(ours[1], plain[1], strict=True):
        for name in "loss", "num_tokens":
            assert logged[name] == expected[name]
        assert logged["entropy"] == pytest.approx(expected["entropy"], rel=0.01)


def test_trls_own_command_is_compressed(tmp_path):
    model, data = write_tiny_llama(tmp_path / "model"), tmp_path / "data"
    data.mkdir()
    (data / "train.jsonl").write_text(
        "".join(f"{json.dumps({'text': t})}\n" for t in sentences(200))
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"model_name_or_path": model, "dataset_name": data, "output_dir": tmp_path / "out"}
    settings |= {"use_cpu": True, "bf16": False, "max_steps": 20, "report_to": "none"}
    flags = [str(word) for name, value in settings.items() for word in (f"--{name}", value)]
    launch = (
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        str(port),
    )
    variables = {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run(
        [BIN / "gsbp", "run", "--", BIN / "trl", "sft", *launch, *flags],
        env=clean_environment(**variables, GLOO_SOCKET_IFNAME=socket.if_indextoname(1)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "weights of LlamaForCausalLM that AdamW trains" in done.stderr
    assert "in the steps alone" in done.stderr
    assert (tmp_path / "out/model.safetensors").exists()
