"""How each event and each plan changes the state.

`apply.apply` is the one way in. It hands the event to a function in the module for its subject.
"""
