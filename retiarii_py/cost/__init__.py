"""What a candidate costs, and the verdict on it under the limits of a run."""

__all__: list[str] = []
