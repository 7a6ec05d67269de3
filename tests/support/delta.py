"""Commits that deltalake cannot make: deletion vectors, and changes to mapped columns."""

import base64
import json
import struct
import uuid
import zlib
from pathlib import Path

from pyroaring import BitMap64

_MAGIC = 1681511377
_Z85 = bytes.maketrans(
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
)
VECTORS = {"delta.enableDeletionVectors": "true"}


def _commits(folder):
    return sorted(Path(folder, "_delta_log").glob("*.json"))


def _actions(folder):
    return [json.loads(line) for path in _commits(folder) for line in path.read_text().splitlines()]


def commit(folder, *actions):
    path = Path(folder, "_delta_log", f"{len(_commits(folder)):020}.json")
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(action) + "\n" for action in actions))


def live_files(folder):
    """The `add` action of each file, by its path."""
    files = {}
    for path in _commits(folder):
        actions = list(map(json.loads, path.read_text().splitlines()))
        for action in actions:
            files.pop(action.get("remove", {}).get("path"), None)
        files |= {action["add"]["path"]: action["add"] for action in actions if "add" in action}
    return files


def rows_in(add):
    return json.loads(add["stats"])["numRecords"]


def z85(data):
    return base64.b85encode(data, pad=True).translate(_Z85).decode()


def write_vector(folder, positions, storage="u", prefix=""):
    """Returns its description in the log."""
    positions, name = BitMap64(map(int, positions)), uuid.uuid4()
    data = struct.pack("<I", _MAGIC) + positions.serialize()
    vector = {"storageType": storage, "sizeInBytes": len(data), "cardinality": len(positions)}
    if storage == "i":
        return vector | {"pathOrInlineDv": z85(data)}
    path = Path(folder, prefix, f"deletion_vector_{name}.bin")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\1" + struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data)))
    return vector | {
        "pathOrInlineDv": prefix + z85(name.bytes) if storage == "u" else path.as_uri(),
        "offset": 1,
    }


def delete_by_vectors(folder, choose, **storage):
    """`choose(add)` gives the positions in a file that are deleted from now on."""
    actions = []
    for add in live_files(folder).values():
        if len(positions := list(choose(add))):
            vector = write_vector(folder, positions, **storage)
            actions += [{"remove": add | {"deletionTimestamp": 0}}, {"add": add | {"deletionVector": vector}}]
    commit(folder, {"commitInfo": {"operation": "DELETE"}}, *actions)


def writes_mapped_columns():
    """The public tables test those with any version."""
    import deltalake

    return tuple(map(int, deltalake.__version__.split(".")[:2])) >= (1, 7)


def require_features(folder, *names):
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], names)
    commit(folder, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})


def change_fields(folder, change):
    """`change(fields)` edits the schema's list of fields."""
    *_, metadata = (action["metaData"] for action in _actions(folder) if "metaData" in action)
    schema = json.loads(metadata["schemaString"])
    change(schema["fields"])
    if "delta.columnMapping.maxColumnId" in metadata["configuration"]:
        metadata["configuration"]["delta.columnMapping.maxColumnId"] = "10000"
    commit(folder, {"metaData": metadata | {"schemaString": json.dumps(schema)}})


def mapped_field(name, kind, number):
    notes = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"col-{number}"}
    return {"name": name, "type": kind, "nullable": True, "metadata": notes}


def convert(folder, schema, files):
    """Make a table, with deletion vectors allowed, of the Parquet files that lie in a folder."""
    import pyarrow.parquet as pq
    from deltalake import Schema

    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    metadata = {"id": str(uuid.uuid4()), "format": {"provider": "parquet", "options": {}}}
    metadata |= {"schemaString": Schema.from_arrow(schema).to_json(), "partitionColumns": []}
    adds = [
        {"path": file.name, "size": file.stat().st_size, "modificationTime": 0, "dataChange": True}
        | {"partitionValues": {}, "stats": json.dumps({"numRecords": pq.read_metadata(file).num_rows})}
        for file in files
    ]
    commit(
        folder,
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"metaData": metadata | {"configuration": VECTORS}},
        *({"add": add} for add in adds),
    )
