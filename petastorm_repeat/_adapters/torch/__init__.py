"""From blocks of columns to PyTorch."""
