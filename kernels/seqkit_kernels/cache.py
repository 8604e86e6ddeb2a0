"""Compiled code on disk, so that a kernel is built once per machine rather than once per process."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

_MOST_FILES = 8192  # of some 20 KB each
_OURS = re.compile("[0-9a-f]{64}")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """A cache file is a digest and then the code. One that is missing, damaged, unwritable or still being written
    by another process costs a `build`."""
    path = _folder() / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    image = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(image).digest() + image)
        _drop_oldest(path.parent)
    return image


def _drop_oldest(folder: Path) -> None:
    names = list(filter(_OURS.fullmatch, os.listdir(folder)))
    if len(names) > _MOST_FILES:
        for path in sorted((folder / name for name in names), key=os.path.getmtime)[: len(names) // 2]:
            path.unlink(missing_ok=True)


def _folder() -> Path:
    """No shell expands a `~` that is set in a notebook, a Dockerfile or an .env file."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "seqkit")
    return Path(os.path.expanduser(os.environ.get("SEQKIT_CACHE_DIR") or default))
