"""Neural architecture search for PyTorch that knows what each candidate costs before training it."""

from pathlib import Path as _Path

# In a checkout, `engines/` and `mutators/` sit beside this package; in a wheel they are inside it.
_checkout = _Path(__file__).resolve().parent.parent
if (_checkout / 'engines').is_dir() and not (_Path(__file__).parent / 'engines').is_dir():
    __path__.append(str(_checkout))

__version__ = '0.1.0'
