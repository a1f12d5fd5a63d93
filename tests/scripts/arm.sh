# shellcheck shell=bash
# The cross build for 64-bit Arm Linux, and QEMU to run it. Sourced by tests/run.sh, after setup.sh.
# shellcheck disable=SC2154 # which sets $builds, $cache and $build_packages

arm_root=$cache/arm

# Unpacks the distribution's libraries for Arm. The system's own lists stay as they are.
fetch_arm_libraries() (
  [[ -f $arm_root/complete ]] && exit
  rm -rf "$arm_root"
  mkdir -p "$arm_root/download/lists/partial"
  cd "$arm_root/download" || exit
  touch status
  local package apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o APT::Sandbox::User=root -o "Dir::State=$PWD" -o "Dir::State::Status=$PWD/status"
    -o "Dir::Cache=$PWD")
  "${apt[@]}" update
  "${apt[@]}" download libzstd{1,-dev} zlib1g-dev liburing{2,-dev} libisal{2,-dev}
  for package in *.deb; do dpkg-deb --extract "$package" ..; done
  cd .. || exit
  rm -rf download usr/lib/*/libz.so # a link to the host's path; the static library serves
  link_headers usr/include
  touch complete
)

build_arm() {
  install_packages "${build_packages[@]}" catch2 g++-aarch64-linux-gnu qemu-user
  fetch_arm_libraries
  configure arm "-DCMAKE_FIND_ROOT_PATH=$arm_root"
  build arm "$@"
}

# run_on_arm PAGE_BYTES PROGRAM [ARGUMENT]...
run_on_arm() {
  DSCHECKPOINT_SWEEP_STRIDE=$sanitizer_stride timeout 900 qemu-aarch64 -L /usr/aarch64-linux-gnu -p "$@"
}
