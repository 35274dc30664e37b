"""The errors that a user may want to catch. Each is a `RetiariiError`, and most are a built-in error too."""


class RetiariiError(Exception):
    """The base of this package's errors."""


class SpaceError(RetiariiError, ValueError):
    """The search space is defined wrongly."""


class SampleError(RetiariiError, ValueError):
    """A sample does not describe a candidate of this space."""


class InvalidMutation(RetiariiError):
    """These choices do not combine into a network. The search rejects the candidate and goes on."""


class UndecidedChoiceError(RetiariiError, RuntimeError):
    """A `ValueChoice` was used where Python needs a plain value at once."""


class NoContextError(RetiariiError):
    """No context of the wanted kind is open."""


class UnsupportedOperation(RetiariiError, RuntimeError):
    """The model cannot be built or profiled without data or a GPU. The model itself may be fine."""


class MetricError(RetiariiError, ValueError):
    """What an evaluator reported is no result."""


class StoreError(RetiariiError, RuntimeError):
    """A run cannot be read or written. The message says why, and the files are as they were."""


class WorkerError(RetiariiError, RuntimeError):
    """No worker can run this search."""
