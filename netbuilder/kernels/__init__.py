"""Machine code: a small language for SIMD loops, and the kernels written in it."""
