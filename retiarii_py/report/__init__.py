"""A run as one web page: written to a file, or served while the search goes on."""

from .document import Report, write_report
from .server import serving as serving

__all__ = ['Report', 'write_report']
