"""These commands show who spent what."""
