"""A run on disk. It imports neither torch nor an engine, so reading a run is quick and runs none of the user's code."""

__all__: list[str] = []
