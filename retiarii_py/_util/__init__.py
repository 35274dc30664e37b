"""Helpers that know nothing of search."""

__all__: list[str] = []
