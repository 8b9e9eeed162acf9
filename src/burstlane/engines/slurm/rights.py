"""These checks of `doctor` say whether the server may do in Slurm what enforcing takes."""

import os
import pwd
import shutil
from collections.abc import Iterator

from burstlane.engines.slurm.commands import SlurmCommands, SlurmError
from burstlane.engines.slurm.joining.cluster import read_cluster_config
from burstlane.model.api.doctor import CheckView, finding
from burstlane.model.config.slurm import SlurmSettings


def check_rights(
    commands: SlurmCommands, pool: str, settings: SlurmSettings
) -> Iterator[CheckView]:
    """Check that the server may manage jobs and nodes, and submit as other users."""
    if os.geteuid() == 0:
        yield finding("slurm-rights", pool, "ok", "The server runs as root.")
        return
    server = pwd.getpwuid(os.geteuid()).pw_name
    yield _admin_level(commands, pool, server)
    yield _sudo_rule(commands, pool, server, settings)


def _admin_level(commands: SlurmCommands, pool: str, server: str) -> CheckView:
    cluster = read_cluster_config(commands)
    fix = "Without slurmdbd there is no admin level, so run the server as root or SlurmUser."
    is_admin = cluster.slurm_user[1] == os.geteuid()
    if not is_admin and cluster.get("AccountingStorageType") == "accounting_storage/slurmdbd":
        asked = ("show", "user", server, "format=AdminLevel")
        level = commands.run("sacctmgr", "--noheader", "--parsable2", *asked).strip()
        is_admin = level.startswith("Admin")
        fix = f"Run `sacctmgr add user {server} account=root adminlevel=admin`."
        if level:
            fix = f"Run `sacctmgr modify user {server} set adminlevel=admin`."
    if is_admin:
        return finding("slurm-rights", pool, "ok", f"{server} may manage jobs and nodes.")
    detail = f"{server} is no administrator of Slurm, so it can't manage jobs and nodes."
    return finding("slurm-rights", pool, "failure", detail, fix)


def _sudo_rule(
    commands: SlurmCommands, pool: str, server: str, settings: SlurmSettings
) -> CheckView:
    """Have sbatch print its version as another user, which takes the same rule as submitting."""
    names = [name for name in (settings.user, "nobody", "daemon") if name and name != server]
    try:
        commands.run_as(pwd.getpwnam(names[0]), ["sbatch", "--version"], "")
    except KeyError:
        detail = f"The cluster has no Unix user {names[0]!r}."
        return finding("slurm-sudo", pool, "failure", detail, "Correct `slurm.user`.")
    except SlurmError as error:
        rule = f"{server} ALL=(ALL,!root) NOPASSWD: {shutil.which('sbatch')}"
        detail = f"{server} has no sudo rule to submit as other users ({error})."
        return finding("slurm-sudo", pool, "failure", detail, f"Put `{rule}` in /etc/sudoers.d.")
    return finding("slurm-sudo", pool, "ok", f"{server} may submit as other users.")
