"""Packs a cross build for Windows as a wheel. Run it in the repository root.

python pack_windows_wheel.py BUILD_FOLDER LIBRARY_ROOT OUTPUT_FOLDER

pip cannot do this, because it builds only for the Python that runs it.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core.build import prepare_metadata_for_build_wheel

WHEEL_FILE = """\
Wheel-Version: 1.0
Generator: pack_windows_wheel.py
Root-Is-Purelib: false
Tag: cp312-abi3-win_amd64
"""


def copy_stripped(binary, folder):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["x86_64-w64-mingw32-strip", binary, "-o", folder / binary.name], check=True)


def pack(build, libraries, output, tree):
    information = tree / prepare_metadata_for_build_wheel(str(tree))
    (information / "WHEEL").write_text(WHEEL_FILE)
    shutil.copytree(libraries / "licenses", information / "licenses", dirs_exist_ok=True)

    package = tree / "dscheckpoint"
    shutil.copytree(
        "lib/python/dscheckpoint", package, ignore=shutil.ignore_patterns("__pycache__")
    )
    copy_stripped(build / "python/dscheckpoint/_native.pyd", package)
    copy_stripped(build / "dscheckpoint.exe", information.with_suffix(".data") / "scripts")
    for library in libraries.glob("bin/*.dll"):
        shutil.copy(library, package)

    output.mkdir(parents=True, exist_ok=True)
    subprocess.run([sys.executable, "-m", "wheel", "pack", tree, "-d", output], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        pack(*map(Path, sys.argv[1:]), Path(temporary))
