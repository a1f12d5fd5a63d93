"""Gives an unpacked Linux wheel private copies of the shared libraries that it needs.

python bundle_libraries.py UNPACKED_WHEEL CONDA_PREFIX

Each copy gets a name of its own. The dynamic loader keeps one library for each name, so our
libssl.so.3 would otherwise replace the one that Python's ssl module uses, or be replaced by it.

auditwheel can do this for the module, but it would put a Python script in place of the program,
which starts more slowly and fails after `pip install --user`. The module and the program each get
their own copies instead, because the way from one to the other differs between installations.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

# The program's last folder is its place in the unpacked wheel, where auditwheel looks.
PROGRAM_RPATH = (
    "$ORIGIN/../lib/dscheckpoint:$ORIGIN/../dscheckpoint:$ORIGIN/../data/lib/dscheckpoint"
)


def patchelf(*arguments):
    return subprocess.check_output(["patchelf", *arguments], text=True)


def private_name(name):
    return name.replace(".so", "-dscheckpoint.so", 1)


def bundle(binary, rpath, folder, prefix):
    """Copies all that `binary` needs from `prefix` into `folder`. Returns the libraries' names."""
    bundled = set()
    for name in patchelf("--print-needed", binary).split():
        original, copy = prefix / "lib" / name, folder / private_name(name)
        if not original.exists():
            continue  # a part of glibc, or else auditwheel refuses the wheel
        patchelf("--replace-needed", name, copy.name, binary)
        bundled.add(name)
        if not copy.exists():
            shutil.copy(original, copy)
            patchelf("--set-soname", copy.name, copy)
            bundled |= bundle(copy, "$ORIGIN", folder, prefix)
    patchelf("--force-rpath", "--set-rpath", rpath, binary)
    return bundled


def copy_licences(prefix, bundled, folder):
    """Copies the licence of each conda package that has a bundled library or headers."""
    for record in (prefix / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        files = [Path(file) for file in package["files"]]
        if any(file.name in bundled or file.parts[0] == "include" for file in files):
            texts = Path(package["extracted_package_dir"], "info", "licenses")
            shutil.copytree(texts, folder / package["name"])


def main(wheel, prefix):
    package = wheel / "dscheckpoint"
    (data,) = wheel.glob("*.data")
    program_libraries = data / "data" / "lib" / "dscheckpoint"
    bundled = set()
    for folder in (package, program_libraries):
        for library in folder.glob("lib*.so.*"):  # CMake's copies, under their usual names
            library.unlink()
        for binary in list(folder.glob("*.so")):
            bundled |= bundle(binary, "$ORIGIN", folder, prefix)
    bundled |= bundle(data / "scripts" / "dscheckpoint", PROGRAM_RPATH, program_libraries, prefix)
    (information,) = wheel.glob("*.dist-info")
    copy_licences(prefix, bundled, information / "licenses")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
