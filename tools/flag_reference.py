"""Write docs/flags.md from the trainer's parser.

python tools/flag_reference.py
"""

import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import train_dreambooth_lora as trainer  # noqa: E402
from dreambooth_tools.options.parser import Flag  # noqa: E402

HEAD = """# Flags

`python tools/flag_reference.py` writes this page from the script's parser. A switch `--x` is turned off by `--no_x`.
The last column says what [a resume](reliability.md#resuming) does if the flag has changed.
"""
ON_RESUME = {
    "report": "Reported",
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
        spelt = [f"--{name}".replace(" or ", " or --") for name in names]
        sentences += [f"{words} {', '.join(spelt)}."] if names else []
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


if __name__ == "__main__":
    (ROOT / "docs" / "flags.md").write_text(reference(), encoding="utf-8")
