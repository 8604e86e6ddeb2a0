"""Optional dependencies, which are imported only by the functions that need them."""

from importlib import import_module


def require(who: str, library: str, extra: str) -> None:
    try:
        import_module(library)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{who} needs {error.name}, from seqkit's extra {extra!r}: pip install 'seqkit[{extra}]'", name=error.name
        ) from error
