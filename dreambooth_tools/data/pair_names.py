"""Pairs that lie in one folder, and are told by the endings of their names: a_start.png and a_end.png."""

import re
from argparse import ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path

from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import path_key
from dreambooth_tools.data.listing import images_in

BEFORE = ("before", "start", "input", "in", "source", "src", "original", "orig", "old")
CONTROL = ("control", "cond", "condition", "ref", "reference")  # on a base that cannot edit, these are by-products
AFTER = ("after", "end", "output", "out", "target", "tgt", "dst", "result", "edit", "edited", "new")


def endings_text(text: str) -> str:
    """The value of --pair_endings, without the marks that set an ending off."""
    before, _, after = (part.strip("-_. ").lower() for part in text.partition(","))
    if not re.fullmatch(r"\w+,\w*", f"{before},{after}") or before == after:
        raise ArgumentTypeError(f"expected the references' ending and the results', like start,end, not {text!r}")
    return f"{before},{after}"


def split_ending(image: Path, ending: str) -> tuple[str, int] | None:
    """The name before an ending, and the number after it. None if an image has no such ending."""
    if not ending:
        return image.stem, 1
    match = re.fullmatch(rf"(?i)(.+?)[-_. ]{ending}[-_]?(\d*)", image.stem)
    return (match[1], int(match[2] or 1)) if match else None


def names_of_pair(image: Path, args: Args) -> list[str]:
    """For a result, the further stems that its instruction's file may have."""
    before, _, after = (args.pair_endings or "").partition(",")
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


def unpaired(images: Sequence[Path], pairs: dict[Path, list[Path]]) -> list[Path]:
    paired = {path for result, references in pairs.items() for path in (result, *references)}
    return [path for path in images if path not in paired and not path.stem.lower().endswith("masklabel")]


def separate_references(files: Sequence[Path], args: Args) -> tuple[list[Path], dict[Path, list[Path]]]:
    """The files without the references among them, and each result's references."""
    pairs = match_pairs(images_in(files), args.pair_endings)
    alone = unpaired(images_in(files), pairs)
    if alone:
        problem = f"Under --pair_endings {args.pair_endings}, these belong to no pair: {format_first_few(alone)}"
        raise UserError(f"{problem}. Add the other half of each, or move them away.")
    references = {path for paths in pairs.values() for path in paths}
    return [*pairs, *(path for path in files if path not in references and path not in pairs)], pairs
