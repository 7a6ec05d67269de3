"""Train a tiny Llama on two corpora, 70 to 30 by tokens. It is killed on two ranks, and finishes on one."""

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainerCallback, TrainingArguments
from transformers.utils.logging import disable_progress_bar

from petastorm_repeat import Pack
from petastorm_repeat.pytorch import make_parquet_loader
from petastorm_repeat.transformers import Trainer

WEIGHTS = {"stories": 70, "sums": 30}
VOCABULARY, PAD, EOS = 100, 0, 1
PACKS_A_STEP, PACKS_AN_EPOCH, EPOCHS = 8, 80, 2
SAVE_STEPS, KILLED_AT = 6, 9


def make_texts():
    """Few long stories and many short sums, so that a blend by rows would be far from one by tokens."""
    rng = np.random.default_rng(0)
    animals, deeds = ["cat", "dog", "fox", "owl", "hen"], ["sees", "chases", "greets", "follows"]

    def sentence():
        return f"The {rng.choice(animals)} {rng.choice(deeds)} the {rng.choice(animals)}."

    stories = [" ".join(sentence() for _ in range(length)) for length in rng.integers(2, 15, 60)]
    return {"stories": stories, "sums": [f"{a} + {b} = {a + b}" for a, b in rng.integers(0, 10, (400, 2))]}


def tokenize_once(corpora, folder):
    """Writes a Parquet file for each corpus, with a row for each document."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    bpe = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<pad>", "<eos>"], show_progress=False)
    tokenizer.train_from_iterator(corpora.values(), bpe)
    for number, (name, texts) in enumerate(corpora.items()):
        tokens = [each.ids for each in tokenizer.encode_batch(texts)]
        table = pa.table({"input_ids": tokens, "corpus": [number] * len(tokens)})
        pq.write_table(table, folder / f"{name}.parquet")


def open_blend(folder, batch_size, **options):
    return make_parquet_loader(
        {name: folder / f"{name}.parquet" for name in WEIGHTS},
        batch_size,
        weights=WEIGHTS,  # They count packs, and so tokens.
        rows_per_epoch=PACKS_AN_EPOCH,
        pack=Pack("input_ids", 32, eos=EOS, pad_value=PAD),
        seed=0,
        **options,
    )


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder, run, ranks=1, resume=False, callbacks=None):
    """Returns the loss of each step, with those before the checkpoint."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes))
    arguments = TrainingArguments(
        folder / run,
        per_device_train_batch_size=PACKS_A_STEP // ranks,
        num_train_epochs=EPOCHS,
        learning_rate=0.01,
        save_steps=SAVE_STEPS,
        logging_steps=1,
        use_cpu=True,
        ddp_find_unused_parameters=False,
        report_to=[],
        disable_tqdm=True,
    )
    with open_blend(folder, arguments.train_batch_size) as loader:
        trainer = Trainer(model, arguments, train_dataset=loader, callbacks=callbacks)
        trainer.remove_callback(PrinterCallback)
        trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def doomed_rank(rank, folder):
    # Under torchrun, Trainer needs none of these three lines.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    train(folder, "killed", ranks=2, callbacks=[Kill()])


def main(folder):
    # Forking spares each rank the imports. It is safe only before this process tokenizes in threads or reads.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    disable_progress_bar()
    tokenize_once(make_texts(), folder)
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=doomed_rank, args=(rank, folder)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert -signal.SIGKILL in [rank.exitcode for rank in ranks]
    (checkpoint,) = (folder / "killed").glob("checkpoint-*")
    print(f"two ranks were killed at step {KILLED_AT}, and one goes on from {checkpoint.name}")

    losses, uninterrupted = train(folder, "killed", resume=True), train(folder, "uninterrupted")
    np.testing.assert_allclose(losses, uninterrupted, atol=2e-4)  # Some versions log only four decimals.
    assert losses[-1] < losses[0] - 1
    print(f"all {len(losses)} losses are those of an uninterrupted run: {losses[0]:.2f} to {losses[-1]:.2f}")

    # A single number that is asked for by name is repeated for each token of its document.
    with open_blend(folder, PACKS_A_STEP, schema_fields=["input_ids", "corpus"]) as loader:
        corpus = torch.cat([batch["corpus"][batch["segment_ids"] > 0] for batch in loader])
    shares = 100 * corpus.bincount().numpy() / len(corpus)
    np.testing.assert_allclose(shares, list(WEIGHTS.values()), atol=1)  # A corpus's last pack is padded.
    print(f"{shares[0]:.0f}% of an epoch's tokens are from stories, and {shares[1]:.0f}% from sums")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
