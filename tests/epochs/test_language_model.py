import numpy as np
import pytest

from petastorm_repeat.epochs import language_model_batches
from tests.support.recording import Recording


def joined(batches):
    return np.concatenate(list(batches), axis=1).ravel().tolist()


def test_each_row_continues_the_batch_before():
    texts = Recording([[0, 1, 2, 3, 4], [], [5, 6, 7], [8, 9, 10, 11, 12, 13]])
    batches = language_model_batches(texts, sequence_length=3, batch_size=2)
    assert [batch.tolist() for batch in batches] == [[[0, 1, 2], [6, 7, 8]], [[3, 4, 5], [9, 10, 11]]]
    assert (batches.dropped_tokens, batches[0].dtype, texts.reads) == (2, np.int64, [0, 1, 2, 3])


@pytest.mark.parametrize("total", [503, 504, 21])
def test_only_the_last_tokens_are_dropped(total):
    batches = language_model_batches(np.array_split(np.arange(total), 11), 3, 7)
    assert [batch.shape for batch in batches] == [(7, 3)] * (total // 21)
    assert batches.dropped_tokens == total % 21
    assert joined(batches) == list(range(total - total % 21))


def test_shuffling_moves_whole_texts():
    texts = np.arange(120).reshape(24, 5).tolist()
    first, again, other = (joined(language_model_batches(texts, 3, 4, True, seed)) for seed in (0, 0, 1))
    assert first == again != other
    moved = np.reshape(first, (24, 5)).tolist()
    assert moved != texts == sorted(moved)


def test_changing_a_batch_does_not_change_the_next_pass():
    batches = language_model_batches([range(4)], 2, 1)
    batches[0][:] = -1
    assert joined(batches) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([[1, 2]], 2, 2), "hold 2"), (([[1]], 0, 1), "sequence_length"), ((["some words"], 1, 1), "text 0")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        language_model_batches(*arguments)
