"""More than one package enforces these limits. The manual's page on limits lists them all."""

MAX_FILE_BYTES = 1_000_000
MAX_TASKS = 10_000
MAX_WORKLOADS_PER_FILE = 100
MAX_CODE_BYTES = 100_000_000
MAX_CODE_FILES = 20_000
MAX_LOG_BYTES = 100_000_000
MAX_PAGE = 1_000
MAX_ENVIRONMENT_BYTES = 30_000_000_000
MAX_ENVIRONMENT_FILES = 500_000
# This much of a task's working folder is kept on each node, if its workload has no `outputs`.
MAX_UNDECLARED_BYTES = 100_000_000_000
MAX_UNDECLARED_FILES = 500_000
# Caches and environments in that folder come back after an interruption if they are no larger.
MAX_RESTORED_CACHE_BYTES = 10_000_000_000
MAX_LINKED_FILES = 1_000_000
# After this many nodes in a row fail to join, the pool rents no more until the config is reloaded.
MAX_JOIN_FAILURES = 3
