"""The CPU backend: schedules a reduction's kernels, selects their tier, and calls them."""
