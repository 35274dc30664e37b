"""NNI's names for this package.

`install()` lets scripts for NNI 2.x run here. `retiarii_py.compat.nni3` plugs this package into NNI 3.
"""

from .importer import install

__all__ = ['install']
