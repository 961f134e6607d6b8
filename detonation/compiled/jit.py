"""How every kernel is compiled."""

import numba

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
inlined = numba.njit(inline="always")  # For loops that are faster where their length is constant.
