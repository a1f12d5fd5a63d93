"""Telling a checkpoint that has sealed files."""

from pathlib import Path


def has_sealed_files(folder: Path) -> bool:
    try:
        with open(folder / "manifest.json", "rb") as manifest:
            start = manifest.read(256)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return False
    return start.startswith(b'{"checksum":') and b'"sealed-files"' in start
