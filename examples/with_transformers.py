"""Hugging Face's Trainer with compression. Run with `torchrun --nproc-per-node 2`."""

from task import data_set, has_gpus, make_model, report
from torch import nn
from transformers import TrainingArguments

from gsbp_ray.transformers import CompressedTrainer


class Classifier(nn.Module):
    """Any model that the Trainer takes will do, such as an AutoModelForCausalLM."""

    def __init__(self):
        super().__init__()
        self.layers = make_model()

    def forward(self, inputs, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(inputs), labels)}


model, data = Classifier(), data_set(25_600, seed=2)
arguments = TrainingArguments(
    use_cpu=not has_gpus(),
    num_train_epochs=1,
    per_device_train_batch_size=64,
    learning_rate=0.003,
    report_to="none",
)
trainer = CompressedTrainer(model, arguments, train_dataset=data, ratio=100)
trainer.train()
report(model.layers, trainer.stats().compression_ratio)
trainer.accelerator.end_training()
