"""Cutting a data set into batches, and long sequences into chunks."""

from ._batching import batches, chunks

__all__ = ["batches", "chunks"]
