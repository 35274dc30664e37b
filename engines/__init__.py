"""Where a trial runs. These modules serve `RetiariiExperiment`, and none of their names is public."""

__all__: list[str] = []
