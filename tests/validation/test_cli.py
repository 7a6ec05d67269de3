import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import EpochValidator, cli
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat.cli import main
from tests.support.datasets import write_ids


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path / "data", [2, 0, 14, 4], **{"a [b]": lambda i: f"n{i}" if i % 5 else None})


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


def test_inspect(run, url, capsys):
    status, facts = run("inspect", url)
    assert (status, facts["rows"], facts["files"], facts["row_groups"]) == (0, 20, 2, 4)
    assert facts["rows_per_row_group"] == {"min": 0, "median": 2, "max": 14, "skew": 2.8}
    assert main(["inspect", url]) == 0
    lines = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()
    ]
    assert ["a [b]", "string", "4"] in lines


@pytest.mark.parametrize("statistics", [True, False])
def test_inspect_counts_null_cells_of_any_column(run, tmp_path, statistics):
    nested = {"point": [{"x": 1, "y": None}, None, None], "list": [[], [None], None], "last": [1, None, 3]}
    for folder, columns in [("k=1", nested), ("k=__HIVE_DEFAULT_PARTITION__", {"last": [4]})]:
        (tmp_path / folder).mkdir()
        pq.write_table(pa.table(columns), tmp_path / folder / "part.parquet", write_statistics=statistics)
    columns = run("inspect", tmp_path)[1]["columns"]
    assert {column["name"]: column["nulls"] for column in columns} == {
        "k": 1,
        "point": 3,
        "list": 2,
        "last": 1,
    }


def test_inspect_says_which_columns_are_stored_sorted(run, tmp_path, capsys):
    columns = {
        "label": lambda i: f"class {i // 250}",
        "falling": lambda i: -i / 2,
        "in_each_file": lambda i: i % 1000,
        "mixed": lambda i: i * 37 % 10,
        "constant": lambda i: 1,
        "rare": lambda i: i % 700 == 350,
        "nested": lambda i: [i],
    }
    write_ids(tmp_path / "day=1", [100] * 20, groups_per_file=10, **columns)

    def ordered():
        return [column["name"] for column in run("inspect", tmp_path)[1]["columns"] if column["sorted"]]

    assert ordered() == ["id", "label", "falling", "in_each_file"]
    main(["inspect", str(tmp_path)])
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("Stored sorted by: id, label,") and "virtual_shards" in last
    write_ids(tmp_path / "day=2", [1], **columns)
    assert ordered()[0] == "day"


def test_audit_measures_the_labels_mixing(run, tmp_path):
    url = write_ids(tmp_path, [400] * 10, label=lambda i: i // 400)
    options = [
        "audit",
        url,
        "--label",
        "label",
        "--seed",
        0,
        "--batch-size",
        80,
        "--shuffle-buffer-size",
        800,
    ]
    status, plain = run(*options)
    assert (status, plain["epochs"][0]["label_mixing"] < 0.2) == (0, True)
    assert "virtual_shards" in plain["poor_mixing"]
    # Each worker reads two or three labels, and each step holds all.
    mended = run(*options, "--virtual-shards", 20, "--shard-count", 4)[1]
    assert (mended["epochs"][0]["label_mixing"] > 0.95, mended["poor_mixing"]) == (True, None)


def test_a_long_audit_shows_progress_in_a_log(url, capsys, monkeypatch):
    main(["audit", url])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(cli, "_SECONDS_BETWEEN_LINES", 0)
    main(["audit", url, "--batch-size", "10"])
    assert capsys.readouterr().err.splitlines() == [f"audit: {rows} of 40 rows" for rows in (10, 20, 30, 40)]


def test_a_dataset_that_petastorm_wrote(run, shared_data):
    url = shared_data / "petastorm-legacy" / "0.4.0"
    fields = {column["name"]: column["field"] for column in run("inspect", url)[1]["columns"]}
    assert "CompressedImageCodec" in fields["image_png"]
    status, report = run("audit", url, "--key", "id", "--columns", "image.*")
    assert (status, [epoch["count"] for epoch in report["epochs"]]) == (0, [100, 100])


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ([], 20),
        (["--key", "id", "--key", "a [b]", "--rows", "--shuffle-buffer-size", 9], 20),
        (["--filters", '[["id", ">=", 15]]', "--batch-size", 2], 5),
        (["--shard-count", 3, "--shard-remainder", "pad", "--reshard-each-epoch", "--seed", 0], 20),
        (["--shard-count", 3, "--cur-shard", 2], 6),
        (["--shard-count", 2, "--virtual-shards", 4, "--keep", "digest"], 20),
    ],
)
def test_audit(run, url, options, count):
    status, report = run("audit", url, "--epochs", 3, *options)
    assert (status, report["ok"], [epoch["count"] for epoch in report["epochs"]]) == (0, True, [count] * 3)


