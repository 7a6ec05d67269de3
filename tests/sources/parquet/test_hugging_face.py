import json
import pickle

import pyarrow as pa
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat.spark import make_spark_converter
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
        ("train/train-0", "train/test-1", "test/train-0"),
        ("train_0", "my.training1", "contest-eval"),
    ],
)
def test_the_usual_forms(tmp_path, names):
    lay_out(tmp_path, *names)
    (tmp_path / "README.md").write_text("A card, which is in no split.")
    assert ids_in(tmp_path, split="train") == [0, 1] and ids_in(tmp_path, split="test") == [2]
    with pytest.raises(ValueError, match=r"no split 'validation'.*\['test', 'train'\]"):
        make_batch_reader(tmp_path, split="validation")
    with pytest.raises(ValueError, match=r"the splits \['test', 'train'\].*split='train'.*split='all'"):
        make_reader(tmp_path)
    assert ids_in(tmp_path, split="all") == ids_in(f"{tmp_path}/**/*.parquet") == [0, 1, 2]


def test_splits_of_other_names(tmp_path):
    files = lay_out(tmp_path, "train_sft-00000-of-00001", "train_gen-00000-of-00001", "extra/0000", "dev")
    for url in (tmp_path, f"{tmp_path}/**/*.parquet"):
        found = [ids_in(url, split=name) for name in ("train_sft", "train_gen", "extra", "dev", "validation")]
        assert found == [[0], [1], [2], [3], [3]]
    assert ids_in(files, split="train_gen") == [1]
    for split, message in (("test", "no split 'test'"), (["dev"], "must be a name")):
        with pytest.raises(ValueError, match=message):
            make_reader(tmp_path, split=split)


@pytest.mark.parametrize(
    "names",
    [
        ("split=train/a", "split=my_test/a"),
        ("trains", "latest"),
        ("a-00000-of-00001", "b-00000-of-00001"),
        ("model_eval/a", "other/a"),
        ("train_test/a", "train_test/b"),
    ],
)
def test_other_folders_are_read_whole(tmp_path, names):
    lay_out(tmp_path, *names)
    (tmp_path / "train.py").write_text("pass")
    assert ids_in(tmp_path) == [0, 1]


def test_with_no_word_of_a_split_all_files_are_for_training(tmp_path):
    lay_out(tmp_path, "a/0", "b/1")
    assert ids_in(tmp_path, split="train") == [0, 1]
    with pytest.raises(ValueError, match=r"no split 'test'.*\['train'\]"):
        make_reader(tmp_path, split="test")
    with pytest.raises(ValueError, match="cannot choose among these locations"):
        make_reader([tmp_path / "a", tmp_path / "b"], split="train")


@pytest.mark.parametrize(("column", "first", "second"), [("split", "a", "b"), ("set", "train", "test")])
def test_a_partition_is_no_split(tmp_path, column, first, second):
    lay_out(tmp_path, f"{column}={first}/a", f"{column}={second}/a")
    assert ids_in(tmp_path) == [0, 1] and ids_in(tmp_path, filters=[(column, "=", first)]) == [0]
    with pytest.raises(ValueError, match=f"partitioned by '{column}'.*filters"):
        make_reader(tmp_path, split="train")


@pytest.mark.parametrize(
    "names", [("training_data/train", "training_data/test"), ("train_test/train/a", "train_test/test/a")]
)
def test_an_outer_folder_does_not_bring_test_rows_into_training(tmp_path, names):
    lay_out(tmp_path, *names)
    with pytest.raises(ValueError, match="looks like another split"):
        make_reader(tmp_path, split="train")
    assert ids_in(tmp_path / names[0].partition("/")[0], split="train") == [0]


@pytest.mark.parametrize(
    ("names", "other"),
    [
        (("train/a", "test"), "test"),
        (("training_data/train", "training_data/test"), "test"),
        (("train-00000-of-00001", "unsupervised-00000-of-00001"), "unsupervised"),
    ],
)
def test_a_split_that_the_hub_passes_over_does_not_join_training(tmp_path, names, other):
    lay_out(tmp_path, *names)
    with pytest.raises(ValueError, match=f"has the splits .*'{other}'"):
        make_reader(tmp_path)


def test_a_list_of_files_is_split_by_their_folders_too(tmp_path):
    files = lay_out(tmp_path, "train/train-0", "test/train-0", "split=train/a", "split=test/a", "b", "c")
    assert ids_in(files[:2], split="train") == [0]
    for listed, message in ((files[2:4], "partitioned by 'split'"), (files[4:], "cannot choose among")):
        with pytest.raises(ValueError, match=message):
            make_reader(listed, split="train")


