#!/usr/bin/env bash
# guest.sh PROTOCOL COMMAND...
# Runs a command in User-mode Linux, beside a server and two clients of nfs3, nfs4.2 or smb (or of
# none). The guest has the host's files, read-only, and no link to any network. Prints the command's
# output when it has ended, and exits with its status. init.sh describes the mounts.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

truncate -s 256M "$work/disk"
mkfs.ext4 -q -m 0 "$work/disk"
{
  printf 'cd %q\n' "$PWD"
  printf 'export %q\n' "PATH=$PATH:/usr/sbin:/sbin" "PYTHONPATH=${PYTHONPATH:-}" \
    "DSCHECKPOINT_CLI=${DSCHECKPOINT_CLI:-}" "DSCHECKPOINT_PROTOCOL=$1"
  printf '%q ' "${@:2}"
} >"$work/command"

# The guest's memory is a file in TMPDIR. A private tmpfs is fast, and is never mounted noexec.
mkdir "$work/memory"
# shellcheck disable=SC2016 # the inner shell expands these
TMPDIR=$work/memory "$here/../scripts/isolated.sh" \
  sh -c 'mount -t tmpfs memory "$TMPDIR" && timeout -s KILL 900 "$@"' sh \
  linux.uml mem=768M root=/dev/root rootfstype=hostfs rootflags=/ ro "ubd0=$work/disk" \
  "uml_dir=$work" con=null con0=null,fd:1 quiet "init=$here/init.sh" "WORK=$work" "PROTOCOL=$1" \
  </dev/null 2>&1 | cat >"$work/console" || true

cat "$work/output" 2>/dev/null || true
if [[ ! -s $work/status ]]; then
  echo "The guest ended before its command did. Its console showed:"
  cat "$work/console"
  exit 1
fi
exit "$(cat "$work/status")"
