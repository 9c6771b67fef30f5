"""The float32 coefficients that the NumPy, Numba and CUDA arithmetic share.

docs/arithmetic.md gives the formulas. Polynomials list their highest power first.
"""

import numpy as np

# A minimax fit of t * p(t)^4 to t * sigmoid(-t), with t held at SILU_LIMIT beyond it.
SILU_POLYNOMIAL = np.array(
    [-0.00025358007, 0.00409773, -0.01323032, -0.11652567, 0.8453458], np.float32
)
SILU_LIMIT = np.float32(8.381496)

# exp(r) for |r| <= ln(2) / 2.
EXP_POLYNOMIAL = np.array([0.008365927, 0.04185262, 0.16666536, 0.4999952, 1, 1], np.float32)
# Keeps every product and quotient of the decoder clear of denormals, which a GPU flushes.
EXP_FLOOR = np.float32(-60)
LOG2_E = np.float32(1.442695)
LN_2 = np.float32(0.6931472)
