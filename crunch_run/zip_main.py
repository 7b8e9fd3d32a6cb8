"""The zipapp's `__main__.py`."""

import sys
import zipimport


class Importer(zipimport.zipimporter):
    def get_filename(self, fullname: str) -> str:
        """The standard one compiles a module to learn its name, and then again to run it."""
        ending = "/__init__.py" if self.is_package(fullname) else ".py"
        return f"{self.archive}/{self.prefix}{fullname.rpartition('.')[2]}{ending}"


if __name__ == "__main__":
    sys.path_hooks.insert(0, Importer)
    from crunch_run.cli import main

    sys.exit(main())
