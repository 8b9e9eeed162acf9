"""This folder holds the sandbox, a rehearsal cloud made of local processes. It costs nothing."""
