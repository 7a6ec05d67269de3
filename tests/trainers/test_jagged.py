"""Trainers move a batch to their device, and a Jagged must come through that."""

import pytest
import torch

from petastorm_repeat import EpochValidator, Jagged
from petastorm_repeat.pytorch import make_parquet_loader
from tests.support.grouped import as_lists, stored_groups, write_groups

pytestmark = pytest.mark.slow
EXPECTED = [(group["id"], group["tags"]) for group in stored_groups(["query"])]


@pytest.fixture
def loader(tmp_path):
    options = {"group_by": "query", "ragged_fields": ["tags"], "ragged_format": "offsets"}
    with make_parquet_loader(
        write_groups(tmp_path), 4, schema_fields=["id", "tags", "query"], **options
    ) as loader:
        yield loader


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.seen = torch.nn.EmbeddingBag(100, 1, include_last_offset=True), []

    def forward(self, id, tags, query):
        assert type(id) is type(tags.values) is Jagged
        self.seen += zip(as_lists(id), as_lists(tags), strict=True)
        return {"loss": self.bags(*tags.values).square().mean(), "logits": query}


def test_accelerate_moves_both_parts(loader, monkeypatch):
    from accelerate import Accelerator

    from petastorm_repeat.accelerate import prepare_loader

    accelerator = Accelerator()
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    tags = next(iter(prepare_loader(accelerator, loader)))["tags"]
    assert type(tags) is type(tags.values) is Jagged
    assert all(part.is_meta for part in (tags.offsets, *tags.values))


def test_lightning_trains_on_whole_groups(loader):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch["id"], batch["tags"], batch["query"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    validator, module = EpochValidator("id", expected=loader.reader), Module()
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    lightning.Trainer(max_epochs=1, callbacks=[validator.lightning_callback()], **quiet).fit(module, loader)
    assert sorted(module.model.seen) == EXPECTED
    validator.assert_exact()
    moved = module.transfer_batch_to_device(next(iter(loader)), torch.device("meta"), 0)["tags"]
    assert all(part.is_meta for part in (moved.offsets, *moved.values))


def test_trainer_trains_and_predicts(loader, tmp_path):
    from transformers import TrainingArguments

    from petastorm_repeat.transformers import Trainer

    options = {"num_train_epochs": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(tmp_path / "_output", per_device_train_batch_size=4, **options)
    trainer = Trainer(model := Model(), arguments, train_dataset=loader)
    trainer.train()
    assert sorted(model.seen) == EXPECTED
    model.forward = lambda id, tags, query: {"logits": query}
    assert trainer.predict(loader).predictions.tolist() == [
        group["query"] for group in stored_groups(["query"])
    ]
