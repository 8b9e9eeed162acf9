#!/usr/bin/env bash
# Installs another release of Slurm, in a Debian tree of its own, unless it is there. As root.
#
#   install-slurm-release.sh            Debian 13, `trixie`, which has Slurm 24.11
#   install-slurm-release.sh testing    whatever the next Debian has
#
# scripts/with-slurm-release.sh runs the tests in that tree.
set -euo pipefail

SUITE=${1:-trixie}
TREE=/var/cache/burstlane-slurm/$SUITE
# The libraries are those that this machine's Python may have been built against.
PACKAGES="slurmctld slurmd slurmdbd slurm-client munge mariadb-server tini iproute2 procps sudo
    hostname mount nftables curl ca-certificates python3 libffi8 libsqlite3-0 libbz2-1.0 liblzma5
    wireguard-tools wireguard-go bubblewrap slirp4netns redis-server"
PATH=$PATH:/usr/sbin:/sbin

[ "$(cat "$TREE.edition" 2>/dev/null)" != "$PACKAGES" ] || exit 0
apt=(apt-get -qq -o DPkg::Lock::Timeout=300)
if ! command -v mmdebstrap >/dev/null; then
    "${apt[@]}" update
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install --yes --no-install-recommends mmdebstrap \
        debian-archive-keyring >/dev/null
fi
# shellcheck disable=SC2016  # apt expands this
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p | grep .)
# A machine whose mirror is a snapshot has told its own apt so, and the tree's has to agree.
checks_dates=true
eval "$(apt-config shell checks_dates Acquire::Check-Valid-Until/b)"
echo "Installing Slurm from Debian $SUITE into $TREE"
rm -rf --one-file-system "$TREE" "$TREE.edition"
mkdir -p "${TREE%/*}"
# shellcheck disable=SC2086  # one word for each package
unshare --mount --pid --fork --kill-child mmdebstrap --quiet --mode=root --variant=minbase \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --aptopt="Acquire::Check-Valid-Until \"$checks_dates\"" \
    --include="$(printf '%s,' $PACKAGES)" "$SUITE" "$TREE" \
    "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $SUITE main"
echo "$PACKAGES" >"$TREE.edition"
