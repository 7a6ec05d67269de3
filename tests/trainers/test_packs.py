"""No document attends to another, in a real Llama."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from petastorm_repeat import EpochValidator, Pack
from petastorm_repeat.pytorch import make_parquet_loader
from tests.support import delta
from tests.support.packed import packs_in

pytestmark = pytest.mark.slow
DOCUMENTS = [np.random.default_rng(n).integers(1, 50, n).tolist() for n in (5, 9, 2, 14, 7, 3, 11)]
each_form = pytest.mark.parametrize("flatten", [False, True])


@pytest.fixture
def url(tmp_path):
    masks = [[1] * len(each) for each in DOCUMENTS]  # as a tokenizer gives them
    pq.write_table(pa.table({"input_ids": DOCUMENTS, "attention_mask": masks}), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


@pytest.fixture
def model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, initializer_range=0.5, **sizes))


@torch.no_grad()
def loss_one_by_one(model, segments):
    tensors = [torch.tensor([each]) for each in segments if len(each) > 1]
    total = sum(model(each, labels=each).loss.item() * (each.numel() - 1) for each in tensors)
    return total / sum(each.numel() - 1 for each in tensors)


@each_form
@pytest.mark.parametrize("method", ["split", "best_fit"])
def test_a_packed_loss_is_that_of_its_documents(url, model, method, flatten):
    (packs,) = make_parquet_loader(url, 8, pack=Pack("input_ids", 16, method=method))
    segments = [each for pack in packs_in(packs, "input_ids", 0) for each in pack]
    assert method == "split" or sorted(segments) == sorted(DOCUMENTS)
    (batch,) = make_parquet_loader(url, 8, pack=Pack("input_ids", 16, method=method, flatten=flatten))
    expected = loss_one_by_one(model, segments)
    assert model(**batch, use_cache=False).loss.item() == pytest.approx(expected, 1e-5)
    joined = model(batch["input_ids"], labels=batch["labels"]).loss.item()
    assert joined != pytest.approx(expected, 1e-3)


def test_a_padding_pack_teaches_nothing(url, model):
    *_, batch = make_parquet_loader(url, 1, pack=Pack("input_ids", 20), cur_shard=1, shard_count=2)
    assert batch["is_padding"].tolist() == [True]
    model(**batch, use_cache=False).loss.backward()
    assert not any(each.grad.any() for each in model.parameters())


@pytest.mark.parametrize("options", [{"pad_value": 7}, {"bucket_by": "input_ids"}])
def test_the_loaders_own_padding_is_refused(url, options):
    with pytest.raises(ValueError, match=f"Packs .* {next(iter(options))}="):
        make_parquet_loader(url, 2, pack=Pack("input_ids", 16), **options)


def trainer_of(model, loader, folder, **options):
    from transformers import TrainingArguments

    from petastorm_repeat.transformers import Trainer

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(folder, per_device_train_batch_size=8, num_train_epochs=1, **quiet)
    return Trainer(model, arguments, train_dataset=loader, **options)


@each_form
@pytest.mark.parametrize("hides_arguments", [False, True])
def test_trainer_keeps_documents_apart_even_in_a_model_with_a_cache(
    url, model, tmp_path, flatten, hides_arguments
):
    expected, forward = loss_one_by_one(model, DOCUMENTS), model.forward
    if hides_arguments:
        model.forward = lambda input_ids, labels=None, **kwargs: forward(input_ids, labels=labels, **kwargs)
    loader = make_parquet_loader(url, 8, pack=Pack("input_ids", 16, method="best_fit", flatten=flatten))
    trainer = trainer_of(model, loader, tmp_path)
    model.config.use_cache = True
    assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(expected, 1e-5)
    assert trainer.train().training_loss == pytest.approx(expected, 1e-5)


def test_trainer_refuses_what_would_join_documents(url, model, tmp_path):
    loader = make_parquet_loader(url, 8, pack=Pack("input_ids", 16))
    with pytest.raises(ValueError, match="data_collator has no use"):
        trainer_of(model, loader, tmp_path, data_collator=lambda rows: rows).train()
    trainer = trainer_of(model, loader, tmp_path)
    model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(ValueError, match="flatten=True"):
        trainer.train()
    with pytest.raises(ValueError, match="needs position_ids or segment_ids"):
        trainer_of(torch.nn.Linear(1, 1), loader, tmp_path).train()


@pytest.mark.parametrize("method", ["split", "best_fit"])
def test_a_tables_deletes_apply_first(tmp_path, method):
    from deltalake import write_deltalake

    for documents in (DOCUMENTS[:3], DOCUMENTS[3:]):
        write_deltalake(tmp_path, pa.table({"input_ids": documents}), mode="append")
    delta.delete_by_vectors(tmp_path, lambda _: [0])
    with make_parquet_loader(tmp_path, 2, pack=Pack("input_ids", 16, method=method)) as loader:
        validator = EpochValidator("input_ids", expected=loader.reader)
        tokens = sum(int((batch["segment_ids"] > 0).sum()) for batch in validator.watch(loader))
    validator.assert_exact()
    assert tokens == sum(map(len, DOCUMENTS)) - len(DOCUMENTS[0]) - len(DOCUMENTS[3])
