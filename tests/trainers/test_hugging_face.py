"""What accelerate and Trainer do on one process, beyond the conformance test."""

import json

import pytest

from petastorm_repeat import make_reader
from petastorm_repeat.pytorch import DataLoader, ReaderDataset, make_parquet_loader
from tests.support.datasets import assert_exact_epochs, write_ids

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [10, 3, 21, 15], unused=str)


@pytest.fixture
def train(url, tmp_path):
    from petastorm_repeat.transformers import Trainer
    from tests.support.trainers.on_hugging_face import Model, arguments

    def train(step=None, dataset=None, size=12, collator=None, **options):
        args = arguments(tmp_path, size, **{"save_strategy": "no" if step else "steps", **options})
        trainer = Trainer(model := Model(), args, collator, dataset or make_parquet_loader(url, size))
        trainer.train(step and str(tmp_path / f"checkpoint-{step}"))
        return model.steps

    return train


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_trainer_resumes_with_accumulated_gradients(train, restores_callbacks):
    options = {
        "gradient_accumulation_steps": 2,
        "restore_callback_states_from_checkpoint": restores_callbacks,
    }
    whole = train(**options)
    assert_exact_epochs([i for ids in whole for i in ids], range(49), 3)
    for step, batches in [(1, 2), (3, 5), (5, 9)]:
        assert train(step, save_strategy="steps", **options) == whole[batches:]


def test_trainer_refuses_a_checkpoint_that_it_would_not_finish(train, url, tmp_path):
    train()
    with pytest.raises(ValueError, match=r"step 7 for batch 7 of the run, but the loader stood at batch 13"):
        train(7, size=6)
    with pytest.raises(ValueError, match="saved with other data or options"):
        train(7, make_parquet_loader(url, 12, filters=[("id", "<", 48)]))
    assert len(train(7, ignore_data_skip=True)) == 8

    for path in tmp_path.glob("checkpoint-*/trainer_state.json"):
        saved = json.loads(path.read_text())
        del saved["stateful_callbacks"]["ParquetLoaderState"]
        path.write_text(json.dumps(saved))
    with pytest.raises(ValueError, match="holds no state of this loader"):
        train(7)
    assert len(train(5, save_strategy="steps")) == 10


def test_trainer_says_when_its_arguments_would_not_be_used(train, url):
    refused = {
        "expects 12 rows on each rank, but the loader gives 8": {"dataset": make_parquet_loader(url, 8)},
        "pad_value makes the batches": {
            "dataset": make_parquet_loader(url, 12, pad_value=0),
            "collator": list,
        },
        "collate_fn must return a dict": {"dataset": make_parquet_loader(url, 12, collate_fn=list)},
        "data_seed would have no effect.*seed=1": {"data_seed": 1},
        "dataloader_drop_last would have no effect": {"dataloader_drop_last": True},
        "'group_by_length' would have no effect": by_length(),
    }
    for message, options in refused.items():
        with pytest.raises(ValueError, match=message):
            train(**options)
    with pytest.raises(TypeError, match="from make_parquet_loader, but got a DataLoader"):
        train(dataset=DataLoader(make_reader(url), 12))
    agreeing = make_parquet_loader(url, 12, seed=1, drop_last=True)
    assert len(train(dataset=agreeing, data_seed=1, dataloader_drop_last=True, save_strategy="no")) == 12


def by_length():
    from transformers import TrainingArguments

    is_new = "train_sampling_strategy" in TrainingArguments.__dataclass_fields__
    return {"train_sampling_strategy": "group_by_length"} if is_new else {"group_by_length": True}


@pytest.mark.parametrize("is_the_loaders", [False, True])
def test_unused_columns_go_before_the_collator_and_what_it_adds_stays(url, tmp_path, is_the_loaders):
    import torch

    from petastorm_repeat.transformers import Trainer
    from tests.support.trainers.on_hugging_face import Model, arguments

    def collate(rows):
        assert "unused" not in rows[0]
        return {"id": torch.tensor([row["id"] for row in rows]), "loss_weight": 0.25}

    class Weighting(Trainer):
        def compute_loss(self, model, inputs, **_):
            return inputs.pop("loss_weight", 1) * model(**inputs)["loss"]

    loader = make_parquet_loader(url, 12, collate_fn=collate if is_the_loaders else None)
    args = arguments(tmp_path, 12, save_strategy="no", learning_rate=0.0)
    trained = Weighting(Model(), args, None if is_the_loaders else collate, loader).train()
    assert trained.training_loss == pytest.approx(0.25, rel=1e-3)


