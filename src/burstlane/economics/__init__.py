"""The arithmetic of interruptions and prices, as pure functions of numbers."""
