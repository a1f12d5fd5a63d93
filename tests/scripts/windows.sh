# shellcheck shell=bash
# The MinGW-w64 cross build, and Wine to run it. Sourced by tests/run.sh, after setup.sh.
# shellcheck disable=SC2154 # which sets $builds, $cache, $jobs and $build_packages

source tests/scripts/windows_libraries.sh

# Builds the given targets in $builds/windows. The tests use -O1, which compiles much faster than
# the -O2 of a wheel for users.
build_windows() {
  install_packages "${build_packages[@]}" catch2 ccache g++-mingw-w64-x86-64-posix lld
  prepare_windows_libraries
  # GNU ld takes a minute over each unoptimised suite, and this GCC ignores -fuse-ld.
  local specs=$windows_root/lld.specs
  printf '*linker:\nld.lld\n' >"$specs"
  configure windows --no-warn-unused-cli \
    -DCMAKE_C_COMPILER_LAUNCHER=ccache -DDSCHECKPOINT_ISAL=ON \
    "-DCMAKE_CXX_FLAGS_RELEASE=${windows_optimisation:--O1} -DNDEBUG" \
    "-DCMAKE_C_FLAGS_RELEASE=${windows_optimisation:--Og} -DNDEBUG" \
    -DCMAKE_{EXE,MODULE}_LINKER_FLAGS="-specs=$specs -fno-use-linker-plugin" \
    "-DCMAKE_FIND_ROOT_PATH=$windows_root" \
    "-DFETCHCONTENT_SOURCE_DIR_ZSTD=$windows_sources/libzstd" \
    "-DFETCHCONTENT_SOURCE_DIR_ZLIB=$windows_sources/zlib" \
    -DDSCHECKPOINT_PYTHON=ON "-DPython_EXECUTABLE=$windows_tools/bin/python" \
    "-DDSCHECKPOINT_WINDOWS_PYTHON=$windows_python"
  cp -u "$windows_root"/bin/*.dll "$builds/windows" # the programs look beside themselves
  build windows "$@"
}

# build_windows_wheel FOLDER leaves the wheel in that folder.
build_windows_wheel() {
  build_windows dscheckpoint_cli _native
  "$windows_tools/bin/python" tests/scripts/pack_windows_wheel.py "$builds/windows" \
    "$windows_root" "$1"
}

# Makes a new Wine prefix, and leaves its server running so that each program starts quickly.
# Python needs Windows 10.
start_wine() {
  wineserver --persistent
  "$DSCHECKPOINT_WINE" wineboot --init &>"$WINEPREFIX/boot.log" </dev/null ||
    { cat "$WINEPREFIX/boot.log" >&2 && false; }
  "$DSCHECKPOINT_WINE" winecfg -v win10 </dev/null
}

stop_wine() {
  wait
  if command -v wineserver >/dev/null && wineserver --kill; then wineserver --wait; fi
  rm -rf "$WINEPREFIX"
}

# Installs and builds all that the tests need. Call it in a subshell, whose end stops Wine.
prepare_windows() {
  install_packages e2fsprogs mount util-linux
  configure_release
  build release dscheckpoint_cli # the other side of the tests between the systems
  WINEPREFIX=$(mktemp -d)
  export WINEPREFIX WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=' DSCHECKPOINT_WINE=wine
  export LC_ALL=C.UTF-8 DISPLAY= # Wine spells file names by the locale, and needs no window
  trap stop_wine EXIT
  (install_packages wine wine64 && start_wine) &
  local starting=$!
  build_windows dscheckpoint_cli _native suites
  wait "$starting"
}

# run_wine_suites STRIDE [FILTER] runs the unit suite, and beside it the faults that FILTER picks.
run_wine_suites() {
  local suite=(env "DSCHECKPOINT_SWEEP_STRIDE=$1" timeout 3600 "$DSCHECKPOINT_WINE") status=0
  "${suite[@]}" "$builds/windows/faults_tests.exe" "${@:2}" &>"$WINEPREFIX/faults.log" </dev/null &
  local faults=$!
  "${suite[@]}" "$builds/windows/unit_tests.exe" &>"$WINEPREFIX/unit.log" </dev/null || status=1
  wait "$faults" || status=1
  cat "$WINEPREFIX/unit.log" "$WINEPREFIX/faults.log"
  return "$status"
}

run_wine_pytest() {
  DSCHECKPOINT_CLI=$builds/windows/dscheckpoint.exe \
    DSCHECKPOINT_LINUX_CLI=$builds/release/dscheckpoint python -m pytest -q -n "$jobs" "$@"
}

# Builds the wheel, and tests it under Wine beside an S3 server. Call it last: it stops Wine, whose
# server opens the files and sockets of every program, and so must run in the test's namespaces.
run_wine_wheel() {
  use_servers
  install_packages iproute2 openssl
  build_windows_wheel "$WINEPREFIX/dist"
  fetch_windows_test_packages
  wineserver --kill && wineserver --wait
  tests/scripts/isolated.sh tests/scripts/check_windows_wheel.sh "$windows_python/python.exe" \
    "$WINEPREFIX"/dist/*.whl
}
