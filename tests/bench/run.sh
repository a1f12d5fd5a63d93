#!/usr/bin/env bash
# Installs the peers, builds, and runs the benchmarks. Run nothing else meanwhile.
#
#   tests/bench/run.sh [--dir DIR] [--rounds N] [--chart FILE.svg] [SUITE]...
#
# docs/performance.md describes the suites and the method.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
source tests/scripts/setup.sh

install_packages fio libaio-dev time
use_python
pip_install -r tests/bench/requirements.txt
configure_release
build release dscheckpoint_cli _native simulate_ranks
export AWS_EC2_METADATA_DISABLED=true # some peers import cloud SDKs, though all files are local
export DSCHECKPOINT_CLI=$builds/release/dscheckpoint
export PYTHONPATH=$builds/release/python:tests
launcher=()
if [[ " $* " == *" buckets "* ]]; then # its server and its clients get no network but loopback
  install_packages iproute2 util-linux
  use_servers
  install_s3fs
  PYTHONPATH=$cache/s3fs:$PYTHONPATH
  python -c 'from bench import data; data.published(data.WEIGHT_MODELS[0])'
  launcher=(env HF_HUB_OFFLINE=1 tests/scripts/isolated.sh)
fi
"${launcher[@]}" python -m bench "$@"
