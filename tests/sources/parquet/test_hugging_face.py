import json
import pickle

import pyarrow as pa
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from tests.support.stores import write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def lay_out(folder, *names):
    return [write(folder / f"{name}.parquet", {"id": [number]}) for number, name in enumerate(names)]


def ids_in(url, **options):
    with make_reader(url, **options) as reader:
        return sorted(row.id for row in reader)


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00002", "data/train-00001-of-00002-0a1b", "data/test-00000-of-00001"),
        ("en/train-00000-of-00002", "en/train-00001-of-00002", "en/test-00000-of-00001"),
        ("default/train/0000", "default/train/0001", "default/test/0000"),
        ("partial-train/0000", "partial-train/0001", "partial-test/0000"),
        ("train/data-00000-of-00002", "train/data-00001-of-00002", "testing/data-00000-of-00001"),
        ("training_data/train", "training_data/train2", "training_data/test"),
        ("train_0", "my.training1", "contest-eval"),
    ],
)
def test_the_usual_forms(tmp_path, names):
    lay_out(tmp_path, *names)
    (tmp_path / "README.md").write_text("A card, which is in no split.")
    assert ids_in(tmp_path, split="train") == [0, 1] and ids_in(tmp_path, split="test") == [2]
    with pytest.raises(ValueError, match=r"no split 'validation'.*\['test', 'train'\]"):
        make_batch_reader(tmp_path, split="validation")
    (tmp_path / "README.md").unlink()
    with pytest.warns(UserWarning, match=r"holds the splits \['test', 'train'\].*split="):
        assert ids_in(tmp_path) == [0, 1, 2]
    assert ids_in(f"{tmp_path}/**/*.parquet") == [0, 1, 2]


def test_splits_of_other_names(tmp_path):
    files = lay_out(tmp_path, "train_sft-00000-of-00001", "train_gen-00000-of-00001", "extra/0000", "dev")
    for url in (tmp_path, f"{tmp_path}/**/*.parquet"):
        found = [ids_in(url, split=name) for name in ("train_sft", "train_gen", "extra", "dev", "validation")]
        assert found == [[0], [1], [2], [3], [3]]
    assert ids_in(files, split="train_gen") == [1]
    for split, message in (("train", "no split 'train'"), (["dev"], "must be a name")):
        with pytest.raises(ValueError, match=message):
            make_reader(tmp_path, split=split)


@pytest.mark.parametrize(
    "names",
    [("split=train/a", "split=my_test/a"), ("trains", "latest"), ("a-00000-of-00001", "b-00000-of-00001")],
)
def test_other_folders_give_no_warning(tmp_path, names):
    lay_out(tmp_path, *names)
    assert ids_in(tmp_path) == [0, 1]


def test_several_subsets_give_a_warning(tmp_path):
    lay_out(tmp_path, "de/train-00000-of-00001", "en/train-00000-of-00001")
    with pytest.warns(UserWarning, match=r"all of the folders \['de', 'en'\]"):
        assert ids_in(tmp_path, split="train") == [0, 1]


def write_labels(path, names):
    label = {"names": names, "_type": "ClassLabel"}
    features = {"label": label, "tags": {"feature": label, "_type": "List"}, "old": [label]}
    note = {"info": {"features": {"id": {"dtype": "int64", "_type": "Value"}, **features}}}
    columns = {"id": [0], "label": [1], "tags": [[0]], "old": [[1]]}
    write(path, pa.table(columns, metadata={"huggingface": json.dumps(note)}))


def test_class_names(tmp_path):
    write_labels(tmp_path / "a", ["cat", "dog"])
    names = pickle.loads(pickle.dumps(make_reader(tmp_path))).schema.class_names
    assert names == {name: ["cat", "dog"] for name in ("label", "tags", "old")}
    edit = TransformSpec(lambda row: row, [("label", float, (), False)])
    assert list(make_reader(tmp_path, ["label", "old"], transform_spec=edit).schema.class_names) == ["old"]
    write_labels(tmp_path / "b", ["dog", "cat"])
    with pytest.warns(UserWarning, match="different class names"):
        assert make_reader(tmp_path).schema.class_names == {}


def test_a_column_may_be_called_class_names(tmp_path):
    assert make_reader(write(tmp_path / "a", {"id": [0]})).schema.class_names == {}
    assert make_reader(write(tmp_path / "b", {"class_names": [0]})).schema.class_names.name == "class_names"
