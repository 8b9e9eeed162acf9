"""This folder has the server's checks for `doctor`, and the set-up that its report describes."""
