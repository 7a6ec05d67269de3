"""Trains on scikit-learn's digits with Lightning, stops inside an epoch, and resumes from the checkpoint."""

import tempfile
from collections import Counter

import lightning
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits

from petastorm_repeat.pytorch import make_parquet_loader

EPOCHS = 3
trained = Counter()


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)

    def training_step(self, batch):
        trained.update(batch["id"].tolist())
        return torch.nn.functional.cross_entropy(self.layer(batch["pixels"]), batch["label"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(url, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=1, max_epochs=EPOCHS, **quiet, **options)
    with make_parquet_loader(url, batch_size=64) as loader:
        trainer.fit(Digits(), loader, ckpt_path=checkpoint)


with tempfile.TemporaryDirectory() as folder:
    pixels, labels = load_digits(return_X_y=True)
    table = pa.table({"id": range(len(labels)), "pixels": list((pixels / 16).astype("f")), "label": labels})
    pq.write_table(table, url := f"{folder}/digits.parquet", row_group_size=200)

    saving = ModelCheckpoint(folder, every_n_train_steps=40)
    fit(url, max_steps=40, callbacks=[saving])
    fit(url, saving.best_model_path, enable_checkpointing=False)

assert trained == dict.fromkeys(range(len(labels)), EPOCHS)
print(f"Each of {len(labels)} rows was trained on {EPOCHS} times.")
