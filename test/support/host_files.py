"""Image layers made of this machine's own programs, since no test can reach a registry."""

import re
import shutil
import subprocess
from pathlib import Path, PurePosixPath

from test.support.registry import layer


def programs_layer(*names, extensions=()):
    """The programs, in /bin, with the libraries that they and their `extensions` load."""
    paths = {name: shutil.which(name) for name in names}
    assert all(paths.values()), f"install {names}"
    listing = subprocess.check_output(["ldd", *paths.values(), *extensions], text=True)
    libraries = set(re.findall(r"(/\S+) \(0x", listing))
    # glibc loads this one only when a thread exits, so ldd does not list it.
    libc = next(library for library in libraries if "/libc.so" in library)
    libraries.add(libc.replace("libc.so.6", "libgcc_s.so.1"))
    files = {f"bin/{Path(name).name}": Path(path).read_bytes() for name, path in paths.items()}
    files |= {library.lstrip("/"): Path(library).read_bytes() for library in sorted(libraries)}
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents[:-1]}
    return layer(files, sorted(folders))
