#!/usr/bin/env bash
# A Slurm site as it is before anybody has heard of burstlane, all on one machine.
#
#   slurm-home.sh up ADDRESS FOLDER [KEPT_FOLDER]...   be that machine, until killed
#   slurm-home.sh restart                              inside it: restart slurmctld and slurmd
#
# It has to be given mount, PID and network namespaces of its own. Its disk is a throwaway copy
# of this machine's, with the real KEPT_FOLDERs, and its /home and /apps lie in FOLDER.
set -euo pipefail
PATH=/usr/sbin:/usr/bin

wait_for() {
  local deadline=$((SECONDS + 300))
  until "$@" &>/dev/null; do
    ((SECONDS < deadline)) || { echo "slurm-home: timed out on: $*" >&2; exit 1; }
    sleep 0.3
  done
}

own_disk() {
  local folder=$1 root=$1/disk/root path
  mkdir "$folder"/{disk,home,apps} && mount -t tmpfs tmpfs "$folder/disk"
  mkdir "$root" "$folder"/disk/{upper,work}
  mount -t overlay -o "lowerdir=/,upperdir=$folder/disk/upper,workdir=$folder/disk/work" overlay "$root"
  for path in run root opt tmp; do mount -t tmpfs -o mode=755 tmpfs "$root/$path"; done
  chmod 1777 "$root/tmp"
  for path in home apps; do mkdir -p "$root/$path" && mount --bind "$folder/$path" "$root/$path"; done
  for path in /dev /proc /sys "${@:2}"; do mkdir -p "$root$path" && mount --rbind "$path" "$root$path"; done
  mkdir -p "$root$folder" && mount --bind "$folder" "$root$folder"
  cd "$root" && pivot_root . mnt && umount --lazy /mnt && cd /
}

add_people_and_software() {
  # As on a cluster that was built from source, SlurmUser has a uid that no package would choose.
  sed -i '/^slurm:/d' /etc/passwd && echo slurm:x:451:451::/nonexistent:/bin/false >>/etc/passwd
  useradd --uid 2345 --create-home --shell /bin/bash ada
  mkdir -p /apps/modules/greeter /apps/greeter/bin /opt/site
  printf '#%%Module\nprepend-path PATH /apps/greeter/bin\n' >/apps/modules/greeter/1.0
  echo /apps/modules >>/etc/environment-modules/modulespath
  printf '#!/bin/sh\necho "hello, $1"\n' | install /dev/stdin /apps/greeter/bin/greet
  printf '#!/bin/sh\n' | install /dev/stdin /opt/site/prolog
  mknod -m 666 /opt/site/gpu0 c 1 3
}

start_nfs() {
  local path id=0
  {
    echo 'NFS_CORE_PARAM { Protocols = 4; Enable_NLM = false; Enable_RQUOTA = false; }'
    echo 'NFSV4 { Graceless = true; Only_Numeric_Owners = true; }'
    for path in home apps; do
      echo "EXPORT { Export_Id = $((++id)); Path = $1/$path; Pseudo = /$path; SecType = sys;"
      echo "  Squash = root_squash; FSAL { Name = VFS; } CLIENT { Clients = 10.251.0.0/16; Access_Type = RW; } }"
    done
  } >/etc/ganesha/ganesha.conf
  mkdir -p /run/ganesha /var/lib/nfs/ganesha
  ganesha.nfsd -L /var/log/ganesha.log
}

start_accounting() {
  install -d -o munge /run/munge
  setpriv --reuid munge --regid munge --clear-groups munged
  mkdir -m 1777 /var/lib/accounts /var/lib/accounts-tmp
  local own=(--no-defaults --datadir=/var/lib/accounts --tmpdir=/var/lib/accounts-tmp --user=root --innodb-log-file-size=8M)
  mariadb-install-db "${own[@]}" --skip-test-db >/dev/null
  mariadbd "${own[@]}" --skip-grant-tables --socket=/run/mariadb.sock --bind-address=127.0.0.1 \
    --innodb-flush-log-at-trx-commit=0 &
  printf '%s\n' DbdHost=ctl SlurmUser=slurm PidFile=/var/spool/site/dbd.pid StorageHost=127.0.0.1 \
    StorageType=accounting_storage/mysql | install -m 600 -o slurm /dev/stdin /etc/slurm/slurmdbd.conf
  wait_for mariadb-admin --no-defaults --socket=/run/mariadb.sock ping
  slurmdbd -D &
  wait_for sacctmgr -n list cluster
}

write_slurm_conf() {
  install -d -o slurm /var/spool/site /var/spool/site/state
  echo "NodeName=gpu01 Name=gpu Type=a10g File=/opt/site/gpu0" >/etc/slurm/gres.conf
  cat >/etc/slurm/slurm.conf <<CONF
ClusterName=site
SlurmctldHost=ctl
SlurmUser=slurm
StateSaveLocation=/var/spool/site/state
SlurmctldPidFile=/var/spool/site/ctld.pid
SlurmctldLogFile=/var/spool/site/ctld.log
SlurmdSpoolDir=/var/spool/site/d
Prolog=/opt/site/prolog
Epilog=/opt/site/prolog
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=256
GresTypes=gpu
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=ctl
AccountingStorageTRES=gres/gpu
AccountingStorageEnforce=associations
NodeName=gpu01 NodeHostname=ctl CPUs=1 RealMemory=1024 Gres=gpu:a10g:1
PartitionName=gpu Nodes=gpu01 Default=YES MaxTime=1-0
CONF
}

restart() {
  if scontrol shutdown &>/dev/null; then wait_for sh -c '! pgrep -x "slurmctld|slurmd"'; fi
  slurmctld && slurmd -N gpu01
  wait_for sh -c 'sinfo -h -p gpu -o %T | grep -qx idle'
}

up() {
  ((PPID == 1)) && [[ -z $(ip route show default) ]] || { echo "needs namespaces of its own" >&2; exit 1; }
  mount --make-rprivate /
  own_disk "${@:2}"
  hostname ctl
  printf '127.0.0.1 localhost\n%s ctl nfs1\n' "$1" >/etc/hosts
  printf '%s: files\n' passwd group shadow hosts >/etc/nsswitch.conf
  add_people_and_software
  start_nfs "$2"
  write_slurm_conf
  start_accounting
  slurmctld && slurmd -N gpu01
  wait_for sacctmgr -i add account vision
  sacctmgr -i add user ada account=vision
  touch "$2/up"
  wait
}

"$@"
