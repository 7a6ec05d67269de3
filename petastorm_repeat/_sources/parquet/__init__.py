"""From a listing to a manifest of row groups, and from a row group's number to its columns."""
