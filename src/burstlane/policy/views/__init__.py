"""Reports that are worked out from the state without changing it, such as when a task will start."""
