"""Nested data that users write: file formats, paths into it, and validation. Pure."""
