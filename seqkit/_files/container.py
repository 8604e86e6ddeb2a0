"""A safetensors file whose metadata has seqkit's format version and a JSON header."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from .._core.errors import bad_value, cause
from .atomic import replace_file

VERSION = 1
"""A change that an earlier release would misread takes a new number, and every earlier number stays readable."""


class Contents(NamedTuple):
    kind: str
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


def write(path: Path, contents: Contents) -> None:
    metadata = {"seqkit": contents.kind, "format_version": str(VERSION), "header": json.dumps(contents.header)}
    arrays = {name: np.asarray(array, order="C") for name, array in contents.arrays.items()}  # it ignores strides
    replace_file(path, safetensors.numpy.save(arrays, metadata))


def read(path: Path) -> Contents:
    who = f"load({str(path)!r})"
    with path.open("rb") as file:
        first_of_header = file.read(9)[8:]
    try:
        stored = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        problem = "truncated or damaged" if first_of_header in (b"{", b"") else "not a safetensors file"
        raise bad_value(f"{who}: this is {problem} ({error}).") from None
    with stored:
        metadata = stored.metadata() or {}
        if "seqkit" not in metadata:
            raise bad_value(
                f"{who}: this safetensors file was not written by seqkit. Convert PyTorch's layers with "
                "sk.interop.from_torch, or pass named arrays to layer.load_state_dict."
            )
        with parsing(who):
            version = int(metadata["format_version"])
        if not 1 <= version <= VERSION:
            raise bad_value(
                f"{who}: this file has format version {version}, and this seqkit reads up to {VERSION}. "
                "It was written by a newer seqkit; upgrade to read it."
            )
        with parsing(who):
            return Contents(metadata["seqkit"], json.loads(metadata["header"]), stored.get_tensors())


@contextmanager
def parsing(who: str) -> Iterator[None]:
    """Whatever goes wrong inside is the file's fault."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise bad_value(f"{who}: this file is damaged ({type(error).__name__}: {cause(error)}).") from error
