"""Reads files whose formats others define: tables, batch scripts and other tools' workload files."""
