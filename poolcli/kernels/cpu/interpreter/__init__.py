"""The general tier: runs any job on a closed set of kernels, which are compiled when the package is built."""
