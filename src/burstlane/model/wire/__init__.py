"""The messages that nodes and gateways exchange with the server. They need only the standard
library.
"""
