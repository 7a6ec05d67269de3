"""What needs a Spark session. Only its public API is used, so Spark Connect works where it can."""
