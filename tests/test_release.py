"""What a release promised to commands and programs."""

import json

import pytest
from runs import ROOT, trainer


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests" / "stored").glob("release-*.json")), ids=lambda path: path.stem
)
def test_a_releases_flags_stay(path):
    parser = trainer.build_parser()
    actions = {action.dest: action for action in parser._actions}
    for name, (*spelling, choices) in json.loads(path.read_text())["flags"].items():
        action = actions[name]
        assert [action.option_strings, parser.defaults[name], action.nargs] == spelling, name
        assert set(choices) <= set(action.choices or []), name
