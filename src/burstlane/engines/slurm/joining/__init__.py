"""Makes a rented machine a node of a Slurm cluster, and checks beforehand that it would work."""