def test_a_flattening_collator_gives_the_stock_trainers_loss(tmp_path):
    import transformers

    from petastorm_repeat.transformers import Trainer
    from tests.support.trainers.on_hugging_face import arguments

    def tokens(number):
        return [1 + (number + k) % 9 for k in range(2 + number % 4)]

    def loss(kind, dataset):
        transformers.set_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=10, **sizes))
        args = arguments(tmp_path, 6, save_strategy="no", num_train_epochs=1)
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        trainer = kind(model, args, collator, dataset)
        return sorted(next(iter(trainer.get_train_dataloader()))), trainer.train().training_loss

    loader = make_parquet_loader(write_ids(tmp_path / "data", [6], input_ids=tokens), 6)
    order = next(iter(make_parquet_loader(str(tmp_path / "data"), 6, pad_value=0)))["id"].tolist()
    keys, ours = loss(Trainer, loader)
    assert "cu_seq_lens_q" in keys
    stock = loss(transformers.Trainer, [{"input_ids": tokens(number)} for number in order])
    assert (keys, ours) == (stock[0], pytest.approx(stock[1], rel=1e-2))


def test_auto_find_batch_size_shrinks_the_loaders_batches(url, tmp_path):
    from petastorm_repeat.transformers import Trainer
    from tests.support.trainers.on_hugging_face import Model, arguments

    class Small(Model):
        def forward(self, id):
            if len(id) > 9:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(id)

    args = arguments(tmp_path, 12, save_strategy="no", auto_find_batch_size=True)
    Trainer(model := Small(), args, train_dataset=make_parquet_loader(url, 12)).train()
    assert_exact_epochs([i for ids in model.steps for i in ids], range(49), 3)


@pytest.mark.parametrize("in_batches", [False, True])
def test_trainer_evaluates_named_loaders(url, tmp_path, in_batches):
    from petastorm_repeat.transformers import Trainer
    from tests.support.trainers.on_hugging_face import Scoring, arguments, with_labels

    seen = []

    def metrics(prediction, compute_result=True):
        seen.extend(prediction.predictions.tolist())
        return {"rows": len(seen)} if compute_result else None

    loaders = {"all": make_parquet_loader(url, 5, collate_fn=with_labels)}
    args = arguments(tmp_path, 12, batch_eval_metrics=in_batches)
    found = Trainer(Scoring(1, 1), args, eval_dataset=loaders, compute_metrics=metrics).evaluate()
    assert (seen, found["eval_all_rows"], found["eval_all_loss"]) == (list(range(49)), 49, 24)


def test_a_batch_of_padding_adds_no_labels_to_the_mean(url, tmp_path):
    import torch

    from petastorm_repeat.transformers import Trainer
    from tests.support.trainers.on_hugging_face import Model, arguments

    loader = make_parquet_loader(url, 12)
    trainer = Trainer(Model(), arguments(tmp_path, 12), train_dataset=loader, compute_loss_func=print)
    real = {"labels": torch.tensor([1, 2, -100])}
    padding = {"labels": torch.tensor([5]), "is_padding": torch.tensor([True])}
    batches = iter([real, padding, padding])
    assert trainer.get_batch_samples(batches, 2, "cpu") == ([real, padding], 2)
    assert trainer.get_batch_samples(batches, 2, "cpu") == ([padding], 1)


def test_trainer_skips_through_a_dataset_exactly_only_if_it_has_a_seed(train, url):
    def dataset(seed):
        return ReaderDataset(make_reader(url, seed=seed, shuffle_rows=True))

    assert train(dataset=dataset(0))[7:] == train(7, dataset(0))
    with pytest.raises(ValueError, match="Give the reader a seed"):
        train(7, dataset(None))


def test_accelerate_steps_on_the_last_batch_of_an_epoch_and_of_a_rest(url):
    import torch
    from accelerate import Accelerator

    from petastorm_repeat.accelerate import prepare_loader

    accelerator, plain = Accelerator(cpu=True, gradient_accumulation_steps=3), make_parquet_loader(url, 12)
    loader, model = prepare_loader(accelerator, plain), torch.nn.Linear(1, 1)

    def syncs():
        for _ in loader:
            with accelerator.accumulate(model):
                yield accelerator.sync_gradients

    assert list(syncs()) == [False, False, True, False, True]
    plain.load_state_dict(plain.state_dict(consumed=36))
    assert (loader.epoch, len(loader), list(syncs())) == (0, 5, [False, True])
    assert not accelerator.gradient_state.in_dataloader
    with pytest.raises(TypeError, match=r"accelerator\.prepare"):
        prepare_loader(accelerator, [])
    with pytest.raises(TypeError, match="would pass over this loader"):
        accelerator.prepare(model, plain)
    assert accelerator.prepare(loader) is loader
