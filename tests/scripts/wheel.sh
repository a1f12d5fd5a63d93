# shellcheck shell=bash
# The manylinux wheel, tested in a bare root of another release. Sourced by tests/run.sh, after
# setup.sh.
# shellcheck disable=SC2154 # which sets $builds, $cache and $venv

bare_root=$cache/wheel/debian-13

# Installs Debian 13 from the mirror that this machine uses, with only its essential packages,
# Python, the public certificates, and the C++ runtime that NumPy needs. NumPy's wheels go into its
# /mnt, since the tests have no network.
fetch_bare_root() {
  [[ -f $bare_root/complete ]] && return
  install_packages debian-archive-keyring mmdebstrap
  [[ $(apt-get indextargets) ]] || apt-get update -qq
  local mirror release
  # shellcheck disable=SC2016 # these are apt's own fields
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Created-By: Packages' 'Label: Debian' |
    sed -n 1p)
  rm -rf --one-file-system "$bare_root"
  mkdir -p "$bare_root"
  mmdebstrap --quiet --variant=essential --include=ca-certificates,libstdc++6,python3-venv \
    trixie "$bare_root" ${mirror:+"$mirror"}
  for release in 3.12 3.13; do
    "$venv/bin/python" -m pip download --quiet --constraint tests/constraints.txt --no-deps \
      --only-binary=:all: --python-version "$release" --platform "manylinux_2_28_$(uname -m)" \
      --dest "$bare_root/mnt" numpy
  done
  touch "$bare_root/complete"
}

stage_wheel() {
  if ((EUID != 0)) || ! command -v micromamba >/dev/null; then
    echo "Skipped: this needs root, and micromamba to install the wheel's compiler" >&2
    return
  fi
  install_packages bubblewrap ccache iproute2 openssl util-linux
  configure_release
  build release _native # the tests' shared helpers import the package
  use_servers
  fetch_bare_root
  local dist=$builds/wheel/dist
  rm -rf "$dist"
  tests/scripts/build_wheel.sh 3.12 "$dist"
  DSCHECKPOINT_WHEEL=$(echo "$dist"/*.whl) DSCHECKPOINT_BARE_ROOT=$bare_root \
    DSCHECKPOINT_WHEEL_TOOLS=$cache/wheel with_release timeout --foreground -s KILL 900 \
    tests/scripts/isolated.sh python -m pytest -q -rs tests/bare_root
}
