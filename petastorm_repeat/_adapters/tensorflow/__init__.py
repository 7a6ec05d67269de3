"""From blocks to tf.data."""
