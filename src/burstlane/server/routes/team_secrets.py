"""Teams' secrets. A value goes in, and comes out only to the team's own attempts."""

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
def list_secrets(here: CurrentInstallation, caller: Viewer) -> list[SecretView]:
    """Names, never values."""
    return [
        SecretView(team=it.team, name=it.name, set_by=it.set_by, set=timestamp(it.set_at))
        for it in Vault(here.database, here.home).listing()
        if it.team == EVERY_TEAM or caller.may(it.team)
    ]


@router.put("/{team}/{secret}")
def set_secret(
    here: CurrentInstallation,
    caller: TeamAdmin,
    team: str,
    secret: SecretName,
    value: Annotated[str, Body(embed=True)],
) -> SecretView:
    """Attempts that start from now on get this value. The team `*` is all of them."""
    require_team(here, caller, team, "admin")
    if secret.startswith("BURSTLANE_") or secret == "CUDA_VISIBLE_DEVICES":
        raise InputError(f"burstlane sets the variable {secret} itself. Choose another name.")
    now = time.time()
    Vault(here.database, here.home).put(team, secret, value, caller.actor, now)
    return SecretView(team=team, name=secret, set_by=caller.actor, set=timestamp(now))


@router.delete("/{team}/{secret}")
def delete_secret(
    here: CurrentInstallation, caller: TeamAdmin, team: str, secret: SecretName
) -> dict[str, str]:
    caller.require(team[:80], "admin")  # The team may have left the config.
    Vault(here.database, here.home).remove(team, secret, caller.actor)
    here.revocations.note_deleted_secret(team, secret)
    return {"team": team, "name": secret}


@router.post("/rekey")
def rekey(here: CurrentInstallation, caller: Admin) -> dict[str, int]:
    """Seal every secret with the first of the server's keys, so that the others can go."""
    return {"resealed": Vault(here.database, here.home).rekey(caller.actor)}
