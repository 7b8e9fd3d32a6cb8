import sys

from docgen import FOLDER, PAGES, render
from docgen.markdown import Undescribed

try:
    for name in PAGES:
        (FOLDER / name).write_text(render(name))
except Undescribed as error:
    sys.exit(str(error))
