"""The state that decisions are made on: the live records, their indexes and the stored facts.

`state.State` is composed of parts that each have a module here. Only `policy.transitions` and the
bookkeeping in `policy.money` change it. All other code reads it through `view.StateView`.
"""
