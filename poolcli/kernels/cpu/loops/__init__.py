"""The Numba source of the kernels. Only the compiler process imports this package."""
