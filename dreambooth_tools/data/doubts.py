"""What to do where the photos can be read in two ways."""

from collections.abc import Sequence

from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import follows_earlier_rules
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import note
from dreambooth_tools.options.parser import Parser

KEEP_FLAG = "--keep_doubtful_pictures"


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add(KEEP_FLAG, bool, False, "Train on pictures that look like samples or by-products, or that would be refused.")


def keeps_doubtful(args: Args) -> bool:
    return args.keep_doubtful_pictures or follows_earlier_rules(args)


def doubt(args: Args, problem: str, names: Sequence[object], remedy: str, otherwise: str) -> None:
    """Stop, with both ways on. If the user has chosen the second, which `otherwise` describes, note that."""
    if not keeps_doubtful(args):
        raise UserError(f"{problem}: {format_first_few(names)}. {remedy}, or add {KEEP_FLAG} to {otherwise}.")
    note(f"chosen: to {otherwise}. {problem}", names)
