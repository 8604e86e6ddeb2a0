"""Compiled code on disk, so that a kernel is built once per machine rather than once per process."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """A cache file is a digest and then the code; one that is missing, damaged or unwritable costs a `build`."""
    path = _folder() / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    image = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(image).digest() + image)
        os.replace(file.name, path)
    return image


def _folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "seqkit")
    return Path(os.environ.get("SEQKIT_CACHE_DIR") or default)
