"""Types for a call that is passed on as it came, such as one that a torch mode intercepts."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Function: TypeAlias = Callable[..., Any]
Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = dict[str, Any]
