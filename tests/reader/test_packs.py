"""pack: every token comes once, in packs that are planned before they are read."""

import json
import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import (
    EpochValidator,
    Pack,
    TransformSpec,
    make_batch_reader,
    make_reader,
    mix,
    write_dataset,
)
from petastorm_repeat._samples.packs import counting, cutting, source
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat.codecs import NdarrayCodec
from petastorm_repeat.errors import DataReadError
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.unischema import Unischema, UnischemaField
from petastorm_repeat.validation import EpochReport
from tests.runtime.test_open_groups import WAYS, keep_open
from tests.support.packed import (
    EOS,
    PAD,
    best_fit_packs,
    documents_of,
    packs_in,
    split_packs,
    write_documents,
)
from tests.support.resuming import through_json

pytestmark = pytest.mark.both
LENGTHS = [5, 0, 7, 1, None, 3, 6, 2, 2, 4, 7, 1, 5]
each_method = pytest.mark.parametrize("method", ["split", "best_fit"])


@pytest.fixture
def url(tmp_path):
    return write_documents(tmp_path / "a.parquet", LENGTHS)


@pytest.fixture
def reads(monkeypatch):
    found, open_group = [], Manifest._open
    monkeypatch.setattr(
        Manifest, "_open", lambda *given: found.append(given[2].schema.names) or open_group(*given)
    )
    return found


def packs_of(url, pack, **options):
    with make_reader(url, pack=pack, shuffle_row_groups=False, **options) as reader:
        packs = [each for element in reader for each in packs_in(element, pad=pack.pad_value)]
        assert reader.num_rows == len(packs)
    return packs


