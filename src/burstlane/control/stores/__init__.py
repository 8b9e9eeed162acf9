"""Opens the server's store and the pools' own, and says which keys an attempt may reach."""
