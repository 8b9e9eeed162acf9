"""This folder holds what tests share: builders, stand-ins for clouds, and real servers to run."""
