"""For every Python process of `make test`. It saves a third of torch's import and of its exit."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
