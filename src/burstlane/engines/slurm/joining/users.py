"""This module lists the accounts that a rented node's Prolog may have to make."""

import grp
import pwd
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

# Any other user gets an account from what Slurm tells the Prolog, with a home under /home.
_MOST_USERS = 1000


def user_table(names: Iterable[str]) -> str:
    """Return a line for each of these users that this machine knows: name:uid:gid:group:home."""
    return "".join(islice(_lines(dict.fromkeys(names)), _MOST_USERS))


def _lines(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        try:
            user = pwd.getpwnam(name)
        except KeyError:
            continue
        group = name
        with suppress(KeyError):
            group = grp.getgrgid(user.pw_gid).gr_name
        yield f"{name}:{user.pw_uid}:{user.pw_gid}:{group}:{user.pw_dir}\n"
