"""The server's work that the control loop does not call: intake, checks, rescue and upkeep of data."""
