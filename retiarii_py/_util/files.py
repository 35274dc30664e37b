"""Files that appear whole or not at all, and a check that they have stayed so."""

from __future__ import annotations

import os
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import StoreError

_FOLDER_BIT = 0x10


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


def check_archive(path: Path) -> None:
    """Raise `StoreError` if what `torch.save` wrote is damaged. It stores checksums, but `torch.load` reads none."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch leaves a tensor unread, and so full of garbage, if its entry is marked as a folder.
            folders = (entry.filename for entry in archive.infolist() if entry.external_attr & _FOLDER_BIT)
            damaged = archive.testzip() or next(folders, None)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a changed byte in a header can lead to almost any
        raise StoreError(f'{path} is damaged: it is empty, cut short or overwritten ({error}).') from error
    if damaged is not None:
        raise StoreError(f'{path} is damaged: its part {damaged} is not as it was written.')
