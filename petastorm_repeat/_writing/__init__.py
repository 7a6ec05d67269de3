"""Writing datasets, their metadata and their indexes. Nothing here needs Spark."""
