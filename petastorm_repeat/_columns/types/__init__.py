"""From the types that files store to the fields that a reader delivers."""
