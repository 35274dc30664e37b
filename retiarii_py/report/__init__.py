"""A run as one web page: written to a file, or served while the search goes on."""

from .document import Report, write_report
from .drawings import store_drawings as store_drawings
from .server import serving as serving

__all__ = ['Report', 'write_report']
