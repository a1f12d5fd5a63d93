#!/usr/bin/env bash
# build_wheel.sh [PYTHON_VERSION] [OUTPUT_FOLDER]
# Builds a manylinux_2_28 wheel with every feature, for this machine's processor, into dist/.
# The wheel for Python 3.12, which is the default, also serves every later release.
#
# It needs micromamba and no privilege. The compiler, the headers of glibc 2.28, Python and the
# libraries all come from conda-forge, so the wheel does not depend on this machine's distribution.
set -euo pipefail
python_version=${1:-3.12}
output=$(realpath -m "${2:-dist}")
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
source tests/scripts/setup.sh

machine=$(uname -m)
conda_platform=linux-${machine/x86_64/64}
toolchain=$cache/wheel/toolchain
libraries=$cache/wheel/libraries
python=$cache/wheel/python-$python_version
work=$builds/wheel/python-$python_version

# conda_environment FOLDER ARGUMENT... creates an environment, unless the same arguments already did.
conda_environment() {
  [[ $(cat "$1/arguments.txt" 2>/dev/null) != "${*:2}" ]] || return 0
  rm -rf "$1"
  micromamba create -q -y -p "$1" -c conda-forge "${@:2}"
  echo "${*:2}" >"$1/arguments.txt"
}

install_tools() {
  conda_environment "$toolchain" "gxx_impl_$conda_platform=14.4" "sysroot_$conda_platform=2.28" \
    cmake=4.4 ninja=1.13 patchelf=0.19
  # Later builds of libcurl need ICU, which alone is larger than the rest of the wheel.
  # OpenSSL and Kerberos read settings from the prefix that is written into them. On a user's
  # machine, that must be a path which only root can create.
  conda_environment "$libraries" --relocate-prefix /opt/dscheckpoint 'libcurl=8.21.0=*_1' \
    openssl=3.6 isa-l=2.32 liburing=2.14 zstd-static=1.5.7 zlib=1.3.2 expat=2.8 xxhash=0.8.3 \
    fmt=12.2 nlohmann_json=3.12 cli11=2.7
  conda_environment "$python" "python=$python_version" pip
  # shellcheck disable=SC2046 # one requirement for each word
  "$python/bin/python" -m pip install --quiet --root-user-action=ignore auditwheel==6.8.2 \
    wheel==0.48.0 $(grep -E '^(nanobind|scikit_build_core)==' tests/constraints.txt)
}

compile() {
  local compiler=$toolchain/bin/$machine-conda-linux-gnu
  local settings=(
    "build-dir=$work/build"
    "cmake.define.CMAKE_PREFIX_PATH=$libraries"
    # A library that conda-forge did not supply must stop the build, and not come from this machine.
    cmake.define.CMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF
    cmake.define.FETCHCONTENT_FULLY_DISCONNECTED=ON
  )
  if command -v ccache >/dev/null; then settings+=(cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  # The C++ runtime is linked statically, since manylinux_2_28 promises only that of GCC 8.
  CC=$compiler-gcc CXX=$compiler-g++ CFLAGS='' CXXFLAGS='' CMAKE_BUILD_PARALLEL_LEVEL=$jobs \
    LDFLAGS="-static-libstdc++ -static-libgcc -Wl,-rpath-link,$libraries/lib" \
    python -m pip wheel --no-deps --no-build-isolation --wheel-dir "$work/compiled" \
    "${settings[@]/#/--config-settings=}" .
}

if ! command -v micromamba >/dev/null; then
  echo "Install micromamba, which fetches the compiler and the libraries, and try again" >&2
  exit 1
fi
install_tools
export PATH=$python/bin:$toolchain/bin:$PATH
rm -rf "$work"/{compiled,unpacked,bundled}
compile
python -m wheel unpack --dest "$work/unpacked" "$work"/compiled/*.whl
python tests/scripts/bundle_libraries.py "$work"/unpacked/* "$libraries"
mkdir "$work/bundled"
python -m wheel pack --dest-dir "$work/bundled" "$work"/unpacked/*
# Nothing is left for auditwheel to copy, so it only checks the symbol versions and sets the tag.
auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir "$output" \
  "$work"/bundled/*.whl
