"""Google sells T4s as an addition to an N1 machine. The catalogue names each pair as one type."""

import re
from typing import NamedTuple

T4 = "nvidia-tesla-t4"


class MachineType(NamedTuple):
    """This is one of Google's machine types, with the GPUs that have to be attached to it."""

    name: str
    attached_t4s: int


def machine_type_of(instance_type: str) -> MachineType:
    """Split `n1-standard-8-t4x1` into n1-standard-8 and one T4. Other types stay as they are."""
    pair = re.fullmatch(r"(n1-.+)-t4x([124])", instance_type)
    return MachineType(pair[1], int(pair[2])) if pair else MachineType(instance_type, 0)


def with_t4s(machine_type: str) -> list[str]:
    """Return the types that this machine type makes in a zone that sells T4s."""
    return [f"{machine_type}-t4x{count}" for count in (1, 2, 4) if machine_type.startswith("n1-")]
