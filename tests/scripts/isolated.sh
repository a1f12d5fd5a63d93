#!/usr/bin/env bash
# isolated.sh COMMAND...
# Runs a command in namespaces of its own. Its servers can be reached from nowhere else, since its
# network has only loopback, and its mounts and daemons end with it, even if it is killed.
set -euo pipefail
isolate=(unshare --mount --net --pid --mount-proc --fork --kill-child)

if ((EUID != 0)); then
  echo "Skipped this stage: its namespaces need root"
elif ! refusal=$("${isolate[@]}" true 2>&1); then
  command -v unshare >/dev/null # a missing program is an error, not a reason to skip
  echo "Skipped this stage: namespaces are not allowed here ($refusal)"
else
  exec "${isolate[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
fi
