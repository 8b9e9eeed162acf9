"""This folder holds the code that calls the clouds: one folder for each provider, and what they
share.

`cloud.py` is the Protocol that a provider implements, and `registry.py` finds the installed ones.
`catalog/` holds instance types and prices. The facts about each provider that need no call are in
`burstlane.model.providers`.
"""
