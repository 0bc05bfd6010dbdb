"""Python runs this at the start of each process that the tests launch.

A fifth of the time to import torch and transformers is the garbage collector's, and it scans them all again at exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
