"""Operating system calls and concurrency."""
