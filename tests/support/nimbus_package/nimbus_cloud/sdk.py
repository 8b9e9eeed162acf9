"""Nimbus's SDK and, behind it, the whole cloud, which lives in this process's memory."""

import time
from collections import defaultdict
from dataclasses import dataclass, field


class NimbusError(Exception):
    """A refused call. Its one argument is `throttled`, `denied`, `sold-out` or `quota`."""


@dataclass
class Account:
    """One customer's machines and detached disks, each by its id, and how calls are to fail."""

    machines: dict = field(default_factory=dict)
    disks: dict = field(default_factory=dict)
    stock: float = float("inf")
    quota: float = float("inf")
    failure: str | None = None

    def call(self, verb, *arguments):
        if self.failure:
            raise NimbusError(self.failure)
        return getattr(self, f"_{verb}")(*arguments)

    def _create(self, name, tags, user_data):
        if name not in self.machines:
            if len(self.machines) >= self.quota:
                raise NimbusError("quota")
            if len(self.machines) >= self.stock:
                raise NimbusError("sold-out")
            self.machines[name] = {"tags": tags, "user_data": user_data, "since": time.time()}
        return self.machines[name]

    def _list(self, kind):
        return dict(getattr(self, kind))

    def _tag(self, name, tags):
        if name in self.machines:
            self.machines[name]["tags"] |= tags

    def _delete(self, kind, name):
        getattr(self, kind).pop(name, None)


ACCOUNTS = defaultdict(Account)
