#!/usr/bin/env bash
# Builds dscheckpoint, then saves, verifies and loads a small model, and shows damage being caught.
# On Debian or Ubuntu it first installs the packages that are missing, also those that
# `pip install .` needs afterwards.
# With DSCHECKPOINT_CLI set, it uses that program and builds nothing.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ -z ${DSCHECKPOINT_CLI:-} ]]; then
  source "$root/tests/scripts/packages.sh"
  install_packages "${build_packages[@]}" "${python_packages[@]}" make
  cmake -S "$root" -B "$root/build" --log-level=WARNING
  cmake --build "$root/build" --parallel "$(nproc)"
  DSCHECKPOINT_CLI=$root/build/dscheckpoint
fi
program=$(realpath "$DSCHECKPOINT_CLI")

dscheckpoint() {
  printf '\n$ dscheckpoint %s\n' "$*"
  "$program" "$@"
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# A safetensors file is the length of its header in eight bytes, the header, and the tensors' bytes.
mkdir model
echo '{"model_type": "quickstart", "hidden_size": 1024}' >model/config.json
header='{"embed.weight":{"dtype":"BF16","shape":[8192,1024],"data_offsets":[0,16777216]},'
header+='"head.weight":{"dtype":"F32","shape":[1024,1024],"data_offsets":[16777216,20971520]}}'
{
  printf '\0\1\0\0\0\0\0\0%-256s' "$header"
  head -c 20971520 /dev/urandom
} >model/model.safetensors

dscheckpoint save model checkpoint
dscheckpoint inspect checkpoint
dscheckpoint verify checkpoint
dscheckpoint load checkpoint restored
diff -r model restored
echo "The restored folder equals the original, byte for byte."

printf '\nFlipping one bit in a copy of the checkpoint.\n'
cp -r checkpoint damaged
shard=$(find damaged -name '*.shard' -size +2M | head -n 1)
offset=1500000
byte=$(od -An -tu1 -j "$offset" -N 1 "$shard")
printf '%b' "\\0$(printf %o $((byte ^ 1)))" |
  dd of="$shard" bs=1 seek="$offset" conv=notrunc status=none

expect_damage() {
  local status=0
  dscheckpoint "$@" || status=$?
  ((status == 1)) || { echo "Expected exit status 1 (damaged), not $status" >&2 && exit 1; }
}
expect_damage verify damaged
expect_damage load damaged never-written
[[ ! -e never-written ]]

printf '\nBoth commands caught the damage, and load wrote nothing. The program is %s\n' "$program"
