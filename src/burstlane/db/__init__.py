"""This package keeps everything that is stored in SQL: the records, the inbox and the books."""
