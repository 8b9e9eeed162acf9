"""This module keeps teams' secrets in the database, encrypted with a key from outside it."""

import base64
import hmac
import json
import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, func, select, update

from burstlane.control.credentials import read_secret
from burstlane.db import tables
from burstlane.db.books.audit_log import record
from burstlane.db.database import Database
from burstlane.db.upserts import upsert
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError, NotFoundError
from burstlane.model.events import Submission
from burstlane.model.roles import EVERY_TEAM
from burstlane.model.workload.remote import KEY_NAMES, TEAM_KEYS
from burstlane.model.yaml.fields import MAX_TEXT

KEY_VARIABLE = "BURSTLANE_SECRETS_KEY"
MAX_SECRETS = 1000  # for each team
_NONCE_BYTES = 12

_TABLE = tables.secrets
_ROWS = _TABLE.c


class Vault:
    """The vault stores and reads secrets. To seal one is to encrypt it with AES-GCM."""

    def __init__(self, database: Database, home: AppFolder) -> None:
        self._database, self._home = database, home
        self._key_file = home.path / "secrets.key"

    def for_job(self, config: Config, job: Submission, pool: str | None = None) -> dict[str, str]:
        """Return the secrets that a job's attempts are given. No team's can replace the store's."""
        if job.adopted:
            return {}
        for_store = {name: read_secret(self._home, name) for name in config.secrets_with((), pool)}
        own = [name for name in job.spec.secrets if name not in for_store]
        found = {name: self.read(job.team, name, trusted=job.trusted) for name in own} | for_store
        if places := list(filter(None, [job.destination, *(one.place for one in job.inputs)])):
            names = {name for place in places for name in KEY_NAMES[place.scheme]}
            found[TEAM_KEYS] = json.dumps(self.of_team(job.team, names), sort_keys=True)
        return found

    def of_team(self, team: str, names: Iterable[str]) -> dict[str, str]:
        """Return those of these secrets that are stored for the team, and never the server's.

        If it has any of its own, none for every team is mixed in, since keys come in pairs.
        """
        query = select(_TABLE).where(_ROWS.name.in_(names), _ROWS.team.in_([team, EVERY_TEAM]))
        with self._database.reading() as connection:
            rows = list(connection.execute(query))
        own_kinds = {row.name.partition("_")[0] for row in rows if row.team == team}
        return {
            row.name: self._open(row)
            for row in rows
            if row.team == team or row.name.partition("_")[0] not in own_kinds
        }

    def read(self, team: str, name: str, *, trusted: bool) -> str:
        """Return the team's secret, else one for every team, else, if `trusted`, the server's."""
        query = select(_TABLE).where(_ROWS.name == name, _ROWS.team.in_([team, EVERY_TEAM]))
        with self._database.reading() as connection:
            rows = {row.team: row for row in connection.execute(query)}
        if row := rows.get(team) or rows.get(EVERY_TEAM):
            return self._open(row)
        advice = f"`burstlane secret set {name} --team {team}`"
        if not trusted:
            raise InputError(f"team {team} has no secret {name}. Its admin can run {advice}.")
        try:
            return read_secret(self._home, name)
        except InputError as error:
            raise InputError(f"{error} Or run {advice}.") from None

    def put(self, team: str, name: str, value: str, actor: str, now: float) -> bool:
        """Seal and store a secret, and return whether it took the place of another value."""
        try:
            content = value.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise InputError("The value is not text. Store it as base64.") from None
        if not content or b"\0" in content or len(content) > MAX_TEXT:
            raise InputError(
                f"A secret becomes a variable, so it has to be 1 to {MAX_TEXT:,} bytes with no "
                "NUL. Store binary data as base64."
            )
        others = select(func.count()).where(_ROWS.team == team, _ROWS.name != name)
        with self._database.writing() as connection:
            if connection.execute(others).scalar_one() >= MAX_SECRETS:
                raise InputError(f"A team keeps at most {MAX_SECRETS:,} secrets. Delete some.")
            row = {"team": team, "name": name, "set_by": actor, "set_at": now}
            sealed = _seal(self._sealing_key(connection), team, name, content)
            before = connection.execute(select(_TABLE).where(_named(team, name))).first()
            connection.execute(upsert(_TABLE, connection.dialect.name), row | sealed)
            _audit(connection, f"secret {name} set", team, actor)
        try:
            return before is not None and self._open(before) != value
        except InputError:  # Setting it again is how a damaged one is mended.
            return True

    def remove(self, team: str, name: str, actor: str, why: str = "") -> None:
        with self._database.writing() as connection:
            if not connection.execute(delete(_TABLE).where(_named(team, name))).rowcount:
                raise NotFoundError(
                    f"Team {team} has no secret {name}. `burstlane secret list` shows them."
                )
            _audit(connection, f"secret {name} deleted{why and ': '}{why}", team, actor)

    def listing(self) -> list[Any]:
        """Return each secret's team and name, and who set it when, but not its value."""
        query = select(_ROWS.team, _ROWS.name, _ROWS.set_by, _ROWS.set_at)
        with self._database.reading() as connection:
            return list(connection.execute(query.order_by(_ROWS.team, _ROWS.name)))

    def rekey(self, actor: str) -> int:
        """Seal all secrets with the first key, in one transaction. Return how many changed."""
        with self._database.writing() as connection:
            key = self._sealing_key(connection)
            query = select(_TABLE).where(_ROWS.key_id != _id_of(key)).with_for_update()
            rows = list(connection.execute(query))
            for row in rows:
                content = self._open(row).encode(errors="surrogateescape")
                sealed = _seal(key, row.team, row.name, content)
                connection.execute(update(_TABLE).where(_named(row.team, row.name)).values(sealed))
            _audit(connection, f"{len(rows)} secrets sealed with a new key", EVERY_TEAM, actor)
        return len(rows)

    def keys(self) -> list[bytes]:
        """Return the server's keys. The first one seals, and any of them may open."""
        source, text = KEY_VARIABLE, os.environ.get(KEY_VARIABLE, "")
        if not text.strip() and self._key_file.exists():
            source, text = str(self._key_file), self._key_file.read_text(errors="replace")
        words = text.replace(",", " ").split()
        if len(words) > 10 or not all(re.fullmatch(r"[0-9a-fA-F]{64}", word) for word in words):
            raise InputError(
                f"{source} has to hold up to 10 keys of 64 hexadecimal digits, with commas between "
                "them. Make one with: openssl rand -hex 32"
            )
        return [bytes.fromhex(word) for word in words]

    def _sealing_key(self, connection: Connection) -> bytes:
        """Return the key to seal with, and make one for a first secret on SQLite."""
        if keys := self.keys():
            in_use = set(connection.execute(select(_ROWS.key_id).distinct()).scalars())
            if in_use <= set(map(_id_of, keys)):
                return keys[0]
            raise self._lacks_key("the other secrets")
        if connection.execute(select(_ROWS.name).limit(1)).first():
            raise self._lacks_key("the other secrets")
        if self._database.postgres:  # A key made here would be unknown to the other servers.
            raise InputError(
                f"Start every server with one {KEY_VARIABLE}, to seal secrets with. Make it with: "
                "openssl rand -hex 32"
            )
        key = secrets.token_bytes(32)
        with os.fdopen(os.open(self._key_file, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(f"{key.hex()}\n")
            file.flush()
            os.fsync(file.fileno())
        return key

    def _open(self, row: Any) -> str:
        """Return a row's value. Raises InputError if its key is missing or the row was altered."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        key = next((key for key in self.keys() if _id_of(key) == row.key_id), None)
        if key is None:
            raise self._lacks_key(f"the secret {row.name}")
        with suppress(InvalidTag, ValueError):
            sealed = base64.b64decode(row.sealed)
            nonce, rest = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
            content = AESGCM(key).decrypt(nonce, rest, _label(row.team, row.name))
            return content.decode(errors="surrogateescape")
        raise InputError(f"the secret {row.name} was altered in the database. Set it again.")

    def _lacks_key(self, what: str) -> InputError:
        return InputError(
            f"this server lacks the key that sealed {what}. Give it that key, in {KEY_VARIABLE} "
            f"or {self._key_file}. If the key is lost, delete the secrets and set them again."
        )


def _seal(key: bytes, team: str, name: str, content: bytes) -> dict[str, str]:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    nonce = secrets.token_bytes(_NONCE_BYTES)
    sealed = nonce + AESGCM(key).encrypt(nonce, content, _label(team, name))
    return {"key_id": _id_of(key), "sealed": base64.b64encode(sealed).decode()}


def _label(team: str, name: str) -> bytes:
    """Return what is sealed with a value, so that a row copied to another name does not open."""
    return f"{team}/{name}".encode()


def _id_of(key: bytes) -> str:
    return hmac.new(key, b"key id", "sha256").hexdigest()[:12]


def _named(team: str, name: str) -> ColumnElement[bool]:
    return (_ROWS.team == team) & (_ROWS.name == name)


def _audit(connection: Connection, message: str, team: str, actor: str) -> None:
    record(connection, "secret", message, actor=actor, team=None if team == EVERY_TEAM else team)
