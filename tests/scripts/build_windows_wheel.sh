#!/usr/bin/env bash
# build_windows_wheel.sh [FOLDER]
# Builds the wheel for 64-bit Windows and Python 3.12 or later, and leaves it in FOLDER (default:
# dist). It runs on Debian 12 with micromamba, and installs the cross compiler if that is missing.
set -euo pipefail
output=$(realpath -m "${1:-dist}")
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
source tests/scripts/setup.sh
source tests/scripts/windows.sh

windows_optimisation=-O2
build_windows_wheel "$output"
