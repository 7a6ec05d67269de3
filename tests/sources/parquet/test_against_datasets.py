"""Drawn layouts and cards: a reader takes the files that Hugging Face's `datasets` takes."""

import os
import random
from collections import Counter

import pytest
import yaml

from petastorm_repeat._sources.tables import open_dataset
from tests.support.stores import write

FOLDERS = [
    "",
    "",
    "data/",
    "data/",
    "en/",
    "data/fr/",
    "train/",
    "test/",
    "en/dev/",
    "my-training2/",
    "latest/",
]
STEMS = ["train", "test", "val", "eval_1", "x.testing", "contest", "extra", "train_sft", "0000", "Train"]
ENDINGS = ["", "", "-00000-of-00002", "-00001-of-00002-ab12", "-0-of-2"]
PATHS = ["**", "*", "data/*", "data/**", "**/train*", "*/*.parquet", "./en/**/*", "**/[tv]*-?????-of-*"]


def draw_config(rng, name, names):
    def paths():
        chosen = rng.sample([*PATHS, *names], rng.randint(1, 2))
        return chosen[0] if rng.random() < 0.5 else chosen

    config = {"config_name": name}
    if rng.random() < 0.3:
        config["default"] = rng.random() < 0.7
    if rng.random() < 0.3:
        config["data_dir"] = rng.choice(["data", "en/", "./data/fr"])
    splits = [{"split": each, "path": paths()} for each in rng.sample(["train", "test", "dev"], 2)]
    if files := rng.choice([None, paths(), splits[:1], splits]):
        config["data_files"] = files
    return config


def draw_repository(rng, folder):
    """Returns the subsets to ask for."""
    names = sorted(
        {f"{rng.choice(FOLDERS)}{rng.choice(STEMS)}{rng.choice(ENDINGS)}.parquet" for _ in range(5)}
    )
    for name in names:
        write(folder / name, {"id": [0]})
    if rng.random() < 0.5:
        return [None]
    subsets = rng.sample(["default", "en", "fr"], rng.randint(1, 2))
    card = {"configs": [draw_config(rng, name, names) for name in subsets]}
    if rng.random() < 0.2:
        card["dataset_info"] = [{"config_name": subsets[-1]}]
    if rng.random() < 0.8:
        (folder / "README.md").write_text(f"---\n{yaml.dump(card)}---\nWords.")
    else:
        (folder / ".huggingface.yaml").write_text(yaml.dump(card))
    return [None, *subsets]


@pytest.mark.slow
def test_the_same_files_as_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    seen = Counter()
    for seed in range(int(os.environ.get("LAYOUTS", 80))):
        folder = tmp_path / f"repository{seed}"

        def ours(subset, split, folder=folder):
            return {file.path for file in open_dataset(folder, split=split, subset=subset).files}

        for subset in draw_repository(random.Random(seed), folder):
            try:
                builder = datasets.load_dataset_builder(
                    str(folder), subset, cache_dir=str(tmp_path / "cache")
                )
            except (ValueError, FileNotFoundError) as error:
                if "Config name is missing" in str(error) or "several default" in str(error):
                    seen["no default"] += 1
                    with pytest.raises(ValueError, match="default subset"):
                        ours(None, "train")
                continue
            theirs = {
                str(split): set(map(os.path.normpath, files))
                for split, files in builder.config.data_files.items()
            }
            for split, files in theirs.items():
                try:
                    assert ours(subset, split) == files, (seed, subset, split)
                    seen["same"] += 1
                except FileNotFoundError:
                    assert not files, (seed, subset, split)
                except ValueError as error:
                    assert "looks like another split" in str(error), (seed, subset, split)
                    seen["refused"] += 1
            if len(set(map(frozenset, theirs.values()))) > 1:
                seen["several splits"] += 1
                with pytest.raises(ValueError, match="has the splits"):
                    ours(subset, None)
    assert seen["same"] > 100 and seen["same"] > 10 * seen["refused"], seen
    assert seen["no default"] and seen["several splits"], seen
