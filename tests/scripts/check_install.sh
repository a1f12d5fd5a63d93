#!/usr/bin/env bash
# check_install.sh BUILD_FOLDER COMPILER
# Installs a build, moves the copy, then builds and runs the C++ example against that alone.
set -euo pipefail
example=$(dirname "${BASH_SOURCE[0]}")/../../examples/cpp
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install "$1" --prefix "$work/staged"
mv "$work/staged" "$work/prefix"
cp -r "$example" "$work/source"
cmake -S "$work/source" -B "$work/build" -G Ninja -DCMAKE_PREFIX_PATH="$work/prefix" \
  -DCMAKE_CXX_COMPILER="$2"
cmake --build "$work/build"

"$work/build/save_and_load" "$work/checkpoint" | tee "$work/output"
grep -qx 'slice: 512 513 514 768 769 770' "$work/output" # rows 2 and 3, of 256 values each
"$work/prefix/bin/dscheckpoint" verify "$work/checkpoint"
