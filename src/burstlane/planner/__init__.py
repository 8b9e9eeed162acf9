"""Works out from a team's own history what to own, what to reserve and when to burst.

`history` reads the files, this folder searches for the cheapest floor and price of delay, `replay`
runs each option through the production policy, and `report` shows the result. Start at `planning`.
The *floor* is the number of GPUs that are owned or reserved, and a *group* is a team or a type of
workload.
"""
