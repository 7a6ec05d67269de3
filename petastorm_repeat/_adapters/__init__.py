"""From blocks to Python rows, tf.data and PyTorch. Knows nothing of files."""
