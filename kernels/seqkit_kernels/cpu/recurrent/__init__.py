"""A `Program` as native code."""
