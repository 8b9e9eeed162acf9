"""This package holds the commands, in a folder for each group of people who use them."""
