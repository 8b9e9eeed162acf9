"""This package estimates costs, meters them into the ledger, and keeps the budgets.

What the installation learns from its nodes and its teams' use is here too, as estimates rest on it.
"""
