"""Works out how many replicas a service or a worker should have.

Signals and the time go in, and a count and its reason come out. The scheduler then places them.
"""
