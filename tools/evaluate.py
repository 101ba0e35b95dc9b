"""The command dreambooth-evaluate, run from a checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from dreambooth_tools.evaluate import cli, draw, evaluate, parse_args

__all__ = ["cli", "draw", "evaluate", "parse_args"]

if __name__ == "__main__":
    cli()
