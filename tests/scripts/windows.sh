# shellcheck shell=bash
# The MinGW-w64 cross build, and Wine to run it. Sourced by tests/run.sh, after setup.sh.
# shellcheck disable=SC2154 # which sets $builds, $cache, $jobs and $build_packages

windows_cache=$cache/windows

# Unpacks the distribution's sources of the C libraries, which it does not build for Windows. The
# lists of source packages go into a folder of ours, so the system's settings stay as they are.
# They are the release's own, without later updates, whose sources not every mirror keeps.
fetch_windows_sources() (
  [[ -f $windows_cache/sources/complete ]] && exit
  rm -rf "$windows_cache/sources"
  mkdir -p "$windows_cache"/sources/{lists/partial,none}
  cd "$windows_cache/sources" || exit
  [[ $(apt-get indextargets) ]] || as_root apt-get update -qq
  # shellcheck disable=SC2016 # these are apt's own fields
  apt-get indextargets --format '$(ORIGIN) deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
    'Created-By: Packages' | sed -nE 's/^(Debian|Ubuntu) (deb-src \S+ [a-z]+ )/\2/p' |
    sort -u >sources.list
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o APT::Sandbox::User=root
    -o "Dir::Etc::SourceParts=$PWD/none" -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD")
  "${apt[@]}" update
  "${apt[@]}" source libzstd zlib >/dev/null
  mv libzstd-*/ zstd
  mv zlib-*/ zlib
  rm -rf lists
  touch complete
)

# Builds the program and the Catch2 suites in $builds/windows.
build_windows() {
  install_packages "${build_packages[@]}" catch2 ccache dpkg-dev g++-mingw-w64-x86-64-posix lld
  fetch_windows_sources
  link_headers "$windows_cache/root/include"
  # GNU ld takes a minute over each unoptimised suite, and this GCC ignores -fuse-ld.
  local specs=$windows_cache/root/lld.specs
  printf '*linker:\nld.lld\n' >"$specs"
  configure windows --no-warn-unused-cli \
    -DCMAKE_C_COMPILER_LAUNCHER=ccache -DDSCHECKPOINT_ISAL=OFF \
    "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG" "-DCMAKE_C_FLAGS_RELEASE=-Og -DNDEBUG" \
    "-DCMAKE_EXE_LINKER_FLAGS=-specs=$specs -fno-use-linker-plugin" \
    "-DCMAKE_FIND_ROOT_PATH=$windows_cache/root" \
    "-DFETCHCONTENT_SOURCE_DIR_ZSTD=$windows_cache/sources/zstd" \
    "-DFETCHCONTENT_SOURCE_DIR_ZLIB=$windows_cache/sources/zlib"
  build windows "$@"
}

# Makes a new Wine prefix, and leaves its server running so that each program starts quickly.
start_wine() {
  wineserver --persistent
  "$DSCHECKPOINT_WINE" wineboot --init &>"$WINEPREFIX/boot.log" </dev/null ||
    { cat "$WINEPREFIX/boot.log" >&2 && false; }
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
  export WINEPREFIX WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=' DSCHECKPOINT_WINE=wine
  export LC_ALL=C.UTF-8 DISPLAY= # Wine spells file names by the locale, and needs no window
  trap stop_wine EXIT
  (install_packages wine wine64 && start_wine) &
  local starting=$!
  build_windows dscheckpoint_cli suites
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
