# shellcheck shell=bash
# The stage that tests on NFS and SMB. Linux's own clients and servers run inside User-mode Linux,
# which is an ordinary process, so the host needs no kernel module. Sourced after setup.sh.

network_packages=(user-mode-linux kmod nfs-kernel-server nfs-common cifs-utils samba e2fsprogs
  iproute2 util-linux)

# Installs the guest's kernel and the servers. Says why, and fails, if this machine cannot run them.
use_network_guest() {
  local obstacle=
  if ((EUID != 0)); then
    obstacle='root'
  elif [[ $(uname -m) != x86_64 ]] || ! grep -qsx 'ID=debian' /etc/os-release; then
    obstacle="Debian's User-mode Linux for x86-64"
  elif [[ -d /run/systemd/system ]] && ! hash smbd rpc.nfsd 2>/dev/null; then
    obstacle='samba and nfs-kernel-server, whose installation would start servers on this machine'
  else
    install_packages "${network_packages[@]}" || exit
    if ! unshare --mount --net --pid --fork true 2>/dev/null; then
      obstacle='namespaces, which are not allowed here'
    elif ! tests/network/guest.sh none true >/dev/null; then
      obstacle='User-mode Linux, which does not start here (it uses ptrace)'
    fi
  fi
  [[ -z $obstacle ]] || echo "Skipped: this needs $obstacle" >&2
  [[ -z $obstacle ]]
}

# run_network_tests [PYTEST OPTION]... runs a guest for each protocol. A guest has one processor and
# often waits for a timer, so they all run at once.
run_network_tests() {
  local protocol guest guests=() status=0
  for protocol in ${DSCHECKPOINT_PROTOCOLS:-nfs3 nfs4.2 smb}; do
    (
      set -o pipefail
      tests/network/guest.sh "$protocol" python -m pytest -q -rs -p no:cacheprovider "$@" \
        tests/network | sed "s/^/$protocol: /"
    ) &
    guests+=($!)
  done
  for guest in "${guests[@]}"; do wait "$guest" || status=1; done
  return "$status"
}

stage_network() {
  use_network_guest || return 0
  build_release
  with_release run_network_tests
}
