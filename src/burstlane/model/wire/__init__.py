"""This package holds the messages that nodes and gateways exchange with the server.

It uses only the standard library.
"""
