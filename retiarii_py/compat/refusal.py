"""Stand-ins for the names of NNI that are not supported. Importing one is harmless, and using it is an error."""

from __future__ import annotations

from typing import Any, NoReturn


class _Refusing(type):
    """The metaclass of a stand-in. As a class it can be an annotation or a base class, neither of which is a use."""

    _refusal: str

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise ImportError(cls._refusal)

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith('_'):  # tools probe for these
            raise AttributeError(name)
        raise ImportError(cls._refusal)

    def __getitem__(cls, parameters: object) -> Any:
        return cls


def refused(module: str, name: str, advice: str) -> type:
    """What `from module import name` gives. Calling it, or reading an attribute, raises an error with `advice`."""
    refusal = f'{module}.{name} is not supported by retiarii_py. {advice}'
    return _Refusing(name, (), {'__module__': module, '_refusal': refusal})
