"""The parts of the validator that serve TensorFlow, Spark or a trainer."""
