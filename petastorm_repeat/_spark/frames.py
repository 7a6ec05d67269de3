"""Reading and reshaping DataFrames."""

from typing import Any

from petastorm_repeat._schema.storage import spark_type_of
from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat._sources.stores.urls import file_url, parse_url, resolve


def column(name: str) -> Any:
    """The column of exactly this name, which may hold dots."""
    from pyspark.sql.functions import col

    return col("`" + name.replace("`", "``") + "`")


def spark_url(url: Any) -> str:
    """To Spark a plain path is on the cluster's default filesystem; to us it is local."""
    parsed = parse_url(url)
    return parsed.text if parsed.scheme else file_url(resolve(url)[1])


def read_stored(spark: Any, url: Any, listing: Listing) -> Any:
    """A Petastorm dataset's encoded cells. Spark alone would guess partition types, and read 007 as 7."""
    from pyspark.sql.types import StructField, StructType

    assert listing.stored_schema is not None
    declared = listing.stored_schema.fields
    fields = [
        StructField(field.name, spark_type_of(declared[field.name]).to_pyspark())
        if field.name in listing.partition_schema.names and field.name in declared
        else field
        for field in spark.read.parquet(spark_url(url)).schema
    ]
    return spark.read.schema(StructType(fields)).parquet(spark_url(url))


def with_float_type(df: Any, dtype: str | None) -> Any:
    """Cast floats and arrays of floats to `dtype`, and turn ML vectors into arrays."""
    return df.select([_converted(field, dtype).alias(field.name) for field in df.schema])


def _converted(field: Any, dtype: str | None) -> Any:
    from pyspark.sql import functions, types

    values, kind = column(field.name), field.dataType
    if type(kind).__name__ == "VectorUDT":
        from pyspark.ml.functions import vector_to_array

        return functions.when(values.isNotNull(), vector_to_array(values, dtype or "float64"))
    floats = (types.FloatType, types.DoubleType)
    wanted = types.FloatType() if dtype == "float32" else types.DoubleType()
    if dtype is not None and isinstance(kind, floats):
        return values.cast(wanted)
    if dtype is not None and isinstance(kind, types.ArrayType) and isinstance(kind.elementType, floats):
        return values.cast(types.ArrayType(wanted, kind.containsNull))
    return values
