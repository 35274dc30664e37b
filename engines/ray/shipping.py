"""The user's own modules, for machines that do not have them."""

from __future__ import annotations

from pathlib import Path

from ..workers.sources import Modules


def install(modules: Modules, directory: Path) -> list[str]:
    """The import path of `modules` here. What is missing, or there in another version, goes under `directory`."""
    path = []
    for number, (root, files) in enumerate(modules):
        if not _holds(root, files):  # where it does, the code also finds whatever lies beside it
            for name, data in files.items():
                file = directory / str(number) / name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
            path.append(str(directory / str(number)))
        path.append(str(root))
    return path


def _holds(root: Path, files: dict[str, bytes]) -> bool:
    try:
        return all((root / name).read_bytes() == data for name, data in files.items() if name.endswith('.py'))
    except OSError:
        return False
