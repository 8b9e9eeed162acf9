"""This folder holds the lab of real virtual machines, for the tests marked `vm`."""
