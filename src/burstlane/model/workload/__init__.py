"""This package defines the workload file, which describes a job, a service or a worker."""
