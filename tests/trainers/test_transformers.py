"""What is particular to Hugging Face's Trainer, on a real, tiny language model."""

import os

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from gsbp_ray import SetupError
from gsbp_ray.transformers import CompressedTrainer, CompressionMixin
from harness.ranks import run_ranks
from harness.trainers import pretend_launched
from harness.trainers.recipe import flat
from tests.support.scripts import all_equal

pytestmark = pytest.mark.full


class Subclass(Trainer):
    """With arguments of its own and no others, as TRL's trainers have."""

    def __init__(self, model, args, train_dataset, eval_dataset, greeting):
        super().__init__(model, args, train_dataset=train_dataset, eval_dataset=eval_dataset)
        self.greeting = greeting


class CompressedSubclass(CompressionMixin, Subclass):
    pass


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class SaveOnRankZero(TrainerCallback):
    """As when the signal's timer runs out there first."""

    def __init__(self, manager):
        self.manager = manager

    def on_step_end(self, args, state, *_, **__):
        if state.global_step == 17 and args.process_index == 0:
            self.manager.execute_jit_checkpoint()


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    return LlamaForCausalLM(config)


def with_lora():
    return get_peft_model(llama(), LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.1))


def trained(model):
    return flat(
        p
        for name, p in model.named_parameters()
        if "lora" in name or not hasattr(model, "peft_config")
    )


def trainer_of(kind, model, folder, changes=None, **keywords):
    counting = [{"input_ids": (t := torch.arange(n, n + 12) % 64), "labels": t} for n in range(128)]
    settings = {"use_cpu": True, "max_steps": 24, "learning_rate": 0.01, "disable_tqdm": True}
    settings |= {"eval_strategy": "steps", "eval_steps": 10, "save_steps": 10, "report_to": []}
    arguments = TrainingArguments(folder, **settings | (changes or {}))
    return kind(model, arguments, train_dataset=counting, eval_dataset=counting[:16], **keywords)


def scenarios(rank, folder):
    pretend_launched()
    found = {}
    for name, make in {"tied": llama, "lora": with_lora}.items():
        weights = []
        for checkpoint in None, str(folder / name / "checkpoint-10"):
            changes = {"gradient_checkpointing": True}
            changes["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
            trainer = trainer_of(
                CompressedTrainer, make(), folder / name, changes, ratio=30, delay=1
            )
            trainer.train(checkpoint)
            weights.append(trained(trainer.model))
        if rank == 0:  # alone, as scripts do after training
            trainer.save_model(str(folder / name / "final"))
        found[name] = weights, trainer.stats(), trainer.evaluate()["eval_loss"]

    worst = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    trainer = trainer_of(
        CompressedSubclass, llama(), folder / "best", worst, greeting="hi", delay=1
    )
    trainer.train()
    found["best"] = trainer.greeting, trainer.state.best_metric, trainer.evaluate()["eval_loss"]
    found["best weights"] = trained(trainer.model)

    trainer = trainer_of(CompressedTrainer, llama(), folder / f"disk of {rank}", worst)
    trainer.train()
    found["own disks"] = trainer.state.best_metric, trainer.evaluate()["eval_loss"]

    streamed = {"eval_strategy": "no", "save_strategy": "no", "max_steps": 4}
    listed, trainer = (trainer_of(CompressedTrainer, llama(), folder / n, streamed) for n in "ls")
    listed.train()
    listed_bytes = listed.stats().other_bytes
    trainer.train_dataset, held_out = Stream(trainer.train_dataset), trainer.train_dataset[:19]
    trainer.train()
    before = trainer.stats().other_bytes
    predicted = len(trainer.predict(Stream(held_out)).predictions)
    dispatched = before - listed_bytes
    found["stream"] = dispatched, predicted, trainer.stats().other_bytes - before
    return found


def saved_on_a_signal(rank, folder):
    pretend_launched()
    on_signal = {"enable_jit_checkpoint": True, "metric_for_best_model": "loss"}
    trainer = trainer_of(CompressedTrainer, llama(), folder / "signal", on_signal)
    [callback] = (c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
    trainer.add_callback(SaveOnRankZero(callback.jit_manager))
    trainer.train()
    again = trainer_of(CompressedTrainer, llama(), folder / "after the signal")
    again.train(str(folder / "signal" / "checkpoint-17"))
    return trainer.evaluate()["eval_loss"], again.evaluate()["eval_loss"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("transformers")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_ranks(2, scenarios, folder)


@pytest.mark.parametrize("name", ["tied", "lora"])
def test_it_learns_resumes_in_mid_epoch_and_saves_the_global_weights(ranks, folder, name):
    final = folder / name / "final"
    saved = (
        PeftModel.from_pretrained(llama(), final)
        if name == "lora"
        else LlamaForCausalLM.from_pretrained(final)
    )
    assert all_equal([*ranks[0][name][0], *ranks[1][name][0], trained(saved)])
    _, stats, loss = ranks[0][name]
    assert stats.dense_bytes == 24 * 4 * len(trained(saved))
    assert stats.compression_ratio >= 30
    assert loss < 3.6  # from 4.16


def test_a_subclass_ends_with_the_best_model_as_it_was_scored(ranks):
    greeting, best, loss = ranks[0]["best"]
    assert (greeting, loss) == ("hi", best)
    assert all_equal([found["best weights"] for found in ranks])


def test_the_best_model_reaches_ranks_that_share_no_disk(ranks):
    best, loss = ranks[0]["own disks"]
    assert loss == best


def test_a_stream_is_not_sent_for_training_and_is_counted_for_validation(ranks):
    in_training, predicted, in_validation = ranks[0]["stream"]
    assert in_training <= 0  # beyond what a list of the same samples takes
    assert predicted == 19
    assert in_validation >= 19 * 12 * 8  # half of the ids and of the labels


@pytest.mark.skipif(
    not hasattr(TrainingArguments, "enable_jit_checkpoint"), reason="new in transformers 5"
)
def test_a_checkpoint_that_one_rank_saves_on_a_signal_resumes(folder):
    whole, resumed = run_ranks(2, saved_on_a_signal, folder)[0]
    assert resumed < 1.3 * whole  # the shared momentum, which is a few steps' worth, starts afresh


def alone(rank, folder):
    torch.distributed.destroy_process_group()
    assert "RANK" not in os.environ
    trainer = trainer_of(CompressedTrainer, llama(), folder, {"max_steps": 2})
    return trainer.train().global_step, trainer.stats().compression_ratio


def test_a_single_process_has_nothing_to_exchange(tmp_path):
    assert run_ranks(1, alone, tmp_path) == [(2, None)]


def test_the_mixin_after_the_trainer_is_refused():
    with pytest.raises(SetupError, match="put CompressionMixin before the trainer"):
        type("Mine", (Trainer, CompressionMixin), {})
