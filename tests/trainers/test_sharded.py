"""FSDP2 inside each of two nodes, under the trainers.

Accelerate turns FSDP on only for GPUs, so these tests set its state as it would be there.
"""

import functools
import os

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from gsbp_ray.accelerate import CompressedAccelerator
from gsbp_ray.compression.replica.sharding import local_part, reshard, whole_of
from gsbp_ray.lightning import CompressedShardedStrategy
from gsbp_ray.transformers import CompressedTrainer
from harness.ranks import run_ranks
from harness.sites import LiveHub
from harness.trainers import pretend_launched
from tests.support.marks import needs_fsdp
from tests.support.scripts import all_equal

pytestmark = [
    pytest.mark.full,
    needs_fsdp,
]
STEPS, SAVED_AT = 12, 6
TOKENS = (
    torch.randint(50, (STEPS * 16, 1), generator=torch.Generator().manual_seed(0))
    + torch.arange(12)
) % 50
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 101, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=51, num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def on_nodes_of_two():
    rank = dist.get_rank()
    node = {
        "LOCAL_RANK": rank % 2,
        "LOCAL_WORLD_SIZE": 2,
        "GROUP_RANK": rank // 2,
        "NODE_RANK": rank // 2,
    }
    os.environ |= {name: str(value) for name, value in node.items()}
    pretend_launched()


def as_on_gpus():
    plain = AcceleratorState.__init__

    def make(state, *arguments, fsdp_plugin=None, **keywords):
        plain(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = make


def with_accelerate(folder, resumes, **options):
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", sync_module_states=None
    )
    accelerator, model = CompressedAccelerator(cpu=True, fsdp_plugin=plugin, **options), llama()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ROWS, 4))
    if resumes:
        accelerator.load_state(folder / "saved")
    for step, batch in enumerate(loader, 1):
        if step > SAVED_AT * resumes:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        if step == SAVED_AT and not resumes:
            accelerator.save_state(folder / "saved")
    accelerator.finish()
    return model, accelerator.stats()


def with_transformers(folder, resumes, **options):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=4,
        max_steps=STEPS,
        learning_rate=0.01,
        save_steps=SAVED_AT,
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        disable_tqdm=True,
        report_to=[],
    )
    trainer = CompressedTrainer(llama(), arguments, train_dataset=ROWS, **options)
    trainer.train(str(folder / f"checkpoint-{SAVED_AT}") if resumes else None)
    return trainer.model, trainer.stats()


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def configure_model(self):
        for part in *self.model.model.layers, self.model:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def with_lightning(folder, resumes, **options):
    strategy, module = CompressedShardedStrategy(**options), Module()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        num_nodes=dist.get_world_size() // 2,
        strategy=strategy,
        max_epochs=2,
        callbacks=pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(ROWS[: len(ROWS) // 2], 4)
    trainer.fit(module, loader, ckpt_path=folder / "epoch=0.ckpt" if resumes else None)
    return module.model, strategy.stats()


def work(rank, train, folder, resumes=(False,), **options):
    on_nodes_of_two()
    as_on_gpus()
    found = []
    for each in resumes:
        AcceleratorState._reset_state(True)
        model, stats = train(folder, each, ratio=20, **options)
        reshard(model)
        held = sum(local_part(p).numel() for p in model.parameters())
        weights = torch.cat([whole_of(p).detach().flatten() for p in model.parameters()])
        with torch.no_grad():
            found.append((weights, held, stats, float(model(TOKENS, labels=TOKENS).loss)))
    return found


TRAINERS = pytest.mark.parametrize("train", [with_accelerate, with_transformers, with_lightning])


@TRAINERS
def test_nodes_shard_inside_compress_between_and_resume_exactly(tmp_path, train):
    ranks = run_ranks(4, work, train, tmp_path, (False, True))
    assert all_equal([weights for runs in ranks for weights, *_ in runs])
    weights, held, stats, loss = ranks[0][0]
    assert held == pytest.approx(len(weights) / 2, rel=0.02)
    assert (stats.steps, stats.replicas) == (STEPS, 2)
    assert stats.compression_ratio >= 20
    assert loss < 2  # from 3.9


@TRAINERS
def test_a_sharded_trainer_is_a_site(tmp_path, train):
    with LiveHub(tmp_path / "hub", min=1) as hub:
        [(weights, held, _, loss)], _ = run_ranks(
            2, functools.partial(work, join=hub.code), train, tmp_path
        )
        hub.process.result()
        assert weights.double().sum() == pytest.approx(
            sum(t.double().sum() for t in hub.weights().values())
        )
    assert held == pytest.approx(len(weights) / 2, rel=0.02)
    assert loss < 2
