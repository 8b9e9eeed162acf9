"""This folder holds the parts of the Lightning and Transformers callbacks. None is public.

A trainer's own resuming is approximate: it drops a validation that was due, reads an epoch from its
start, or trains on after an early stop. So the callbacks take hold of a few of its private methods
for the length of one fit, save at points that they choose, and put the loop back exactly there.
"""
