"""Pairs that are told by their names: a_start.png and a_end.png, or before/a.png and after/a.png."""

import re
from collections.abc import Sequence
from pathlib import Path

from dreambooth_tools.data.listing import doubt, not_included, patterns_for
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.utils.console import format_first_few
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import path_key

BEFORE = ("before", "start", "input", "in", "source", "src", "original", "orig", "old")
CONTROL = ("control", "cond", "condition", "ref", "reference")  # on a base that cannot edit, these are by-products
AFTER = ("after", "end", "output", "out", "target", "tgt", "dst", "result", "edit", "edited", "new")
TO_EDIT = "To learn an edit, give the pictures from before it to --reference_dir"


def split_ending(image: Path, ending: str) -> tuple[str, int] | None:
    """The name before an ending, and the number after it. None if an image has no such ending."""
    if not ending:
        return image.stem, 1
    match = re.fullmatch(rf"(?i)(.+?)[-_. ]{ending}[-_]?(\d*)", image.stem)
    return (match[1], int(match[2] or 1)) if match else None


def names_of_pair(image: Path, options: DataOptions) -> list[str]:
    """For a result, the further stems that its instruction's file may have."""
    before, _, after = (options.pair_endings or "").partition(",")
    found = split_ending(image, after) if before else None
    return [found[0], f"{found[0]}_{before}"] if found else []


def match_pairs(images: Sequence[Path], endings: str) -> dict[Path, list[Path]]:
    """Each result that has references, with those in their order. The results are in the order of the pairs' names."""
    before, after = endings.split(",")
    references: dict[str, dict[Path, int]] = {}
    results = {}
    for image in images:
        as_reference = split_ending(image, before)
        as_result = split_ending(image, after)
        if as_reference:
            references.setdefault(path_key(image.with_name(as_reference[0])), {})[image] = as_reference[1]
        elif as_result:
            results[image] = image.with_name(as_result[0])
    pairs = {}
    for image in sorted(results, key=lambda image: (*image.parent.parts, results[image].name + image.suffix)):
        numbers = references.get(path_key(results[image]))
        if numbers:
            pairs[image] = sorted(numbers, key=numbers.__getitem__)
    return pairs


def are_mostly_pairs(images: Sequence[Path], endings: str) -> bool:
    paired = {path for result, references in match_pairs(images, endings).items() for path in (result, *references)}
    alone = [path for path in images if path not in paired and not path.stem.lower().endswith("masklabel")]
    return len(alone) < 0.25 * len(images)


def in_order_of_pairs(photos: list[Path], pairs: dict[Path, list[Path]], endings: str) -> list[Path]:
    alone = [path for path in photos if path not in pairs]
    if alone:
        problem = f"Under --pair_endings {endings}, these belong to no pair: {format_first_few(alone)}"
        raise UserError(f"{problem}. Add the other half of each, or add --exclude {patterns_for(alone)} for them.")
    return list(filter(set(photos).__contains__, pairs))


def check_twins(texts: dict[Path, str], folder: Path, options: DataOptions) -> None:
    """Stop where the pictures come in twos that differ by one word, whichever it is, and only one has a caption."""
    groups: dict[tuple[str, ...], dict[str, Path]] = {}  # by all the words of a name but one, and then by that one
    for path in texts:
        words = re.findall(r"\d+|[^\W\d_]+", path.relative_to(folder).with_suffix("").as_posix().casefold())
        groups.setdefault(tuple(words), {})[""] = path
        for index, word in enumerate(words):
            groups.setdefault((*words[:index], *words[index + 1 :]), {})[word] = path
    twins: dict[tuple[str, str], list[Path]] = {}  # the uncaptioned ones, by their word and their twins' word
    for group in groups.values():
        captioned = [word for word, path in group.items() if texts[path]]
        for word in group.keys() - captioned if len(captioned) == 1 else ():
            twins.setdefault((word, captioned[0]), []).append(group[word])
    for (before, after), paths in sorted(twins.items(), key=lambda item: (-len(item[1]), item[0]))[:1]:
        is_most = len(paths) > 1 and len(paths) >= 0.75 * sum(map(bool, texts.values()))
        if is_most and not_included(paths, folder, options):
            are_endings = before and are_mostly_pairs(list(texts), f"{before},{after}")
            remedy = TO_EDIT + (f", or add --pair_endings {before},{after}" if are_endings else "")
            problem = "These look like halves of pairs, since each has a twin with a caption"
            doubt(options, problem, not_included(paths, folder, options), remedy, "train on all as plain photos")


def check_suggested_pairs(images: list[Path], can_edit: bool, options: DataOptions) -> None:
    """Stop where the names of the files or of their folders are the usual ones of pairs."""
    befores = (*BEFORE, *CONTROL) if can_edit else BEFORE
    afters = (*AFTER, "", "image") if can_edit else AFTER
    as_endings = []  # before/a.png as a_before.png
    for image in map(Path.absolute, images):
        as_endings.append(image.parent.with_name(f"{image.stem}_{image.parent.name.rstrip('s')}{image.suffix}"))
    for paths in (images, as_endings):
        words = " ".join(path.stem.lower() for path in paths)
        originals = dict(zip(paths, images, strict=True))
        for endings in (f"{one},{other}" for one in befores if one in words for other in afters if other in words):
            if are_mostly_pairs(paths, endings):
                halves = [originals[path] for own in match_pairs(paths, endings).values() for path in own]
                remedy = TO_EDIT + (f", or add --pair_endings {endings}" if paths is images else "")
                doubt(options, "These are named like pairs", halves, remedy, "train on all as plain photos")
                return
