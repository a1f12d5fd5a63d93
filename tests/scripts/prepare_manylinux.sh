#!/usr/bin/env bash
# Gives a manylinux container the libraries that the Linux wheels need. ISA-L has no package there.
set -euo pipefail

dnf install -y nasm expat-devel libcurl-devel openssl-devel
folder=$(mktemp -d)
git clone --depth 1 --branch v2.31.0 https://github.com/intel/isa-l.git "$folder"
cd "$folder"
./autogen.sh
./configure --prefix=/usr/local --libdir=/usr/local/lib --disable-shared --with-pic
make -j "$(nproc)" install
