"""This folder holds the stored form of checkpoints, and the rules for adding and removing them."""
