"""The options that the command and the Python functions share. No module here imports NumPy at module level."""
