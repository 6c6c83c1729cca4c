"""The base of everything immutable that a user builds: models, nodes, distributions and kernels."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any, Self, TypeVar, cast

import numpy as np

from undertow.errors import UndertowError

Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def argument_names(cls: type) -> tuple[str, ...]:
    """The names that the constructor of `cls` takes, in order."""
    return tuple(inspect.signature(cls).parameters)


class Frozen:
    """Validated once, in `__init__`, which keeps each argument as an attribute of the same name.

    That one rule gives copying, pickling, printing and model files to every subclass. An attribute can be
    set once only; derived values go in `functools.cached_property`.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            raise AttributeError(f"{self.constructor().__name__} is immutable: use .replace({name}=...) for a copy.")
        self.__dict__[name] = value

    def arguments(self) -> dict[str, Any]:
        """The constructor arguments that rebuild this object."""
        return {name: getattr(self, name) for name in argument_names(self.constructor())}

    def constructor(self) -> type:
        """The class that users call to make this object: its own, unless that one picks among several."""
        return type(self)

    def replace(self, **changes: Any) -> Self:
        """A copy with some constructor arguments changed."""
        return cast(Self, self.constructor()(**self.arguments() | changes))

    def __reduce__(self) -> tuple[Any, ...]:
        plain = {name: dict(v) if isinstance(v, Mapping) else v for name, v in self.arguments().items()}
        return _rebuild, (self.constructor(), plain)  # read-only mappings do not pickle

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in self.arguments().items() if value is not None)
        return f"{self.constructor().__name__}({', '.join(given)})"


def _rebuild(cls: type, arguments: dict[str, Any]) -> Any:
    return cls(**arguments)


def refusing_overflow(function: Function) -> Function:
    """Numbers that leave the range of floats get an error, where NumPy would warn and go on with NaN."""
    strict = np.errstate(over="raise", invalid="raise")(function)

    @wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        try:
            return strict(*arguments, **options)
        except (FloatingPointError, np.linalg.LinAlgError) as error:
            raise UndertowError(
                f"The numbers are too large or too small to compute with ({error}). Give the data and the "
                "model in units that bring them nearer to 1."
            ) from error

    return cast(Function, guarded)
