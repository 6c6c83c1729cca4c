"""How hot loops run: compiled on first use (`jit`), on vectors (`simd`) and on every core (`threads`)."""
