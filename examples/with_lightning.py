"""Lightning with compression. Run with `python`, or with `torchrun --nproc-per-node 2`."""

import lightning
import torch
from task import data_set, has_gpus, make_model, report
from torch.utils.data import DataLoader

from gsbp_ray.lightning import CompressedStrategy


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.model(batch["inputs"]), batch["labels"])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.003)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


classifier = Classifier()
settings = {"accelerator": "gpu" if has_gpus(2) else "cpu", "devices": 2, "max_epochs": 1}
trainer = lightning.Trainer(strategy=CompressedStrategy(ratio=100), **settings)
trainer.fit(classifier, DataLoader(data_set(25_600, seed=2), batch_size=64))
report(classifier.model, trainer.strategy.stats().compression_ratio)
