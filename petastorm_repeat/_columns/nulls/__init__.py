"""What becomes of null values."""
