"""The arithmetic of the reducers, as plain functions over `Lanes`. It imports neither Numba nor LLVM."""
