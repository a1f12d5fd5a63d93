#!/usr/bin/env bash
# Builds the codecs for 64-bit Arm and runs them under QEMU: check_arm.sh BUILD_FOLDER
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
mkdir -p "$1"
clang++ --target=aarch64-linux-gnu -fuse-ld=lld -static -std=c++20 -O2 -Wall -Wextra -Wconversion \
  -Wno-sign-conversion -Werror -I . -o "$1/neon" tests/scripts/check_neon.cpp format/cpu.cpp \
  format/codec/{planes,tier}{,_avx2,_neon}.cpp
qemu-aarch64 "$1/neon"
