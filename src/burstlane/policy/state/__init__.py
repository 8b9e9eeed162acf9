"""The records of workloads, tasks, attempts and nodes, and the indexes over them."""
