"""Says which pools, nodes and offers a workload may use at all, whatever else is running."""
