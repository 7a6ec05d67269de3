"""What accelerate and Trainer do on one process, beyond the conformance test."""

import json

import pytest

from petastorm_repeat import make_reader
from petastorm_repeat.pytorch import ReaderDataset, make_parquet_loader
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
    with pytest.raises(ValueError, match=r"expects 12 rows.*gives 8 to each of 1"):
        train(dataset=make_parquet_loader(url, 8))
    with pytest.raises(ValueError, match="as collate_fn"):
        train(collator=lambda rows: rows)
    with pytest.raises(ValueError, match="collate_fn must return a dict"):
        train(dataset=make_parquet_loader(url, 12, collate_fn=list))


def test_trainer_takes_a_collator_of_its_own_kind_and_no_loader_to_evaluate(train, url, tmp_path):
    from transformers import default_data_collator

    from petastorm_repeat.transformers import Trainer
    from tests.support.trainers.on_hugging_face import Model, arguments

    loader = make_parquet_loader(url, 12, collate_fn=default_data_collator)
    assert train(dataset=loader, collator=default_data_collator) == train()
    trainer = Trainer(Model(), arguments(tmp_path, 12), eval_dataset=loader)
    for call in (trainer.evaluate, lambda: trainer.predict(loader)):
        with pytest.raises(TypeError, match="Pass ReaderDataset"):
            call()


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


def test_trainer_warns_of_an_order_that_is_not_the_one_asked_for(train, url, tmp_path):
    from petastorm_repeat.transformers import Trainer
    from tests.support.trainers.on_hugging_face import Model, arguments

    with pytest.warns(UserWarning, match="Give make_parquet_loader drop_last and seed"):
        train(data_seed=1, save_strategy="no")
    with pytest.warns(UserWarning, match="predictions are not in the order of the stored rows"):
        Trainer(Model(), arguments(tmp_path, 12)).predict(ReaderDataset(make_reader(url, ["id"])))


def test_trainer_skips_through_a_dataset_exactly_only_if_it_has_a_seed(train, url):
    def dataset(seed):
        return ReaderDataset(make_reader(url, seed=seed, shuffle_rows=True))

    assert train(dataset=dataset(0))[7:] == train(7, dataset(0))
    with pytest.warns(UserWarning, match="Give the reader a seed"):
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
