"""Help for testing code that uses a reader."""
