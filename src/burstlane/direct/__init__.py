"""Direct nodes are rented machines that join no cluster, and that the server reaches by SSH.

This folder is the server's side. `node/` is what runs on the machine.
"""
