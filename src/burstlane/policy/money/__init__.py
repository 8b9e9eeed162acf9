"""Meters what was used, estimates what work will cost, and says what budgets and shares allow."""
