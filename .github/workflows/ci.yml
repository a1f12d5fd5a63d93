name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: debian:12
      options: --privileged # for io_uring, and for the tests that mount small file systems
    steps:
      - run: apt-get update && apt-get install -y bzip2 ca-certificates
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/huggingface
          key: linux-${{ github.sha }}
          restore-keys: linux-
      - run: .ci/run

  arm:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 45
    container:
      image: debian:12
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - run: tests/run.sh

  macos:
    runs-on: macos-15
    timeout-minutes: 45
    env:
      DSCHECKPOINT_SWEEP_STRIDE: 13
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: brew install isa-l openssl@3 zstd && python -m pip install -c tests/constraints.txt nanobind numpy
      - run: >-
          cmake -S . -B build -DDSCHECKPOINT_TESTS=ON -DDSCHECKPOINT_PYTHON=ON
          -DPython_ROOT_DIR="$Python_ROOT_DIR"
      - run: cmake --build build --parallel 3
      - run: ctest --test-dir build -R '^(unit|faults)$' --output-on-failure --no-tests=error
      - run: PYTHONPATH=build/python python tests/scripts/check_wheel.py build/dscheckpoint

  msvc:
    runs-on: windows-2022
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    env:
      DSCHECKPOINT_SWEEP_STRIDE: 13
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -c tests/constraints.txt nanobind numpy
      - run: >-
          cmake -S . -B build -A x64 -DDSCHECKPOINT_TESTS=ON -DDSCHECKPOINT_PYTHON=ON
          -DPython_ROOT_DIR="$Python_ROOT_DIR"
      - run: cmake --build build --config Release --parallel
      - run: ctest --test-dir build -C Release --output-on-failure --no-tests=error
      - run: PYTHONPATH=build/python python tests/scripts/check_wheel.py build/Release/dscheckpoint.exe
