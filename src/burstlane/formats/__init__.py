"""Reads formats that others define: tables, batch scripts and other tools' workload files."""
