"""All work on a direct node runs as one unprivileged user."""

import grp
import pwd
import shutil
from pathlib import Path

from burstlane.bridge.system import run
from burstlane.direct import layout
from burstlane.model.errors import BurstlaneError

# On some images only these groups may open the GPUs.
_DEVICE_GROUPS = ("video", "render")
# It tells the user that an earlier run of the supervisor made from one that somebody else did.
_MARK = "Runs work for burstlane"


def add_job_user() -> pwd.struct_passwd:
    """Make the user, with a home folder and a place for its attempts, unless it is there."""
    found = next((user for user in pwd.getpwall() if user.pw_name == layout.JOB_USER), None)
    if found is None:
        options = ("--create-home", "--user-group", "--shell", "/bin/bash", "--comment", _MARK)
        run("useradd", *options, layout.JOB_USER)
    elif found.pw_gecos != _MARK:
        raise BurstlaneError(
            f"The image has a user {layout.JOB_USER} of its own, whose rights jobs must not get. "
            "Remove it from the image."
        )
    layout.MEMBERS.mkdir(parents=True, exist_ok=True)
    shutil.chown(layout.MEMBERS, group=layout.JOB_USER)
    layout.MEMBERS.chmod(0o750)
    # The members' folders rely on it. Distributions set it, and an image might not.
    Path("/proc/sys/fs/protected_symlinks").write_text("1")
    return job_user()


def job_user() -> pwd.struct_passwd:
    return pwd.getpwnam(layout.JOB_USER)


def device_groups() -> list[int]:
    return [group.gr_gid for group in grp.getgrall() if group.gr_name in _DEVICE_GROUPS]


def login_variables(user: pwd.struct_passwd) -> dict[str, str]:
    """Return what libraries look for, in place of an account that a container's image lacks."""
    return {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
