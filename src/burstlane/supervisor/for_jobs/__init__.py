"""The files in this folder run in a job's own shell or Python, rather than in the supervisor."""
