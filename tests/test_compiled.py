import ast
import inspect

import numpy as np
import pytest

from undertow.arrays import In1, Out2
from undertow.compiled import simd
from undertow.compiled.jit import inline, kernel_family
from undertow.compiled.threads import parallel_map


@inline
def _apply(x, out, at, width):
    v = simd.load(x, at, width)
    simd.store(out, at, simd.exp(v))
    simd.store(out, len(x) + at, simd.log(simd.exp(v)))
    simd.store(out, 2 * len(x) + at, simd.where(v > 0.0, 2.0 * v + 1.0, simd.maximum(v, -5.0)))
    return simd.total(simd.where(simd.first(1, width), v, 0.0))


@kernel_family
def _functions(width):
    def functions(x: In1, out: Out2) -> float:
        total = 0.0
        for at in range(0, len(x), width):
            total += _apply(simd.borrow(x), out, at, width)
        return total

    return functions


@pytest.mark.parametrize("width", [1, 8])
def test_vector_functions_equal_numpy(width):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-707, 707, 4000), rng.normal(size=3998), [-800, -np.inf]])
    x[::8] = rng.normal(size=1000)
    out = np.empty((3, len(x)))
    total = _functions(width)(x, out)
    np.testing.assert_allclose(out[0], np.exp(x), rtol=6e-16)
    np.testing.assert_allclose(out[1], np.where(x < -708, -np.inf, x), rtol=1e-15, atol=1e-15)
    np.testing.assert_allclose(out[2], np.where(x > 0, 2 * x + 1, np.maximum(x, -5)))
    assert total == pytest.approx(x[::width].sum())


def test_parallel_map_keeps_order_nests_and_raises():
    assert parallel_map(lambda n: sum(parallel_map(abs, range(n))), range(20)) == [n * (n - 1) // 2 for n in range(20)]
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda n: 1 / (n - 7), range(20))


def test_the_batch_of_variance_fits_gives_the_sweep_all_its_arguments():
    """It calls by address, where a mismatch would crash the process."""
    from undertow.algorithms.kalman.kernels import fit_variances, sweep

    nodes = ast.walk(ast.parse(inspect.getsource(fit_variances)))
    (call,) = (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "invoke")
    assert len(call.args[1].elts) == len(inspect.signature(sweep.sweep).parameters)
