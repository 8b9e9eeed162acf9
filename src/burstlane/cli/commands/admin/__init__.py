"""With these commands an operator sets up and runs an installation."""