def test_each_folder_of_a_list_has_its_own_layout(tmp_path):
    lay_out(tmp_path, "a/data/train-00000-of-00001", "b/train/0", "b/test/0")
    folders = [tmp_path / "a", tmp_path / "b"]
    assert (ids_in(folders, split="train"), ids_in(folders, split="test")) == ([0, 1], [2])
    with pytest.raises(ValueError, match="b has the splits"):
        make_reader(folders)


CARD = """---
license: mit
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: data/en/train-*
  - split: test
    path: [data/en/test-*, ./data/en/test-0.parquet]
- config_name: no
  data_dir: data/no
- config_name: 2020.10
  data_files: _old/*.parquet
---
# Words
"""


@pytest.fixture
def repository(tmp_path):
    lay_out(tmp_path, "data/en/train-0", "data/en/test-0", "data/no/train-0", "_old/a", "_old/_temporary")
    (tmp_path / "README.md").write_text(CARD)
    return tmp_path


@pytest.mark.parametrize(
    "saved",
    [
        CARD.encode(),
        ("\n" + CARD).replace("\n", "\r\n").encode("utf-8-sig"),
        CARD.replace("---", "--- ").encode() + "déjà".encode("latin-1"),
    ],
)
def test_a_card_names_the_subsets(repository, saved):
    (repository / "README.md").write_bytes(saved)
    assert [ids_in(repository, split=name) for name in ("train", "test", "all")] == [[0], [1], [0, 1]]
    assert (ids_in(repository, subset="no"), ids_in(repository, subset="2020.10")) == ([2], [3])
    assert len(make_spark_converter(repository, split="all", subset="en")) == 2


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("", "", {"split": None}, r"has the splits \['test', 'train'\]"),
        ("", "", {"subset": "fr"}, r"no subset 'fr'.*\['en', 'no', '2020.10'\]"),
        ("", "", {"subset": 1}, "subset must be a name"),
        ("true", "false", {}, r"no default subset.*\['en', 'no', '2020.10'\]"),
        ("name: no", "name: default", {}, "several default subsets"),
        ("configs", "others", {"subset": "en"}, "needs a folder whose README.md lists configs"),
        ("license: mit", "license: [", {}, "README.md.*YAML is not valid"),
        ("license: mit", "a: !!python/object/apply:os.getcwd []", {}, "YAML is not valid"),
        ("license: mit", "a: " + "[" * 2000, {}, "YAML is not valid"),
        ("- config_name: no", "- name: no", {}, "needs a config_name"),
        ("split: test", "split: train", {}, "a split and a path for each split"),
        ("data/en/train-*", "../*", {}, "leads out of the dataset's folder"),
        ("data/en/train-*", "data/**.parquet", {}, "is no pattern"),
        ("data/en/train-*", "data/fr/*", {}, "no Parquet file is there"),
        ("data/en/train-*", "[data/en/train-*, lost.parquet]", {}, "lost.parquet.*no such file"),
        ("  default: true", "  default: true\n  filters: [[id, '>', 1]]", {}, "filters of its own"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_a_card_refuses(repository, old, new, options, message):
    (repository / "README.md").write_text(CARD.replace(old, new))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        make_reader(repository, **{"split": "train", **options})


def test_a_card_that_cannot_be_read_is_not_ignored(repository):
    huge = CARD.replace("mit", "m" * (8 << 20)).encode()
    for saved, message in ((CARD.encode("utf-16"), "not saved as UTF-8"), (huge, "more than 8 MB")):
        (repository / "README.md").write_bytes(saved)
        with pytest.raises(ValueError, match=message):
            make_reader(repository, split="train")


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
    write_labels(tmp_path / "b", ["cat", "dog", "hen"])
    assert make_reader(tmp_path).schema.class_names["label"] == ["cat", "dog", "hen"]
    write_labels(tmp_path / "c", ["dog", "cat"])
    with pytest.raises(ValueError, match="one number stands for several classes"):
        make_reader(tmp_path)
    assert make_reader(tmp_path, ["id"]).schema.class_names == {}


def test_a_column_may_be_called_class_names(tmp_path):
    assert make_reader(write(tmp_path / "a", {"id": [0]})).schema.class_names == {}
    assert make_reader(write(tmp_path / "b", {"class_names": [0]})).schema.class_names.name == "class_names"
