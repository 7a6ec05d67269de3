"""Runs the benchmark. docs/performance.md describes the method."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import (
    digest,
    features,
    mixing,
    packing,
    recommenders,
    release,
    remote,
    scaling,
    spark,
    speed,
    stats,
    tables,
    validator,
    virtual_shards,
)
from benchmarks.measuring import Settings

SECTIONS = {
    "speed": speed.against_others,
    "epochs": speed.over_epochs,
    "row-functions": speed.row_functions,
    "pytorch": speed.in_pytorch,
    "spark": spark.measure,
    "recommenders": recommenders.measure,
    "packing": packing.measure,
    "stats": stats.measure,
    "release": release.measure,
    "memory": scaling.memory,
    "hidden-memory": scaling.hidden_memory,
    "first-batch": scaling.first_batch,
    "bucketing": scaling.bucketing,
    "planning": scaling.planning,
    "resuming": scaling.resuming,
    "virtual-shards": virtual_shards.measure,
    "tables": tables.measure,
    "mixtures": features.mixtures,
    "images": features.images,
    "s3": remote.measure,
    "validator": validator.measure,
    "digest": digest.measure,
    "mixing": mixing.measure,
}


def main():
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="sections to run")
    parser.add_argument("--cases", nargs="+", default=[], help="of a section, by a part of the name")
    parser.add_argument("--without", nargs="+", default=[], help="contenders to leave out, such as Grain")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each contender")
    parser.add_argument("--scale", type=float, default=1.0, help="share of the rows, for a quick check")
    parser.add_argument("--against", default="5b117ca", help="the commit to compare with")
    parser.add_argument("--earlier", action="store_true", help="run each section as of that commit too")
    parser.add_argument("--data", type=Path, help="keep the generated data, about 25 GB, in this folder")
    parser.add_argument("--json", type=Path, help="write all results here")
    parser.add_argument("--plot", type=Path, help="a folder for the plots of speed and mixing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = (arguments.data or Path(scratch)).resolve()
        chosen = tuple(arguments.without), tuple(arguments.cases)
        settings, results = Settings(data, arguments.repeats, arguments.scale, arguments.against, *chosen), {}
        for name in arguments.only:
            results[name] = SECTIONS[name](settings)
            if arguments.earlier:
                release.run_earlier(settings, name)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))
    for name, section in {"speed": speed, "mixing": mixing}.items():
        if arguments.plot and name in results:
            section.plot(results[name], arguments.plot / f"{name}.png")


if __name__ == "__main__":
    main()
