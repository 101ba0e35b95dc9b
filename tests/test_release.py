"""What a release promised to programs: its names, their arguments, and its flags."""

import inspect
import json

import pytest
from runs import ROOT, trainer


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default).split(" at 0x")[0]]
        for each in parameters
    ]


def interface(script):
    """What the script offers. The stored files are this, for each release, and are never written again."""
    source, names = inspect.getsource(script), {}
    for name, value in vars(script).items():
        is_own = getattr(value, "__module__", None) == script.__name__
        if name.startswith("_") or not (
            is_own or f"\n{name} =" in source or f"\n{name}: " in source or name in ("KIB", "MIB", "GIB")
        ):
            continue
        is_function = is_own and callable(value) and not (inspect.isclass(value) and issubclass(value, Exception))
        names[name] = arguments(value) if is_function else None
        for member in vars(value) if is_own and inspect.isclass(value) else []:
            if not member.startswith("_") or member == "__call__":
                is_method = inspect.isroutine(getattr(value, member))
                names[f"{name}.{member}"] = arguments(getattr(value, member)) if is_method else None
    parser = script.build_parser()
    flags = {
        action.dest: [action.option_strings, parser.defaults[action.dest], action.nargs, action.choices or []]
        for action in parser._actions
        if action.dest != "help"
    }
    return {"names": names, "flags": flags}


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests" / "stored").glob("release-*.json")), ids=lambda path: path.stem
)
def test_a_releases_names_signatures_and_flags_stay(path):
    released, now = json.loads(path.read_text()), interface(trainer)
    assert released["names"].keys() - now["names"].keys() == set()
    for name, old in released["names"].items():
        if old is not None:
            kept, added = now["names"][name][: len(old)], now["names"][name][len(old) :]
            assert kept == old, name
            assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name
    for name, (*spelling, choices) in released["flags"].items():
        assert now["flags"][name][:3] == spelling and set(choices) <= set(now["flags"][name][3]), name
