"""With these commands a researcher submits work and follows it."""
