"""Command-line tools that run on Spark."""
