"""Write the script with the package dreambooth_tools packed in at its end, so that it runs when copied alone.

python tools/single_file.py dist/train_dreambooth_lora.py
"""

import base64
import io
import re
import sys
import textwrap
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IMPORT_GUARD = re.compile(r"^try:\n    import dreambooth_tools.*?\n\n", re.MULTILINE | re.DOTALL)
UNPACKING = """\
import base64
import tempfile

# The lines that begin with #| at the end of this file are the package dreambooth_tools, as a zip archive in base64.
# Each process imports it from a temporary copy of its own.
library_folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
library_archive = Path(library_folder.name, "dreambooth_tools.zip")
library_lines = [line for line in Path(__file__).read_bytes().splitlines() if line.startswith(b"#|")]
library_archive.write_bytes(base64.b64decode(b"".join(line[2:] for line in library_lines)))
sys.path.insert(0, str(library_archive))

"""


def zipped_package() -> bytes:
    """The package's sources. The archive holds no dates, so that the same sources give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(ROOT.glob("dreambooth_tools/**/*.py")):
            entry = zipfile.ZipInfo(path.relative_to(ROOT).as_posix())
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def single_file() -> str:
    script = (ROOT / "train_dreambooth_lora.py").read_text(encoding="utf-8")
    before, after = IMPORT_GUARD.split(script)
    lines = textwrap.wrap(base64.b64encode(zipped_package()).decode(), 116)
    return before + UNPACKING + after + "\n" + "".join(f"#|{line}\n" for line in lines)


if __name__ == "__main__":
    output = Path(sys.argv[1])
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(single_file(), encoding="utf-8")
