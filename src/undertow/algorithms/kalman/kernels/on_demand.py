"""Kernels that few rows need. Each is compiled when a row first calls it, so most models never wait for them."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from undertow.compiled.calls import call_python, invoke
from undertow.compiled.jit import Function, entry_of, inline, kernel

# Cached code refers to a kernel by its place here, which must not depend on the order of imports.
_NAMES = ["filter_row", "check_cell", "write_signal", "enter", "add_smoothed", "step_back"]
_NAMES += ["enter_covariance", "smooth_covariance", "step_back_covariance", "_whiten", "_shorten", "mark_unknown"]
_NAMES += ["keep_solution", "write_scores"]
_kernels: dict[int, Callable[..., Any]] = {}


def _compile(place: int) -> None:
    ADDRESSES[place] = entry_of(_kernels[place])


ADDRESSES = np.array([id(_compile)] + [0] * len(_NAMES), np.int64)


def on_demand(function: Function) -> Function:
    """Other kernels call the result as they would `function`, whose first argument must be the `Job`."""
    place = 1 + _NAMES.index(function.__name__)
    _kernels[place] = kernel(function)

    def call(*arguments: Any) -> Any:
        addresses = arguments[0].on_demand
        if not addresses[place]:
            call_python(addresses[0], (place,))
        return invoke(addresses[place], arguments)

    call.__qualname__ = f"call_{function.__name__}"
    return cast(Function, inline(call))
