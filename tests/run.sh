#!/usr/bin/env bash
# Installs what is missing, builds, and runs the tests.
#
#   tests/run.sh            the release and Python suites
#   tests/run.sh STAGE...   only those: release pytest dev filesystems network buckets jax browser
#                           wheel asan fuzz tsan windows arm macos builds slow windows_slow
#                           torchtitan
#
# docs/testing.md describes the stages and the settings.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source tests/scripts/setup.sh
source tests/scripts/arm.sh
source tests/scripts/macos.sh
source tests/scripts/network.sh
source tests/scripts/wheel.sh
source tests/scripts/windows.sh

# The release build tries every case of a sweep. The far slower sanitizer builds try every nth.
sanitizer_stride=${DSCHECKPOINT_SWEEP_STRIDE:-29}

# Before Clang 18, a sanitizer can crash at start-up on a kernel that randomises addresses widely.
launcher=()
if setarch -R true &>/dev/null; then launcher=(setarch -R); fi

run_ctest() {
  "${launcher[@]}" ctest --test-dir "$builds/$1" -j "$jobs" --output-on-failure --no-tests=error
  # CTest hides the output of a suite that passes, and with it the totals and what was skipped.
  grep -E '^All tests passed|[Ss]kipped' "$builds/$1/Testing/Temporary/LastTest.log"
}

with_release() {
  use_python
  DSCHECKPOINT_CLI=$builds/release/dscheckpoint PYTHONPATH=$builds/release/python "$@"
}

run_pytest() {
  install_packages e2fsprogs mount util-linux # the real faults happen on small mounts
  install_packages git                        # the wheel is built from a git URL
  install_packages groff-base rsync
  with_release python -m pytest -q -rs "$@"
}

build_release() {
  configure_release
  build release
}

build_asan() {
  install_clang_runtime
  configure asan
  build asan "$@"
}

build_tsan() {
  install_clang_runtime
  configure tsan
  build tsan suites
}

stage_builds() {
  build_asan suites fuzzer
  build_tsan
  build_arm emulated_tests
  use_python # as the last two stages do; its Ninja would not trust the other one's log
  build_windows dscheckpoint_cli suites
  stage_macos
}

stage_release() {
  build_release
  run_ctest release
}

stage_pytest() {
  build_release
  run_pytest -m 'not slow' -n "$jobs" --dist loadgroup tests
}

stage_dev() {
  install_packages clang
  configure dev
  build dev suites
  ctest --preset dev --test-dir "$builds/dev"
}

stage_filesystems() {
  install_packages btrfs-progs e2fsprogs exfat-fuse exfatprogs fuse3 iproute2 mount ntfs-3g \
    openssh-sftp-server rclone socat sshfs util-linux xfsprogs
  build_release
  with_release timeout --foreground -s KILL 1800 tests/scripts/isolated.sh \
    python -m pytest -q -rs -n "$jobs" tests/filesystems
}

stage_buckets() {
  install_packages iproute2 openssl util-linux
  use_servers || return 0
  build_release
  # There is no network inside.
  with_release env -C tests python -c \
    'from cli.test_models import download; download("openai-community/gpt2")' || echo 'No GPT-2'
  HF_HUB_OFFLINE=1 with_release timeout --foreground -s KILL 1800 tests/scripts/isolated.sh \
    python -m pytest -q -rs -m 'not slow' -n "$jobs" tests/buckets
}

stage_jax() {
  install_packages iproute2 util-linux
  build_release
  with_release timeout --foreground -s KILL 600 tests/scripts/isolated.sh \
    python -m pytest -q -rs -n "$jobs" tests/jax_arrays
}

stage_torchtitan() {
  install_packages iproute2 openssl util-linux
  use_servers || return 0
  build_release
  install_s3fs
  local pins=tests/titan/requirements.txt packages=$cache/torchtitan
  if ! cmp -s "$pins" "$packages/installed.txt"; then
    rm -rf "$packages"
    pip_install --no-deps --target "$packages" -r "$pins"
    cp "$pins" "$packages/installed.txt"
  fi
  HF_HUB_OFFLINE=1 with_release timeout --foreground -s KILL 1800 tests/scripts/isolated.sh \
    env "PYTHONPATH=$builds/release/python:$packages:$cache/s3fs" python -m pytest -q -rs tests/titan
}

stage_browser() {
  install_packages chromium iproute2 util-linux
  build_release
  with_release timeout --foreground -s KILL 600 tests/scripts/isolated.sh \
    python -m pytest -q -rs tests/browser
}

stage_asan() {
  build_asan suites
  DSCHECKPOINT_SWEEP_STRIDE=$sanitizer_stride run_ctest asan
}

stage_fuzz() {
  build_asan fuzzer
  "${launcher[@]}" tests/fuzz/run.sh "$builds/asan/fuzzer" "$builds/fuzz" \
    "${DSCHECKPOINT_FUZZ_SECONDS:-3}" "$jobs"
}

stage_tsan() {
  build_tsan
  DSCHECKPOINT_SWEEP_STRIDE=$sanitizer_stride run_ctest tsan
}

stage_arm() {
  build_arm emulated_tests
  run_on_arm 4096 "$builds/arm/emulated_tests" '[codec],[fixture]' &
  run_on_arm 65536 "$builds/arm/emulated_tests" '~[codec]~[.]'
  wait $!
}

stage_macos() {
  fetch_macos_libraries || return 0
  build_macos dscheckpoint_cli
}

stage_windows() (
  prepare_windows
  run_wine_suites "${DSCHECKPOINT_SWEEP_STRIDE:-47}" '*native queue*,[refusal],[run]'
  run_wine_pytest -m 'not slow' tests/cli/test_{windows,incremental}.py \
    tests/cli/test_faults.py::test_a_shard_truncated_while_it_is_read_is_damage \
    tests/cli/test_models.py::test_gpt2_comes_back_with_the_same_sha256
  run_wine_wheel
)

stage_windows_slow() (
  prepare_windows
  run_wine_suites "${DSCHECKPOINT_SWEEP_STRIDE:-1}"
  run_wine_pytest tests/cli
)

stage_slow() {
  build_release
  "$builds/release/unit_tests" '[slow]'
  run_pytest -m slow tests
  use_servers || return 0
  with_release tests/scripts/isolated.sh python -m pytest -q -m slow tests/buckets
}

(($# > 0)) || set -- release pytest
run_stages "$@"
