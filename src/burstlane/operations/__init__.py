"""This package has the server's work outside the loop: intake, checks, rescue and upkeep."""
