"""Writing and reading small datasets at the level of the store."""

import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat._petastorm.parquet_dataset import ParquetDataset
from petastorm_repeat._schema.stored import UNISCHEMA_KEY, dump_schema
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._sources.parquet.manifest import load_manifest


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(columns if isinstance(columns, pa.Table) else pa.table(columns), path, **options)
    return path


def write_sidecar(folder, keys=(), unischema=None):
    keys = dict(keys) | ({} if unischema is None else {UNISCHEMA_KEY: dump_schema(unischema)})
    pq.write_metadata(pa.schema([("id", pa.int64())], keys), folder / "_common_metadata")


def manifest_of(url, **options):
    return load_manifest(list_dataset(url, **options))


def table_of(url, **options):
    return ParquetDataset(list_dataset(url, **options)).read()


def ids_in(url, **options):
    return table_of(url, **options)["id"].to_pylist()
