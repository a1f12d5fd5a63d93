#!/usr/bin/env bash
# check_resume.sh TRAIN
# Kills the C++ training example at random moments. Resumed, it must end with the same bits as a
# run that was left alone.
set -euo pipefail
train=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkfifo "$work/lines"

fail() {
  echo "$1" >&2
  exit 1
}

furthest=0
for round in {1..12}; do
  "$train" "$work/run" 1000000000 "$work/unused" >"$work/lines" &
  process=$!
  exec 3<"$work/lines"
  read -r _ _ _ resumed <&3
  # At most two saves are unfinished, so all before those two were durable.
  ((resumed >= furthest - 10)) || fail "resumed from step $resumed after reaching $furthest"
  # Counting saves rather than time makes progress on a machine of any speed.
  for ((saves = 1 + round % 4; saves > 0; saves--)); do read -r _ furthest _ <&3; done
  sleep "0.0$((RANDOM % 3))$((RANDOM % 10))"
  kill -KILL "$process"
  status=0
  wait "$process" 2>/dev/null || status=$?
  ((status == 137)) || fail "it ended by itself, with status $status"
  while read -r _ step _ <&3; do furthest=$step; done
  exec 3<&-
  echo "resumed from step $resumed, killed after step $furthest"
done

steps=$((furthest + 20))
"$train" "$work/run" "$steps" "$work/resumed" >"$work/log"
grep -q '^starting after step [1-9]' "$work/log" || fail "it started afresh"
"$train" "$work/other" "$steps" "$work/uninterrupted" >/dev/null
cmp "$work/resumed" "$work/uninterrupted"

# Nothing of the killed saves is left.
diff <(cd "$work/run" && find . | sed -E 's/[0-9a-f]{32,}/ID/' | sort) \
  <(cd "$work/other" && find . | sed -E 's/[0-9a-f]{32,}/ID/' | sort)
