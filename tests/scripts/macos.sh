# shellcheck shell=bash
# The cross build for macOS on Arm, with Zig's Clang. Nothing here can run what it makes.
# Sourced by tests/run.sh, after setup.sh.
# shellcheck disable=SC2154 # which sets $builds, $cache, $venv and $build_packages

macos_root=$cache/macos

# Zig has the system's headers, and conda-forge the libraries. Fails only if there is no micromamba.
fetch_macos_libraries() {
  [[ -f $macos_root/complete ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "Skipped: this needs micromamba, to install the libraries for macOS" >&2
    return 1
  fi
  rm -rf "$macos_root"
  CONDA_OVERRIDE_OSX=14.0 micromamba create -q -y -p "$macos_root" -c conda-forge \
    --platform osx-arm64 --no-deps zstd=1.5.7 {,lib}zlib=1.3.2 {,lib}expat=2.7.5 libcurl=8.18.0 \
    openssl=3.6.2 || exit
  link_headers "$macos_root/include"
  touch "$macos_root/complete"
}

build_macos() {
  install_packages "${build_packages[@]}" catch2
  use_python
  local tool
  for tool in cc c++ ar ranlib; do
    local target=--target=aarch64-macos.14.0
    [[ $tool == c* ]] || target=
    printf '#!/bin/sh\nexec "%s" -m ziglang %s %s "$@"\n' "$venv/bin/python" "$tool" "$target" \
      >"$macos_root/zig-$tool"
    chmod +x "$macos_root/zig-$tool"
  done
  configure macos "-DCMAKE_FIND_ROOT_PATH=$macos_root" "-DCMAKE_C_COMPILER=$macos_root/zig-cc" \
    "-DCMAKE_CXX_COMPILER=$macos_root/zig-c++" "-DCMAKE_AR=$macos_root/zig-ar" \
    "-DCMAKE_RANLIB=$macos_root/zig-ranlib"
  build macos "$@"
}
