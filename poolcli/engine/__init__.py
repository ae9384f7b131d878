"""Plans a job within a memory limit and runs it, on threads or on a cluster."""
