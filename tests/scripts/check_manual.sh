#!/usr/bin/env bash
# check_manual.sh COMPILER
# Compiles the C++ snippets of docs/library.md, joined, against the public headers alone.
set -euo pipefail
root=$(dirname "${BASH_SOURCE[0]}")/../..

snippets=$(awk '/^```/ { inside = /cpp$/; next } inside' "$root/docs/library.md")
[[ -n $snippets ]]
"$1" -std=c++20 -fsyntax-only -I "$root/lib/include" -x c++ - <<<"$snippets"
