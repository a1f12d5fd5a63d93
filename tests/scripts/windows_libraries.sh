# shellcheck shell=bash
# Downloads and builds what the Windows build links with, once. Sourced by windows.sh.
# shellcheck disable=SC2154 # setup.sh sets $cache and $jobs

windows_cache=$cache/windows
windows_sources=$windows_cache/sources
windows_root=$windows_cache/root     # include/, lib/, the DLLs in bin/, and licenses/
windows_python=$windows_cache/python # a Python for Windows
windows_tools=$windows_cache/tools   # a Python environment of the host, with the build tools

# Unpacks the distribution's sources of the C libraries, which it does not build for Windows. The
# lists of source packages go into a folder of ours, so the system's settings stay as they are.
# They are the release's own, without later updates, whose sources not every mirror keeps.
fetch_windows_sources() (
  mkdir -p "$windows_sources"/{lists/partial,none}
  cd "$windows_sources" || exit
  [[ $(apt-get indextargets) ]] || as_root apt-get update -qq
  # shellcheck disable=SC2016 # these are apt's own fields
  apt-get indextargets --format '$(ORIGIN) deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
    'Created-By: Packages' | sed -nE 's/^(Debian|Ubuntu) (deb-src \S+ [a-z]+ )/\2/p' |
    sort -u >sources.list
  local name apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o APT::Sandbox::User=root
    -o "Dir::Etc::SourceParts=$PWD/none" -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD")
  "${apt[@]}" update
  for name in libzstd zlib libisal expat; do
    "${apt[@]}" source "$name" >/dev/null
    mv "$name"-*/ "$name"
    cp "$name/debian/copyright" "$windows_root/licenses/$name.txt"
  done
  rm -rf lists ./*.bin
)

# conda-forge has no ISA-L for Windows. The library uses only its erasure codes and CRCs.
build_windows_isal() {
  local source=$windows_sources/libisal
  make -s -j "$jobs" -C "$source" -f Makefile.unx arch=mingw host_cpu=x86_64 \
    'units=erasure_code crc' have_threads= lib >/dev/null
  cp "$source/bin/isa-l.a" "$windows_root/lib/libisal.a"
  install -D -t "$windows_root/include/isa-l" "$source"/include/{crc,erasure_code,gf_vect_mul}.h
}

# Expat is static, so that the program starts without any DLL beside it.
build_windows_expat() (
  cd "$windows_sources/expat/expat/lib" || exit
  printf '#define %s\n' 'BYTEORDER 1234' 'XML_CONTEXT_BYTES 1024' 'XML_GE 0' XML_NS >expat_config.h
  x86_64-w64-mingw32-gcc -O2 -DNDEBUG -I. -c xmlparse.c xmlrole.c xmltok.c
  x86_64-w64-mingw32-ar rcs "$windows_root/lib/libexpat.a" ./*.o
  cp expat.h expat_external.h "$windows_root/include"
)

# fetch_for_windows FOLDER PACKAGE installs a Windows package from conda-forge.
fetch_for_windows() { micromamba create -q -y -p "$1" --platform win-64 -c conda-forge "$2"; }

# Takes libcurl and the DLLs that it imports. Later builds of libcurl would add all of ICU.
fetch_windows_curl() {
  local folder=$windows_cache/curl name unpacked
  fetch_for_windows "$folder" libcurl=8.18.0
  cp -r "$folder/Library/include/curl" "$windows_root/include"
  cp "$folder"/Library/bin/{libcurl,libssh2,libcrypto-3-x64,zlib,vcruntime140}.dll "$windows_root/bin"
  for name in libcurl libssh2 openssl vc14_runtime; do
    unpacked=$(sed -nE 's/.*"extracted_package_dir": "(.*)".*/\1/p' "$folder/conda-meta/$name"-*.json)
    cp -r "$unpacked/info/licenses" "$windows_root/licenses/$name"
  done
  rm -rf "$folder"
}

fetch_windows_python() {
  fetch_for_windows "$windows_python" python=3.12.14
  # On Linux, micromamba puts pip where a Linux Python would look for it.
  mv "$windows_python"/lib/python3.12/site-packages/* "$windows_python/Lib/site-packages"
  rm -rf "${windows_python:?}"/{bin,lib}
  # Wine 8 crashes in the queries of this module, and Python's platform module can do without it.
  rm "$windows_python/DLLs/_wmi.pyd"
}

# Gives the Windows Python what the wheel's tests import. NumPy 2 calls functions that Wine 8 lacks.
fetch_windows_test_packages() {
  local packages=$windows_python/Lib/site-packages
  [[ ! -f $packages/complete ]] || return 0
  "$windows_tools/bin/python" -m pip install --quiet --no-compile --upgrade --target "$packages" \
    --platform win_amd64 --python-version 3.12 --only-binary :all: numpy==1.26.4 colorama==0.4.6 \
    -c <(grep -v '^numpy==' tests/constraints.txt) pytest botocore
  touch "$packages/complete"
}

# Fills $windows_cache, unless this very script and the same pins have filled it already.
prepare_windows_libraries() (
  install_packages "${python_packages[@]}" dpkg-dev make yasm
  mkdir -p "$cache"
  exec 9>"$windows_cache.lock"
  flock 9
  local wanted
  wanted=$(cat "${BASH_SOURCE[0]}" && grep -E '^(nanobind|scikit.build.core)==' tests/constraints.txt)
  [[ $wanted != "$(cat "$windows_cache/complete" 2>/dev/null)" ]] || exit 0
  if ! command -v micromamba >/dev/null; then
    echo "The Windows build needs micromamba, to fetch Python and libcurl from conda-forge" >&2
    exit 1
  fi
  rm -rf "$windows_cache"
  mkdir -p "$windows_root"/{bin,include,lib,licenses}
  link_headers "$windows_root/include"
  fetch_windows_sources
  build_windows_isal
  build_windows_expat
  fetch_windows_curl
  fetch_windows_python
  python3 -m venv "$windows_tools"
  venv=$windows_tools pip_install nanobind scikit-build-core wheel
  echo "$wanted" >"$windows_cache/complete"
)
