"""The checks behind `doctor`, and the set-up that its report describes."""
