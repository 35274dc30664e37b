"""For the processes that tests start. Most of their time is imports, and a quarter of that is the cycle collector's."""

import gc

gc.set_threshold(50_000)
