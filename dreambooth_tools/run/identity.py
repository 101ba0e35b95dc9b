"""What makes a job that job: its base, its preset and the inventory of its photos. A checkpoint stores these."""

from pathlib import Path
from typing import Any, NamedTuple

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.notes import counted
from dreambooth_tools.basics.sequences import unique

Identity = dict[str, Any]  # as JSON. The earlier formats lack some keys, and have hashes in the inventory's place
IDENTITY_KEYS = ("base", "predicts", "preset", "inventory", "photos", "contents", "masks", "classes")
OTHER_PHOTOS = "other photos or captions"
OTHER_MASKS = "other masks"
OTHER_CLASS = "another class prompt or other class images"


class Difference(NamedTuple):
    text: str
    details: str = ""  # these may name the user's files


def names_among(entries: list[dict[str, Any]], what: str) -> list[str]:
    return [f"{counted(entries, 'photo')} {what}, such as {Path(entries[0]['name']).name}"] if entries else []


def inventory_differences(earlier: dict[str, Any], now: dict[str, Any], args: Args) -> list[Difference]:
    """A photo is known by its content, so it may be renamed or moved."""

    def values(entries: list[dict[str, Any]], *keys: str) -> list[list[Any]]:
        return [[entry[key] for key in keys] for entry in entries]

    shown_as = ("digest", "captions", "prompt", "repeats", "resolution", "references")
    before = {entry["digest"]: entry for entry in earlier["photos"]}
    after = {entry["digest"]: entry for entry in now["photos"]}
    shared = [(before[digest], after[digest]) for digest in after if digest in before]
    differences = []
    if values(earlier["photos"], *shown_as) != values(now["photos"], *shown_as):
        changed = [new for old, new in shared if values([old], *shown_as) != values([new], *shown_as)]
        details = names_among([after[digest] for digest in after if digest not in before], "added")
        details += names_among([before[digest] for digest in before if digest not in after], "gone")
        details += names_among(changed, "with another caption, reference, resolution or number of repeats")
        differences.append(Difference(OTHER_PHOTOS, "; ".join(details) or "another order"))
    if any(old["mask"] != new["mask"] for old, new in shared):
        differences.append(Difference(OTHER_MASKS))
    prompts = [unique(entry["class_prompt"] for entry in each["photos"]) for each in (earlier, now)]
    images = [values(each["class_images"], "digest", "captions") for each in (earlier, now)]
    keeps_class = args.output_preservation_weight or args.with_prior_preservation
    if images[0] != images[1] or (keeps_class and prompts[0] != prompts[1]):
        differences.append(Difference(OTHER_CLASS))
    return differences
