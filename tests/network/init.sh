#!/bin/bash
# The first process of the guest that guest.sh starts. It serves /run/export, mounts that at /run/a
# and /run/b with the default options, runs the command, and powers the guest off.
#
# Each client has a network namespace and a host name of its own, and so its own caches, locks and
# identity at the server. Its cable is the interface to-a or to-b, which a test may take down.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run TMPDIR=/run/tmp LANG=C.UTF-8
export PYTHONDONTWRITEBYTECODE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
mount -t proc proc /proc
trap 'echo o >/proc/sysrq-trigger; sleep 60' EXIT

prepare_system() {
  mount -t sysfs sys /sys
  mount -t tmpfs run /run
  mkdir -p /run/{a,b,export,work,tmp,lock,kernel/lib} /dev/shm
  mount -t tmpfs shm /dev/shm
  mount -t hostfs -o "$WORK" work /run/work
  mount /dev/ubda /run/export
  ln -s /proc/self/fd /dev/fd
  hostname localhost
  ip link set lo up
  # The kernel loads its modules on demand, and Debian keeps them outside /lib/modules.
  ln -s /usr/lib/uml/modules /run/kernel/lib/modules
  printf '#!/bin/sh\nexec /sbin/modprobe -d /run/kernel "$@"\n' >/run/modprobe
  chmod +x /run/modprobe
  echo /run/modprobe >/proc/sys/kernel/modprobe
}

# connect CLIENT SUBNET
connect() {
  ip netns add "$1"
  ip link add "to-$1" type veth peer name cable netns "$1"
  ip address add "10.0.$2.1/24" dev "to-$1"
  ip link set "to-$1" up
  ip -n "$1" address add "10.0.$2.2/24" dev cable
  ip -n "$1" link set cable up
  ip -n "$1" link set lo up
}

# on_client CLIENT COMMAND...
on_client() {
  # shellcheck disable=SC2016 # the inner shell expands these
  nsenter "--net=/run/netns/$1" unshare --uts sh -c 'hostname "client-$0" && exec "$@"' "$@"
}

# NFS 3 locks need these on every machine. A private /run hides rpcbind's socket from the others.
lock_daemons=(unshare --mount sh -ec 'mount -t tmpfs run /run; mount -t tmpfs state /var/lib/nfs
  mkdir /run/rpcbind /var/lib/nfs/sm /var/lib/nfs/sm.bak; rpcbind; rpc.statd --no-notify')

serve_nfs() {
  mount -t tmpfs state /var/lib/nfs
  mkdir /var/lib/nfs/v4recovery
  touch /var/lib/nfs/{etab,rmtab}
  mount -t nfsd nfsd /proc/fs/nfsd
  "${lock_daemons[@]}"
  exportfs -i -o rw,sync,no_root_squash,no_subtree_check,fsid=0 10.0.0.0/16:/run/export
  rpc.mountd
  rpc.nfsd --grace-time 10 --lease-time 90 8
}

serve_smb() {
  for folder in /var/lib/samba /var/cache/samba /var/log; do mount -t tmpfs state $folder; done
  mkdir /var/lib/samba/private /var/log/samba
  printf '%s\n' '[global]' 'load printers = no' 'disable netbios = yes' \
    '[export]' 'path = /run/export' 'read only = no' >/run/smb.conf
  printf 'test\ntest\n' | smbpasswd -c /run/smb.conf -s -a root
  smbd -D -s /run/smb.conf
  until [[ $(ss -Hlt sport = 445) ]]; do sleep 0.1; done
}

# mount_client CLIENT SUBNET
mount_client() {
  connect "$@"
  case $PROTOCOL in
  nfs3)
    on_client "$1" "${lock_daemons[@]}"
    on_client "$1" mount -t nfs -o vers=3 "10.0.$2.1:/run/export" "/run/$1"
    ;;
  nfs4.2) on_client "$1" mount -t nfs -o vers=4.2 "10.0.$2.1:/" "/run/$1" ;;
  smb) on_client "$1" mount -t cifs -o user=root,pass=test "//10.0.$2.1/export" "/run/$1" ;;
  esac
}

prepare_system
if [[ $PROTOCOL != none ]]; then
  "serve_${PROTOCOL:0:3}"
  mount_client a 1
  mount_client b 2
fi
status=0
bash /run/work/command </dev/null >/run/work/output 2>&1 || status=$?
echo "$status" >/run/work/status
sync /run/work/{output,status}
