"""This folder holds what the rest of the code may know about each cloud provider, without
calling it.

`provider.py` defines the descriptor. Each built-in provider has one module here, which holds its
descriptor and its pool type, and `built_in.py` lists them. The code that calls a provider lives
in `burstlane.clouds`.
"""
