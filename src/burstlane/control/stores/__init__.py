"""This folder opens the server's store and the pools' own, and says what an attempt may reach."""
