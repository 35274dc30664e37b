"""Files that appear whole or not at all."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path, only_writer: bool = False) -> Iterator[Path]:
    """A path beside `target` to write to. When the block ends, that file is synced and takes the place of `target`.

    If the block raises, `target` stays as it was. If this is the `only_writer` of `target`, the path is the same each
    time, so that what a killed process left there is replaced too.
    """
    writer = 'only' if only_writer else secrets.token_hex(4)
    partial = target.with_name(f'.{target.name[:200]}.{writer}.partial')
    try:
        yield partial
        with partial.open('rb+') as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
