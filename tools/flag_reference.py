"""Write the reference of flags from the trainer's parser, and that of other trainers' keys from their tables.

python tools/flag_reference.py
"""

import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import train_dreambooth_lora as trainer  # noqa: E402
from dreambooth_tools.convert import ai_toolkit, sd_scripts  # noqa: E402
from dreambooth_tools.convert.sd_scripts_keys import UNREAD  # noqa: E402
from dreambooth_tools.convert.translation import Table  # noqa: E402
from dreambooth_tools.utils.parser import Flag  # noqa: E402

HEAD = """# Flags

`python tools/flag_reference.py` writes this page from the script's parser. A switch `--x` is turned off by `--no_x`.
The last column says what [a resume](resuming.md) does if the flag has changed.
"""
OTHER_TRAINERS = ROOT / "docs" / "reference" / "other-trainers.md"
FLAGS = ROOT / "docs" / "reference" / "flags.md"
UNREAD_HEAD = ["| In | These are not read |", "| --- | --- |"]
TABLES = "`python tools/flag_reference.py` writes these tables from the code's.\n"
ON_RESUME = {
    "report": "Reported",
    "tolerate": "Reported; a finished run takes it",
    "rewrite": "Accepted; a finished run exports anew",
    "deliver": "Accepted; a finished run copies or uploads anew",
    "refuse": "Refused",
    "accept": "Accepted",
    "rescore": "Accepted; the best step is sought anew",
    "unrecorded": "Not recorded",
}


def meaning(flag: Flag) -> str:
    """A flag's help, its choices and its rules."""
    action: Any = flag.action
    sentences = [action.help.removesuffix(f" Default: {flag.default!r}.")]
    if action.choices:
        sentences.append(f"One of {', '.join(f'`{choice}`' for choice in action.choices)}.")
    if families := [family.__name__ for family in trainer.FAMILIES if flag.name in family.flags]:
        sentences.append(f"Only for {', '.join(families)}.")
    needs = f"--no_{flag.name} needs" if flag.default is True else "Needs"
    for words, names in {needs: flag.needs, "Not with": flag.excludes}.items():
        flags = [f"--{name}".replace(" or ", " or --") for name in names]
        sentences += [f"{words} {', '.join(flags)}."] if names else []
    sentences += [f"No effect {', or '.join(flag.idle)}."] if flag.idle else []
    return " ".join(sentences).replace("|", "\\|")


def reference() -> str:
    """The page."""
    parser, lines = trainer.build_parser(), [HEAD]
    for section in parser.sections:
        flags = [flag for flag in parser.flags.values() if flag.section == section]
        lines += [f"## {section}\n", "| Flag | Default | Meaning | On resume |", "| --- | --- | --- | --- |"]
        for flag in flags:
            default = "" if flag.default in (None, "") else f"`{flag.default}`"
            lines.append(f"| `--{flag.name}` | {default} | {meaning(flag)} | {ON_RESUME[flag.resume]} |")
        lines.append("")
    return "\n".join(lines)


def spelt(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def grouped(table: dict[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key, value in table.items():
        groups.setdefault(value, []).append(key)
    return groups


def unread_rows() -> list[str]:
    rows = [f"| {where} | {spelt(keys)} |" for where, keys in UNREAD.items()]
    return ["Some keys are not read in every job, and then do nothing here either.", "", *UNREAD_HEAD, *rows, ""]


def rows_of(table: Table) -> list[str]:
    same = [key for key, flag in table.renamed.items() if key == flag]
    renamed = grouped({key: flag for key, flag in table.renamed.items() if key != flag})
    rows = [(same, "The same")] if same else []
    rows += [(keys, f"`--{flag}`") for flag, keys in renamed.items()]
    rows += [(rule.keys, rule.meaning) for rule in table.rules]
    rows += [(keys, f"Differs: {words}") for words, keys in grouped(table.different).items()]
    rows += [(keys, f"**Stops, unless accepted:** {words}") for words, keys in grouped(table.refused).items()]
    lines = [f"### {table.trainer}", "", "| There | Here, with the default there |", "| --- | --- |"]
    lines += [f"| {spelt(keys)} | {words} |" for keys, words in rows]
    return [*lines, "", f"<details><summary>Not needed here</summary>\n\n{spelt(table.needless)}\n\n</details>", ""]


def page_of_other_trainers() -> str:
    """The page as it is, with its tables written anew."""
    text, heading, _ = OTHER_TRAINERS.read_text(encoding="utf-8").partition(TABLES)
    return "\n".join([text + heading, *rows_of(sd_scripts.TABLE), *unread_rows(), *rows_of(ai_toolkit.TABLE)])


if __name__ == "__main__":
    OTHER_TRAINERS.write_text(page_of_other_trainers(), encoding="utf-8")
    FLAGS.write_text(reference(), encoding="utf-8")
