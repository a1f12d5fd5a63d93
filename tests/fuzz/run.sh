#!/usr/bin/env bash
# run.sh FUZZER FOLDER SECONDS JOBS
# Fuzzes every target for SECONDS each. The corpora, logs and findings are kept in FOLDER.
set -euo pipefail
fuzzer=$1 folder=$2 seconds=$3 jobs=$4

fuzz() {
  local target=${1##*/}
  local log=$folder/$target.log
  # The largest honest allocation is one block of 64 MiB.
  DSCHECKPOINT_FUZZ_TARGET=$target "$fuzzer" "$1" -seed="${DSCHECKPOINT_FUZZ_SEED:-1}" \
    -max_total_time="$seconds" -max_len=4096 -timeout=20 -malloc_limit_mb=128 -print_funcs=0 \
    -artifact_prefix="$folder/$target-" &>"$log" || { tail -n 80 "$log" && exit 1; }
  echo "$target: $(tail -n 1 "$log")"
}
export -f fuzz
export fuzzer folder seconds

DSCHECKPOINT_FUZZ_SEEDS=$folder/corpus "$fuzzer"
printf '%s\0' "$folder"/corpus/* | xargs -0 -n 1 -P "$jobs" bash -c 'fuzz "$@"' fuzz
