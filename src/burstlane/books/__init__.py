"""This package makes costs, statements and findings from the ledger, and delivers alerts."""
