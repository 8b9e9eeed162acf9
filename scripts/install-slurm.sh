#!/bin/sh
# Installs what the tests marked `slurm` need, if it is not there yet. For Debian, as root.
set -eu

tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
packages="slurmctld slurmd slurmdbd slurm-client munge mariadb-server tini iproute2 procps sudo"

missing=""
for package in $packages; do
    dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
        missing="$missing $package"
done
if [ -n "$missing" ]; then
    echo "Installing$missing"
    apt-get -qq -o DPkg::Lock::Timeout=300 update
    # shellcheck disable=SC2086  # one word for each package
    DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --yes \
        --no-upgrade --no-install-recommends $missing >/dev/null
fi

# Attempts never run as root, and the tests show that one user can't read another's files.
for user in burstlane-a burstlane-b; do
    id "$user" >/dev/null 2>&1 ||
        /usr/sbin/useradd --user-group --no-create-home --home-dir /nonexistent "$user"
done

if [ ! -x "$tools/apptainer/bin/apptainer" ]; then
    if ! command -v micromamba >/dev/null 2>&1; then
        echo "The tests need Apptainer, and micromamba is not here to install it." >&2
        exit 1
    fi
    echo "Installing Apptainer into $tools/apptainer"
    rm -rf "$tools/apptainer" # What an interrupted install left.
    micromamba create --yes --quiet --prefix "$tools/apptainer" --override-channels \
        --channel conda-forge apptainer
fi
