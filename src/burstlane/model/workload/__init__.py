"""The workload file, in which a user describes a job, a service or a worker."""
