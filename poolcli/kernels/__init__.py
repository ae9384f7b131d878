"""The compiled kernels, and the code that selects and calls them.

`arithmetic/` and `cpu/loops/` are the source, `cpu/jit/` compiles and links it, and `cpu/interpreter/` runs any job
on the prebuilt kernels. The other modules select the kernels of a job and call them. docs/kernels.md follows one job
through all of them.
"""
