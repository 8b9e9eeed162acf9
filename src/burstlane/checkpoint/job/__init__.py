"""This folder holds what a checkpointer knows of its job: settings, ranks and when to save."""
