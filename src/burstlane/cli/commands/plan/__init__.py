"""The commands that say what to own and what to rent."""
