"""This package is the `burstlane` command. Each command's module is imported only when it
is used.
"""
