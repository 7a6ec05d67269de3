"""accelerate, and the Trainer of transformers."""
