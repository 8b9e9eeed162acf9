"""These routes manage teams' secrets. A value comes out only to the team's own attempts."""

import time
from typing import Annotated

from fastapi import APIRouter, Body, Path

from burstlane.control.vault import Vault
from burstlane.model.api.access import SecretView
from burstlane.model.api.workloads import timestamp
from burstlane.model.errors import InputError
from burstlane.model.roles import EVERY_TEAM
from burstlane.server.installation import CurrentInstallation
from burstlane.server.routes.tokens import require_team
from burstlane.server.rules import Admin, TeamAdmin, Viewer

router = APIRouter(prefix="/secrets")

SecretName = Annotated[str, Path(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,127}$")]


@router.get("")
def list_secrets(installation: CurrentInstallation, caller: Viewer) -> list[SecretView]:
    """List the secrets' names, but never their values."""
    return [
        SecretView(
            team=secret.team, name=secret.name, set_by=secret.set_by, set=timestamp(secret.set_at)
        )
        for secret in Vault(installation.database, installation.home).listing()
        if secret.team == EVERY_TEAM or caller.may(secret.team)
    ]


@router.put("/{team}/{secret}")
def set_secret(
    installation: CurrentInstallation,
    caller: TeamAdmin,
    team: str,
    secret: SecretName,
    value: Annotated[str, Body(embed=True)],
) -> SecretView:
    """Store a secret for the attempts that start from now on. The team `*` means all teams."""
    require_team(installation, caller, team, "admin")
    if secret.startswith("BURSTLANE_") or secret == "CUDA_VISIBLE_DEVICES":
        raise InputError(f"burstlane sets the variable {secret} itself. Choose another name.")
    now = time.time()
    if Vault(installation.database, installation.home).put(team, secret, value, caller.actor, now):
        installation.revocations.note_withdrawn_secret(team, secret, now)
    return SecretView(team=team, name=secret, set_by=caller.actor, set=timestamp(now))


@router.delete("/{team}/{secret}")
def delete_secret(
    installation: CurrentInstallation, caller: TeamAdmin, team: str, secret: SecretName
) -> dict[str, str]:
    """Delete a secret."""
    caller.require(team[:80], "admin")  # The team may have left the config.
    Vault(installation.database, installation.home).remove(team, secret, caller.actor)
    installation.revocations.note_withdrawn_secret(team, secret, time.time())
    return {"team": team, "name": secret}


@router.post("/rekey")
def rekey(installation: CurrentInstallation, caller: Admin) -> dict[str, int]:
    """Seal every secret with the first of the server's keys, so that the others can go."""
    return {"resealed": Vault(installation.database, installation.home).rekey(caller.actor)}
