#!/usr/bin/env bash
# Runs a command with another release of Slurm, as root:
#
#   with-slurm-release.sh trixie .venv/bin/pytest -m slurm
#
# The command runs in the Debian tree that install-slurm-release.sh makes, with this checkout, its
# Python and this machine's users. Its network has no route out.
set -euo pipefail

SELF=$(realpath "$0")
CHECKOUT=${SELF%/scripts/*}
TREE=/var/cache/burstlane-slurm/${1:?name a Debian suite, such as trixie, and a command}
PATH=$PATH:/usr/sbin:/sbin

if [ -z "${IN_OWN_NAMESPACES:-}" ]; then
    "${SELF%/*}/install-slurm-release.sh" "$1"
    IN_OWN_NAMESPACES=1 exec unshare --mount --net "$SELF" "$@"
fi
unset IN_OWN_NAMESPACES

# Slurm finds no address, not even its own, on a machine that has only loopback's.
ip link set lo up
ip address add 192.0.2.1/32 dev lo

# What the command writes to the tree goes when it ends, so that several may run at once.
python_home=$("$CHECKOUT/.venv/bin/python" -c 'import sys; print(sys.base_prefix)')
root=$TREE/mnt/root
mount -t tmpfs tmpfs "$TREE/mnt"
mkdir "$root" "$TREE"/mnt/{upper,work}
mount -t overlay -o "lowerdir=$TREE,upperdir=$TREE/mnt/upper,workdir=$TREE/mnt/work" overlay "$root"
for path in /dev /proc /sys {,/var}/tmp "$CHECKOUT" "$(realpath -m "$CHECKOUT/.tools")" "$python_home"; do
    [ -e "$path" ] && [ "$path" != /usr ] || continue
    mkdir -p "$root$path" && mount --rbind "$path" "$root$path"
done
# This machine's own Python is under /usr, where the tree has another.
if [ "$python_home" = /usr ]; then
    python=$(realpath "$CHECKOUT/.venv/bin/python")
    cp -a "/usr/lib/${python##*/}" "$root/usr/lib" && cp "$python" "$root/usr/bin"
    ln -sf "${python##*/}" "$root/usr/bin/python3"
fi
# With the client library of MariaDB 11.8.9, slurmdbd is allowed no columns in any result.
library=/usr/lib/$(uname -m)-linux-gnu/libmariadb.so.3
cp --dereference --remove-destination "$library" "$root$library"
for file in passwd group shadow; do grep -h ^burstlane- "/etc/$file" >>"$root/etc/$file" || true; done
printf '127.0.0.1 localhost\n192.0.2.1 %s\n' "$(hostname)" >"$root/etc/hosts"

# After a chroot the kernel allows no user namespace, which Apptainer and bubblewrap need.
folder=$PWD
cd "$root"
pivot_root . mnt
umount --lazy /mnt
cd "$folder"
exec "${@:2}"
