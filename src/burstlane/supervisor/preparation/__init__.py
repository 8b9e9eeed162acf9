"""This folder holds what a node does before a task's command starts.

It fetches the code and the data, installs packages and runs `setup`.
"""
