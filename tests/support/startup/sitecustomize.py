"""Python runs this first in each process that a test starts, since conftest.py puts it on PYTHONPATH."""

import gc

# At the default of 700, a quarter of a framework's import goes to collections that find nothing.
gc.set_threshold(100_000)