@settings(max_examples=150)
@given(st.data())
def test_packs_are_those_of_plain_lists_through_a_move(tmp_path_factory, data):
    method, eos = data.draw(st.sampled_from(["split", "best_fit"])), data.draw(st.sampled_from([None, EOS]))
    lengths = data.draw(st.lists(st.none() | st.integers(0, 7 if method == "best_fit" else 30), max_size=25))
    path = tmp_path_factory.mktemp("documents") / "a.parquet"
    url = write_documents(
        path, lengths, data.draw(st.integers(1, 6)), write_statistics=data.draw(st.booleans())
    )
    stated = data.draw(st.sampled_from([None, "length"]))
    options = {
        "pack": Pack("tokens", 8, method=method, eos=eos, pad_value=PAD, length_field=stated),
        "shuffle_buffer_size": data.draw(st.sampled_from([0, 4])),
        "virtual_shards": data.draw(st.sampled_from([None, 6])),
        "batch_size": 2,
        "seed": 1,
        "require_non_empty": False,
    }
    if data.draw(st.booleans()):
        options["predicate"] = in_lambda(["id"], lambda number: number % 3 > 0)
        lengths = [length if number % 3 else 0 for number, length in enumerate(lengths)]
    expected = (split_packs if method == "split" else best_fit_packs)(documents_of(lengths, eos), 8)

    def readers(count):
        return [make_batch_reader(url, cur_shard=n, shard_count=count, **options) for n in range(count)]

    with pytest.MonkeyPatch.context() as patch:
        keep_open(patch, data.draw(st.sampled_from(list(WAYS))))
        patch.setattr(
            source.Packs, "size_of", lambda self, unit: Manifest.size_of(self._source._manifest, 0, ())
        )
        patch.setattr(source, "LARGE_GROUP_BYTES", data.draw(st.sampled_from([100, 1 << 28])))
        patch.setattr(source, "PIECE_BYTES", 100)
        old, new = readers(data.draw(st.integers(1, 3))), readers(data.draw(st.integers(1, 3)))
        steps = data.draw(st.integers(0, min(reader.num_rows for reader in old) // 3))
        found = [pack for reader in old for batch in islice(reader, steps) for pack in packs_in(batch)]
        states = [through_json(reader.state_dict()) for reader in old]
        for reader in new:
            reader.load_state_dict(states)
            found += [pack for batch in reader for pack in packs_in(batch)]
    assert sorted(found) == sorted(expected)


def test_with_no_shuffle_tokens_keep_their_order(url):
    assert packs_of(url, Pack("tokens", 8, eos=EOS)) == split_packs(documents_of(LENGTHS, EOS), 8)


def test_best_fit_works_in_runs_however_the_documents_arrive(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "_RUN_TOKENS", 1)
    monkeypatch.setattr(cutting, "_RUN_PACKS", 5)
    lengths = np.random.default_rng(0).integers(1, 9, 200).tolist()
    runs = np.cumsum([0, *lengths[:-1]]) // 40
    by_run = [
        [d for d, own in zip(documents_of(lengths), runs, strict=True) if own == run]
        for run in np.unique(runs)
    ]
    expected = [pack for documents in by_run for pack in best_fit_packs(documents, 8)]
    for group_rows in (1, 7, 200):
        url = write_documents(tmp_path / f"{group_rows}.parquet", lengths, group_rows)
        assert packs_of(url, Pack("tokens", 8, method="best_fit")) == expected


def test_footers_or_a_length_field_spare_the_scan_of_tokens(url, reads):
    assert (make_reader(url, pack=Pack("tokens", 8, eos=EOS)).num_rows, reads) == (7, [])
    make_reader(url, pack=Pack("tokens", 8, method="best_fit", length_field="length"))
    assert reads == [["length"]] * 5


def test_a_scan_is_kept_until_the_files_or_the_rows_change(url, reads, tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "_LEAST_KEPT_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def opened(length=8, **options):
        reads.clear()
        reader = make_reader(url, pack=Pack("tokens", length, method="best_fit"), **options)
        return reader.num_rows, ["tokens"] in reads

    assert [opened(), opened()] == [(6, True), (6, False)]
    (path,) = (tmp_path / "cache" / "petastorm_repeat").iterdir()
    assert json.loads(path.read_text()) == {"version": 1, "counts": [6]}
    path.write_text('{"version": 1, "cou')
    assert [opened(), opened(7), opened(filters=[("id", ">", 0)])] == [(6, True), (7, True), (5, True)]
    write_documents(url, [8] * 13)
    assert opened() == (13, True)
    monkeypatch.setenv("XDG_CACHE_HOME", url)  # No folder can be made there.
    assert [opened(), opened()] == [(13, True)] * 2


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_scan_shows_progress_only_on_a_terminal(url, tmp_path, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(counting, "_LEAST_KEPT_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    make_reader(url, pack=Pack("tokens", 8, method="best_fit"))
    shown = "".join(capsys.readouterr())
    assert "Counting tokens" in shown if is_terminal else not shown


@each_method
@pytest.mark.parametrize("stated", [[2, 3], [3, 2], [0, 0], [9, 1]])
def test_a_stated_length_that_proves_wrong_is_an_error(tmp_path, method, stated):
    table = pa.table({"tokens": [[1, 2, 3], [4, 5, 6]], "n": stated})
    pq.write_table(table, tmp_path / "a.parquet", write_statistics=False)
    with pytest.raises(
        ValueError, match=r"'n': it gives the length \d, but the document has 3 tokens.*row \d of"
    ):
        packs_of(tmp_path, Pack("tokens", 10, method=method, length_field="n"))


@pytest.mark.parametrize("error", [-8, -1, 1, 8])
def test_a_footer_that_proves_wrong_is_an_error(tmp_path, monkeypatch, error):
    url = write_documents(tmp_path / "a.parquet", [8] * 40, 40)
    monkeypatch.setattr(Manifest, "list_counts", lambda *_: (320 + error, 40))
    with pytest.raises(DataReadError, match=f"counted at {320 + error} tokens, but has 320"):
        packs_of(url, Pack("tokens", 8), virtual_shards=2)


def test_best_fit_names_a_document_that_is_too_long(url):
    with pytest.raises(ValueError, match=r"8 tokens with its eos.*method='split'.*row 2 of row group 0"):
        make_reader(url, pack=Pack("tokens", 7, method="best_fit", eos=EOS))


def test_a_null_token_is_an_error(tmp_path):
    pq.write_table(pa.table({"tokens": [[1], [2, None, 3]]}), tmp_path / "a.parquet")
    with pytest.raises(TypeError, match=r"has a null.*row 1 of"):
        packs_of(tmp_path, Pack("tokens", 8))
    assert packs_of(tmp_path, Pack("tokens", 8), fill_nulls={"tokens": 5}) == [[[1], [2, 5, 3]]]


@each_method
def test_stored_labels_keep_their_masks_and_other_lists_come_along(tmp_path, method):
    columns = {
        "tokens": pa.array([[1, 2, 3], [4, 5]], pa.list_(pa.uint16())),
        "labels": [[-100, -100, 3], [4, -100]],
        "weights": [[0.0, 0.5, 1.0], [2.0, 3.0]],
        "attention_mask": [[1, 1, 1], [1, 1]],
        "score": [1, 2],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with make_reader(
        tmp_path, pack=Pack("tokens", 8, method=method, eos=70_000), row_id_field="row"
    ) as reader:
        (pack,) = pickle.loads(pickle.dumps(reader))
    assert {name: values.tolist() for name, values in pack._asdict().items()} == {
        "tokens": [1, 2, 3, 70_000, 4, 5, 70_000, 0],
        "labels": [-100, -100, 3, 70_000, -100, -100, -100, -100],
        "weights": [0, 0.5, 1, 1, 2, 3, 3, 0],
        "row": [0, 0, 0, 0, 1, 1, 1, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 0],
        "segment_ids": [1, 1, 1, 1, 2, 2, 2, 0],
    }


def test_stored_labels_count_even_if_they_are_not_selected(tmp_path):
    pq.write_table(pa.table({"tokens": [[1, 2, 3]], "labels": [[-100, -100, 3]]}), tmp_path / "a.parquet")
    assert next(make_reader(tmp_path, ["tokens"], pack=Pack("tokens", 3))).labels.tolist() == [-100, -100, 3]


def test_documents_that_were_stored_with_padding_are_refused(tmp_path):
    pq.write_table(pa.table({"tokens": [[2, 0]], "attention_mask": [[1, 0]]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="without padding"):
        make_reader(tmp_path, pack=Pack("tokens", 4))


def test_tokens_of_any_width_can_be_mixed(tmp_path):
    for kind in ("uint8", "int64"):
        pq.write_table(
            pa.table({"tokens": pa.array([[1, 2]], pa.list_(getattr(pa, kind)()))}), tmp_path / kind
        )
    readers = {kind: make_reader(tmp_path / kind, pack=Pack("tokens", 2)) for kind in ("uint8", "int64")}
    assert [pack.tokens.tolist() for pack in mix(readers, dict.fromkeys(readers, 1))] == [[1, 2]] * 2


def test_a_list_of_another_length_is_an_error(tmp_path):
    pq.write_table(pa.table({"tokens": [[1, 2], [3]], "tags": [[1, 2], []]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"'tags': it has the length 0.*schema_fields.*row 1 of"):
        packs_of(tmp_path, Pack("tokens", 4))
    assert packs_of(tmp_path, Pack("tokens", 4), schema_fields=["tokens"]) == [[[1, 2], [3]]]


def test_tokens_may_be_a_petastorm_array(tmp_path):
    schema = Unischema("S", [UnischemaField("tokens", np.int32, (None,), NdarrayCodec())])
    write_dataset(
        str(tmp_path), schema, [{"tokens": np.array(each, np.int32)} for each in documents_of(LENGTHS)]
    )
    assert packs_of(tmp_path, Pack("tokens", 8)) == split_packs(documents_of(LENGTHS), 8)


def test_the_flat_form(tmp_path):
    url = write_documents(tmp_path / "a.parquet", [3, 2, 2], 9)
    (batch,) = make_batch_reader(url, batch_size=2, pack=Pack("tokens", 4, flatten=True))
    assert {name: np.asarray(values).tolist() for name, values in batch._asdict().items()} == {
        "tokens": [[1000, 1001, 1002, 2000, 2001, 3000, 3001]],
        "labels": [[-100, 1001, 1002, -100, -100, -100, 3001]],
        "position_ids": [[0, 1, 2, 0, 0, 0, 1]],
        "seq_idx": [[0, 0, 0, 1, 2, 3, 3]],
        **{f"cu_seq_lens_{side}": [0, 3, 4, 5, 7] for side in "qk"},
        **{f"max_length_{side}": 3 for side in "qk"},
    }
    assert (batch.seq_idx.dtype, batch.cu_seq_lens_q.dtype, type(batch.max_length_q)) == (
        "int32",
        "int32",
        int,
    )


def test_a_mixtures_weights_count_tokens(tmp_path):
    urls = {name: write_documents(tmp_path / name, [n] * 120) for name, n in {"short": 2, "long": 50}.items()}
    readers = {
        name: make_reader(url, ["tokens", "length"], pack=Pack("tokens", 8)) for name, url in urls.items()
    }
    with mix(readers, {"short": 7, "long": 3}, rows_per_epoch=20) as reader:
        lengths = np.concatenate([pack.length for pack in reader])
        with pytest.raises(ValueError, match="each of its readers alone"):
            EpochValidator("tokens", expected=reader)
    assert ((lengths == 2).sum(), (lengths == 50).sum()) == (112, 48)


@each_method
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("keep", ["samples", "digest"])
def test_the_validator_finds_a_token_that_is_lost_or_changed(url, method, flatten, keep):
    pack = Pack("tokens", 8, method=method, eos=EOS, flatten=flatten)
    with make_batch_reader(url, batch_size=2, pack=pack, filters=[("id", "!=", 3)]) as reader:
        first, *rest = (batch._asdict() for batch in reader)
        changed = {**first, "tokens": first["tokens"] + (np.arange(first["tokens"].shape[1]) == 0)}
        for batches, is_exact in [([first], True), ([], False), ([first] * 2, False), ([changed], False)]:
            validator = EpochValidator("tokens", expected=reader, keep=keep)
            list(validator.watch([*batches, *rest]))
            assert validator.report().ok == is_exact


def test_the_validator_merges_padded_shards_of_equal_documents(tmp_path):
    pq.write_table(pa.table({"tokens": [[1] * 6] * 6}), path := tmp_path / "data")
    for shard in range(2):
        options = {"cur_shard": shard, "shard_count": 2, "shard_remainder": "pad"}
        with make_batch_reader(path, batch_size=2, pack=Pack("tokens", 4), **options) as reader:
            validator = EpochValidator("tokens", expected=reader)
            assert sum(len(batch.tokens) for batch in validator.watch(reader)) == 5
            validator.report().save(tmp_path / f"{shard}.parquet")
    EpochReport.merge(sorted(tmp_path.glob("*.parquet"))).assert_exact()


def test_a_state_of_other_packs_is_refused(url):
    state = make_reader(url, pack=Pack("tokens", 8)).state_dict()
    for pack in (None, Pack("tokens", 9), Pack("tokens", 8, eos=0), Pack("tokens", 8, method="best_fit")):
        with pytest.raises(ValueError, match="pack was"):
            make_reader(url, pack=pack).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"pack": 8}, "must be a Pack"),
        ({"pack": Pack("words", 8)}, "must name fields"),
        ({"pack": Pack("text", 8)}, "Tokenize the text once"),
        ({"pack": Pack("tokens", 8, length_field="text")}, "length_field must hold integers"),
        ({"pack": Pack("tokens", 8, eos=2**31)}, "must fit the tokens"),
        ({"schema_fields": ["tokens", "text"]}, "Leave it out of schema_fields"),
        ({"transform_spec": TransformSpec(dict)}, "tokenize once"),
        ({"group_by": "id"}, "samples of their own"),
        ({"on_bad_row": "pad"}, "on_bad_row"),
    ],
)
def test_bad_arguments_are_refused(url, options, problem):
    with pytest.raises(ValueError, match=problem):
        make_reader(url, **{"pack": Pack("tokens", 8), **options})


@pytest.mark.parametrize(
    "options", [{"length": 0}, {"length": 2**25}, {"method": "first"}, {"eos": "."}, {"field": 1}]
)
def test_a_bad_pack_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Pack(**{"field": "tokens", "length": 8, **options})
