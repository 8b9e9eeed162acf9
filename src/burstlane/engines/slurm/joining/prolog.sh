#!/bin/sh
# A rented node's Prolog, which slurmd runs as root before each job. It gives the job's user an
# account and a home folder, and then runs the other Prologs.
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
HERE=${0%/*}

# An account goes first in its file, so that it hides any of the image's with the same id. A cloud's
# image has one with uid 1000 that may use sudo, and a job must not be taken for it.
put_first() {
    { echo "$2" && awk -F: -v name="${2%%:*}" '$1 != name' "$1"; } >"$1.burstlane" &&
        chmod 644 "$1.burstlane" && mv "$1.burstlane" "$1"
}

add_user() {
    known=$(awk -F: -v uid="$SLURM_JOB_UID" '$2 == uid { print; exit }' "$HERE/users")
    IFS=: read -r name uid gid group home <<USER
${known:-$SLURM_JOB_USER:$SLURM_JOB_UID:$SLURM_JOB_GID:$SLURM_JOB_USER:/home/$SLURM_JOB_USER}
USER
    if [ "$(getent passwd "$uid" | cut -d: -f1)" != "$name" ]; then
        put_first /etc/passwd "$name:*:$uid:$gid::$home:/bin/bash" || return
        [ "$(getent group "$gid" | cut -d: -f1)" = "$group" ] || put_first /etc/group "$group:*:$gid:"
    fi
    home=$(getent passwd "$uid" | cut -d: -f6)
    [ ! -e "$home" ] && [ "$home" != /nonexistent ] || return 0
    # What is missing from one of home's own folders is missing at home too, and stays so.
    parent=$home
    until [ -e "$parent" ]; do parent=$(dirname "$parent"); done
    case $(stat -f -c %T "$parent") in nfs*) return 0 ;; esac
    install -d -m 700 -o "$uid" -g "$gid" "$home" || true
}

[ "$SLURM_JOB_UID" = 0 ] || (flock 9 && add_user) 9>"$HERE/users.lock" || exit
while read -r prolog; do
    [ -z "$prolog" ] || "$prolog" </dev/null || exit
done <"$HERE/prologs"
