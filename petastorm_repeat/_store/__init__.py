"""From a URL to a sorted manifest of row groups. Knows nothing of epochs."""
