# shellcheck shell=bash
# Build folders, the compiler cache and the Python environment. Sourced from the repository root.

source tests/scripts/packages.sh

builds=${DSCHECKPOINT_BUILD_DIR:-$PWD/build-tests}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/dscheckpoint
venv=$cache/venv
jobs=${DSCHECKPOINT_JOBS:-$(nproc)}

# With these two, a clone in another folder finds this one's objects in the cache.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1

# configure PRESET [CMAKE OPTION]... prepares the build folder $builds/PRESET.
configure() {
  install_packages "${build_packages[@]}" catch2 ccache
  cmake --preset "$1" -B "$builds/$1" --log-level=WARNING "${@:2}"
}

# The optimised build, whose python/ folder holds the Python package.
configure_release() {
  use_python
  configure release -DDSCHECKPOINT_PYTHON=ON "-DPython_EXECUTABLE=$venv/bin/python"
}

# Only some releases have Clang's sanitizer and fuzzer libraries in a package of their own.
install_clang_runtime() {
  install_packages clang llvm # llvm turns the addresses in a report into lines
  compgen -G "$(clang -print-runtime-dir)/libclang_rt.fuzzer*" >/dev/null ||
    install_packages libclang-rt-dev
}

# link_headers FOLDER gives a cross build the libraries that are only headers.
link_headers() {
  local header
  mkdir -p "$1"
  for header in fmt nlohmann CLI catch2 xxhash.h; do ln -sfn "/usr/include/$header" "$1/$header"; done
}

# build NAME [TARGET]...
build() { ninja -j "$jobs" -C "$builds/$1" "${@:2}"; }

# Installs into the environment, at the pinned releases. The variables also reach the temporary
# environments in which pip builds a source package. Several pinned releases need Python 3.11.
pip_install() {
  local pins=$PWD/tests/constraints.txt
  if "$venv/bin/python" -c 'import sys; sys.exit(sys.version_info >= (3, 11))'; then
    echo "This Python is older than 3.11, so the packages are not pinned" >&2
    pins=/dev/null
  fi
  PIP_CONSTRAINT=$pins PIP_BUILD_CONSTRAINT=$pins "$venv/bin/python" -m pip install --quiet "$@"
}

# Every checkout shares one environment, so only one process at a time may fill it.
fill_venv() (
  mkdir -p "$cache"
  exec 9>"$venv.lock"
  flock 9
  "$venv/bin/python" -m pip --version &>/dev/null || python3 -m venv --clear "$venv"
  local wanted
  wanted=$(cat tests/requirements.txt tests/constraints.txt)
  if [[ $wanted != "$(cat "$venv/installed.txt" 2>/dev/null)" ]]; then
    pip_install -r tests/requirements.txt
    echo "$wanted" >"$venv/installed.txt"
  fi
)

# Puts the tools of tests/requirements.txt on PATH.
use_python() {
  install_packages "${python_packages[@]}"
  fill_venv
  [[ $PATH == "$venv/bin:"* ]] || export PATH=$venv/bin:$PATH
}

# s3fs needs an older botocore than the tests pin, so the two get a folder of their own.
install_s3fs() {
  [[ -d $cache/s3fs ]] || python -m pip install --quiet --target "$cache/s3fs" s3fs boto3
}

# from_conda_forge NAME PACKAGE... installs the packages into $cache/NAME, unless they are there.
from_conda_forge() {
  [[ ! -s $cache/$1/conda-meta/history ]] || return 0
  micromamba create -q -y -p "$cache/$1" -c conda-forge "${@:2}" || exit
}

# Unpacks Ceph's packages into $cache/ceph. Installing them would bring LVM and system services, and
# would upgrade util-linux. Only the libraries that need none of that are installed.
unpack_ceph() (
  install_packages python3 libaio1 libboost-{context,filesystem,iostreams,program-options,thread}1.74.0 \
    libcurl3-gnutls libfmt9 libfuse2 libgoogle-perftools4 libibverbs1 libicu72 libleveldb1d \
    liblua5.3-0 liboath0 libpmem1 librabbitmq4 librdkafka1 librdmacm1 libsnappy1v5 || exit
  [[ ! -d $cache/ceph ]] || exit 0
  mkdir -p "$cache"
  cd "$(mktemp -d "$cache/ceph.XXXX")" || exit
  as_root flock /var/lib/apt apt-get update -qq
  apt-get download -qq -o APT::Sandbox::User=root radosgw ceph-{base,common,mon,osd} \
    lib{rados2,radosstriper1,rgw2} python3-{rados,ceph-argparse,prettytable,wcwidth} || exit
  local package
  for package in *.deb; do dpkg-deb --extract "$package" . || exit; done
  rm ./*.deb
  mv -T "$PWD" "$cache/ceph"
)

# Puts S3 servers on PATH, and installs Ceph, the oldest supported libcurl and a new one.
# Fails only if there is no micromamba to install them.
use_servers() {
  export PATH=$PATH:$cache/servers/bin
  if ! command -v micromamba >/dev/null; then
    ! hash minio weed garage 2>/dev/null || return 0
    echo "Skipped: this needs minio, weed and garage, or micromamba to install them" >&2
    return 1
  fi
  hash minio weed garage 2>/dev/null ||
    from_conda_forge servers minio-server=2025.01.20.14.49.07 seaweedfs=4.18 garage=2.2.0
  from_conda_forge libcurl-old libcurl=7.81.0
  from_conda_forge libcurl-new libcurl=8.23.0
  if [[ $(uname -m) == x86_64 ]] && grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
    unpack_ceph || exit
  fi
}

# Runs the function stage_NAME for each NAME, and says how long it took.
run_stages() {
  local name started
  for name in "$@"; do
    if ! declare -F "stage_$name" >/dev/null; then
      echo "Unknown stage '$name'. Choose from: $(compgen -A function stage_ | cut -c7- | xargs)" >&2
      exit 2
    fi
  done
  for name in "$@"; do
    echo "=== $name"
    started=$SECONDS
    "stage_$name"
    echo "=== $name passed in $((SECONDS - started)) s"
  done
}
