"""Helpers for files, processes and the network that know nothing about burstlane.

Nodes and jobs import these too, so they use only the standard library of Python 3.10.
"""
