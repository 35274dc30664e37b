"""Whether the program was written for NNI, for the few attributes that only such a program expects."""

from __future__ import annotations

import sys


def serves_nni() -> bool:
    """Whether `compat.install` has provided NNI's names in this process."""
    return 'nni.retiarii' in sys.modules
