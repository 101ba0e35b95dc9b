"""Files that look like captions, and that no photo would get."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import path_key, read_text
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.data.captions import MAX_CAPTION_BYTES, caption_suffixes, sidecars_of
from dreambooth_tools.data.doubts import doubt
from dreambooth_tools.data.listing import images_in

PAPERS = r"(?i)read.?me|licen[cs]e|notes?\b|credits|sources?|attribution|urls|links|info|log\b|(sample.?)?prompts"


def holds_words(path: Path) -> bool:
    """Whether a file is short text, and not a program's settings or a row of numbers."""
    with suppress(UserError):
        text = read_text(path, MAX_CAPTION_BYTES).strip()
        return bool(re.search(r"[^\W\d]", text)) and not re.match(r'<|{\s*"|\[(?!trigger)', text)
    return False


def check_other_suffixes(others: Sequence[Path], uncaptioned: Collection[Path], args: Args) -> None:
    names = {path_key(name) for image in uncaptioned for name in (image, image.with_suffix(""))}
    unread = [path for path in others if path_key(path.with_suffix("")) in names and holds_words(path)]
    if unread:
        remedy = f"Add --caption_extension {unread[0].suffix}"
        doubt(args, "These look like captions, and would go unused", unread, remedy, "train without them")


def check_lost_captions(files: Sequence[Path], captions: dict[Path, str], args: Args) -> None:
    """A caption without its photo is of one that was deleted, unless a photo that has none may be that one."""
    texts = [path for path in files if path.suffix.lower() in caption_suffixes(args)]
    uncaptioned = [image for image, caption in captions.items() if not caption]
    check_other_suffixes(sorted(set(files) - set(texts) - captions.keys()), uncaptioned, args)

    pictures = [path for folder in {path.parent for path in texts} for path in images_in(list(folder.iterdir()))]
    owned = {path_key(path) for picture in pictures for path in sidecars_of(picture, args)}
    strays = [path for path in texts if path_key(path) not in owned]
    lost = [path for path in strays if not re.match(PAPERS, path.stem) and holds_words(path)]
    if lost and uncaptioned:
        problem = "Some photos have no caption, and these captions match no photo"
        doubt(args, problem, lost, "Name each like its photo, and put it beside that", "train without them")
    elif strays:
        note(f"left out: {counted(strays, 'text file')}, which no photo is named like", strays)
