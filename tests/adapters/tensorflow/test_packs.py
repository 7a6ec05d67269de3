import numpy as np
import pytest

from petastorm_repeat import (
    EpochValidator,
    Pack,
    make_batch_reader,
    make_parquet_dataset,
    make_petastorm_dataset,
)
from tests.support.packed import EOS, PAD, documents_of, packs_in, split_packs, write_documents

pytestmark = [pytest.mark.slow, pytest.mark.both]
LENGTHS = [5, 0, 17, 1, 3, 6, 2]


def test_packs_have_a_length_and_a_static_shape(tmp_path):
    url, pack = write_documents(tmp_path / "a", LENGTHS), Pack("tokens", 8, eos=EOS, pad_value=PAD)
    dataset = make_parquet_dataset(url, 2, pack=pack)
    assert (len(dataset), dataset.element_spec["labels"].shape.as_list()) == (3, [None, 8])
    validator = EpochValidator("tokens", expected=make_batch_reader(url, pack=pack))
    found = [each for batch in validator.watch(dataset) for each in packs_in(batch)]
    assert sorted(found) == sorted(split_packs(documents_of(LENGTHS, EOS), 8))
    validator.assert_exact()


def test_the_flat_form_is_numpys(tmp_path):
    url, pack = write_documents(tmp_path / "a", LENGTHS), Pack("tokens", 8, flatten=True)
    dataset = make_parquet_dataset(url, 2, pack=pack, shuffle=False, label="labels")
    with make_batch_reader(url, batch_size=2, pack=pack, shuffle_row_groups=False) as reader:
        validator = EpochValidator("tokens", expected=reader)
        for (features, labels), batch in zip(
            validator.watch(dataset).as_numpy_iterator(), reader, strict=True
        ):
            np.testing.assert_equal({**features, "labels": labels}, batch._asdict())
        validator.assert_exact()
        with pytest.raises(ValueError, match="Use make_parquet_dataset"):
            make_petastorm_dataset(reader)
