"""Shows, saves and loads what was found."""
