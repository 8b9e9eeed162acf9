"""This folder stores the books: roll-ups, alerts, the audit log and where data has been.

`bookkeeper` writes all of them in the loop's transaction. The package `burstlane.books` reads them.
"""
