"""On the path of every process that the checks start, to make the start and the exit quicker.

Importing torch and transformers makes a million objects that all stay alive, and Python's garbage
collector would spend two fifths of the time looking through them again and again.
"""

import atexit
import gc
import os

gc.set_threshold(200_000, 50, 50)
atexit.register(gc.freeze)

if library := os.environ.get("STAND_IN_CUDA"):  # set by second_device.py
    import ctypes

    ctypes.CDLL(library)  # before torch is imported

    import stand_in_cuda

    stand_in_cuda.install()
