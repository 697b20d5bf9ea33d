"""Bytes that are kept between runs, in the user's cache folder. Whatever goes wrong there costs only time.

An entry is a file that is named by its key, and begins with a digest of the key and the rest. Entries hold machine
code, so one that anyone else could have written is not read.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

_MOST_BYTES = 2**28
_OFF = frozenset({"0", "false", "no", "none", "off"})
_PREFIX = "kernel-"


def folder() -> Path | None:
    """`ODESOLVE_CACHE` moves it or turns it off. Users who name the same place each get a folder in it."""
    named = os.environ.get("ODESOLVE_CACHE", "").strip()
    if named.lower() in _OFF or not hasattr(os, "getuid"):
        return None
    return Path(os.path.expanduser(named or platformdirs.user_cache_dir("odesolve")), f"odesolve-{os.getuid()}")


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(key: str) -> bytes | None:
    if (place := folder()) is None:
        return None
    try:
        with open(os.open(place / (_PREFIX + key), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            is_ours = stat.S_ISREG(status.st_mode) and _is_private(status) and _is_private(place.stat())
            stored = file.read() if is_ours and status.st_size <= _MOST_BYTES else b""
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # The least recently used go first.
    except OSError:
        return None
    return stored[32:] if stored[:32] == _digest(key, stored[32:]) else None


def write(key: str, data: bytes) -> None:
    """A reader sees the whole entry or none."""
    if (place := folder()) is None or len(data) > _MOST_BYTES // 4:
        return
    with contextlib.suppress(OSError):
        place.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(place.stat()):
            _trim(place, _MOST_BYTES - len(data))
            _replace(place / (_PREFIX + key), _digest(key, data) + data)


def _replace(path: Path, data: bytes) -> None:
    handle, draft = tempfile.mkstemp(prefix=_PREFIX, dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _trim(place: Path, most: int) -> None:
    """Another process may be doing the same."""
    entries = []
    for path in place.glob(_PREFIX + "*"):
        with contextlib.suppress(FileNotFoundError):
            entries.append((path.lstat(), path))
    for status, path in sorted(entries, key=lambda x: -x[0].st_mtime):
        most -= status.st_size
        if most < 0:
            path.unlink(missing_ok=True)
