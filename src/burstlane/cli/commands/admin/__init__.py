"""The commands with which an operator sets up and runs an installation."""
