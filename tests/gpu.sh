#!/usr/bin/env bash
# Runs the tests and the benchmark that need an NVIDIA GPU. It uses no network and builds nothing.
#
#   tests/gpu.sh WHEEL [DIR]
#
# WHEEL comes from `pip wheel --no-deps .` with Python 3.12 or later. $PYTHON, or python3, needs
# only pip, torch and NumPy. The benchmark writes to DIR, and compares with safetensors if it is there.
set -euo pipefail
(($# == 1 || $# == 2)) || { echo "usage: tests/gpu.sh WHEEL [DIR]" >&2 && exit 2; }
python=${PYTHON:-python3}
work=$(mktemp -d -p "${2:-/var/tmp}")
trap 'rm -rf "$work"' EXIT

"$python" -m pip install --quiet --no-index --no-deps --target "$work/site" "$1"
PYTHONPATH=$work/site:$(realpath "$(dirname "${BASH_SOURCE[0]}")")
export PYTHONPATH TMPDIR=$work
"$python" -m gpu.device
timeout 190 "$python" -m unittest -v gpu.checks
timeout 190 "$python" -m gpu.benchmark
[[ ${DSCHECKPOINT_GPU_DEVICE:-} == cpu ]] ||
  timeout 60 "$work/site/bin/dscheckpoint" bench "$work" --gpu --validate --loops 3
