"""What a node does before a task's command starts: it fetches the code and data, installs packages
and runs `setup`.
"""
