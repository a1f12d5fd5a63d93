#!/usr/bin/env bash
# Builds a static ISA-L in a manylinux container, so that the Linux wheels can write parity.
set -euo pipefail

dnf install -y nasm
folder=$(mktemp -d)
git clone --depth 1 --branch v2.31.0 https://github.com/intel/isa-l.git "$folder"
cd "$folder"
./autogen.sh
./configure --prefix=/usr/local --libdir=/usr/local/lib --disable-shared --with-pic
make -j "$(nproc)" install
