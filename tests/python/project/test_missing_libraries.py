"""A source build that lacks libraries says, before it compiles anything, what to install."""

import re
import subprocess
import sys
from pathlib import Path

from ..support import ROOT


def configure(missing, *options):
    """Runs pip's build with the libraries in `missing` hidden, and with no Git to download them.

    The build has no targets, so a configuration that succeeds compiles nothing.
    """
    Path("hide.cmake").write_text(
        "macro(find_path variable)\n"
        f'  if(NOT "${{variable}}" MATCHES "^({missing})_INCLUDE_DIR$")\n'
        "    _find_path(${ARGV})\n"
        "  endif()\n"
        "endmacro()\n"
    )
    settings = [
        f"cmake.define.CMAKE_PROJECT_INCLUDE={Path('hide.cmake').absolute()}",
        "cmake.define.GIT_EXECUTABLE=/bin/false",
        "build.targets=list_install_components",
        "install.components=none",
    ]
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ROOT]
    command += [f"--config-settings={setting}" for setting in settings]
    return subprocess.run([*command, *options], capture_output=True, text=True)


def advised(result, installer):
    assert result.returncode != 0 and result.stderr.count("CMake Error") == 1, result.stderr
    return set(re.search(f"{installer} install (.*)", result.stderr)[1].split())


def test_one_message_names_the_packages_of_every_missing_library():
    result = configure(".*")
    # These are the packages with which the test machine builds every feature.
    listed = (ROOT / "tests/scripts/packages.sh").read_text()
    build_packages = set(re.search(r"build_packages=\((.*?)\)", listed, re.DOTALL)[1].split())
    assert advised(result, "apt-get") == build_packages - {"g++", "cmake", "ninja-build"}
    assert {"isa-l-devel", "libcurl-devel", "liburing-devel"} <= advised(result, "dnf")
    assert {"isa-l", "openssl@3", "nlohmann-json"} <= advised(result, "brew")


def test_pythons_headers_and_a_library_that_cannot_be_downloaded_are_required():
    headers = Path("no-headers").absolute()
    headers.mkdir()
    result = configure("uring", f"--config-settings=cmake.define.Python_INCLUDE_DIR={headers}")
    assert advised(result, "apt-get") == {"python3-dev", "liburing-dev"}
    assert "=OFF" not in result.stderr


def test_no_feature_is_left_out_unless_that_is_asked_for():
    refused = configure("isal|crypto|curl")
    assert {"libisal-dev", "libssl-dev", "libcurl4-openssl-dev"} <= advised(refused, "apt-get")
    result = configure("isal|crypto|curl", *re.findall(r"--config-settings=\S+", refused.stderr))
    assert result.returncode == 0, result.stderr