def test_audit_passes_the_shuffle_options_on(run, url):
    def second_epoch(*options):
        return run("audit", url, "--seed", 0, *options)[1]["epochs"][1]

    assert second_epoch("--no-shuffle-row-groups")["same_order"] is True
    assert second_epoch("--shuffle-buffer-size", 20)["mixing"] > 0.5


def test_audit_of_a_faulty_reader_exits_with_one(run, url, monkeypatch):
    read = Manifest.read
    monkeypatch.setattr(Manifest, "read", lambda *a: read(*a).take([0, 0]) if a[1] == 0 else read(*a))
    status, report = run("audit", url, "--key", "id")
    assert (status, report["epochs"][0]["missing"]["examples"]) == (1, [1])


def test_report_merges_and_writes(run, url, tmp_path):
    files = [tmp_path / f"{shard}.parquet" for shard in range(3)]
    for shard, file in enumerate(files):
        assert run("audit", url, "--shard-count", 3, "--cur-shard", shard, "--save", file)[0] == 0
    assert [run("report", *files[:count])[0] for count in (1, 2, 3)] == [0, 1, 0]
    run("report", *files[:2], "--html", tmp_path / "page.html", "--save", tmp_path / "two.parquet")
    assert "no report from shard 2 of 3" in (tmp_path / "page.html").read_text()
    assert run("report", tmp_path / "two.parquet", files[2])[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "{url}/absent"], "absent"),
        (["audit", "{url}", "--key", "idd"], "idd"),
        (["audit", "{url}", "--columns", "id,a"], "No column matches ['id,a']"),
        (["audit", "{url}", "--key", "id", "--columns", "a .*", "--columns", "b"], "No column matches ['b']"),
        (["audit", "{url}", "--key", "id", "--label", "class"], "No column matches ['class']"),
        (["audit", "{url}", "--cur-shard", "1"], "shard_count"),
        (["audit", "{url}", "--rows", "--batch-size", "2"], "--batch-size"),
        (["audit", "{url}", "--filters", '[["nope", "=", 1]]'], "nope"),
        (["report", "{url}/part-00000.parquet"], "not an epoch report"),
    ],
)
@pytest.mark.filterwarnings("ignore:No field matches")
def test_bad_input_exits_with_two(url, capsys, arguments, message):
    assert main([each.replace("{url}", url) for each in arguments]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and message in printed.err.splitlines()[-1]


@pytest.mark.parametrize(
    "arguments", [[], ["audit"], ["audit", "x", "--epochs", "0"], ["audit", "x", "--filters", "["]]
)
def test_bad_usage_exits_with_two(arguments):
    with pytest.raises(SystemExit) as raised:
        main(arguments)
    assert raised.value.code == 2


def test_the_status_reaches_the_shell(tmp_path):
    validator = EpochValidator("id", range(3))
    validator.record(0, [0, 1, 1])
    validator.report().save(tmp_path / "report.parquet")
    command = [sys.executable, "-m", "petastorm_repeat.cli", "report", tmp_path / "report.parquet"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "1 repeated (1); 1 missing (2)" in done.stdout


def test_control_characters_in_names_stay_text(tmp_path, capsys):
    name = "a\x1b]0;title\x07\x9b2J\u202e"
    pq.write_table(pa.table({name: [1, 2, 3], "b": [{name: 1}] * 3}), tmp_path / "a", row_group_size=1)
    assert main(["inspect", str(tmp_path)]) == 0
    (tmp_path / name).write_text("No Parquet, and so named in an error.")
    assert main(["audit", str(tmp_path)]) == 2
    out, errors = capsys.readouterr()
    shown = r"a\x1b]0;title\x07\x9b2J\u202e"
    assert (out.count(shown), shown in errors) == (3, True)
    assert (out + errors).replace("\n", "").isprintable()
