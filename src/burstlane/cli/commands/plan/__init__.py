"""These commands help to decide what to own and what to rent."""
