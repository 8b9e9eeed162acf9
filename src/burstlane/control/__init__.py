"""This package is the live control loop: it observes, decides, commits and acts.

`controller` takes one turn, `loop` repeats it on a thread, `observe/` turns the outside world into
events, and `act/` makes the calls that the committed records ask for.
"""
