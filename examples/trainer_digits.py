"""Trains on scikit-learn's digits with Hugging Face's Trainer, stops inside an epoch, and resumes."""

import contextlib
import tempfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.datasets import load_digits
from transformers import TrainerCallback, TrainingArguments

from petastorm_repeat.pytorch import make_parquet_loader
from petastorm_repeat.transformers import Trainer

EPOCHS = 3
trained = Counter()


class Digits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)

    def forward(self, id, pixels, labels):
        trained.update(id.tolist())
        return {"loss": torch.nn.functional.cross_entropy(self.layer(pixels), labels)}


class Interrupt(TrainerCallback):
    def on_save(self, *args, **kwargs):
        raise InterruptedError


def train(url, folder, *, resume=False, callbacks=None):
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=64,
        num_train_epochs=EPOCHS,
        learning_rate=0.01,
        save_steps=40,
        report_to=[],
        disable_tqdm=True,
    )
    with make_parquet_loader(url, batch_size=arguments.train_batch_size) as loader:
        trainer = Trainer(Digits(), arguments, train_dataset=loader, callbacks=callbacks)
        trainer.train(resume_from_checkpoint=resume)


with tempfile.TemporaryDirectory() as folder:
    pixels, labels = load_digits(return_X_y=True)
    table = pa.table({"id": range(len(labels)), "pixels": list((pixels / 16).astype("f")), "label": labels})
    pq.write_table(table, url := f"{folder}/digits.parquet", row_group_size=200)

    with contextlib.suppress(InterruptedError):
        train(url, folder, callbacks=[Interrupt()])
    train(url, folder, resume=True)

assert trained == dict.fromkeys(range(len(labels)), EPOCHS)
print(f"Each of {len(labels)} rows was trained on {EPOCHS} times.")
