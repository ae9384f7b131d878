"""Compiles, caches and links kernels. No other package uses the internals of Numba or LLVM."""
