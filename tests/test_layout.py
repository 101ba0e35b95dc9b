"""The shape of the code: a short script, over small modules whose imports point one way."""

import ast
import graphlib
import re
import subprocess

import pytest
from runs import PYTHON, ROOT, SCRIPT, trainer

import dreambooth_tools

PACKAGE = ROOT / "dreambooth_tools"
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
BOTTOM_UP = ["status", "utils", "memory", "data", "models", "cache", "adapters", "sampling", "training", "reports"]
BOTTOM_UP += ["convert", "cli", "caption", "check", "lora", "publish", "generate", "compare", "evaluate", "ui"]


def imports_of(path):
    """The modules that a file imports anywhere, and the names that it takes from them as if those were modules."""
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def calls_in(name):
    (function,) = (node for node in ast.parse(SCRIPT.read_text()).body if getattr(node, "name", "") == name)
    return {ast.unparse(node.func) for node in ast.walk(function) if isinstance(node, ast.Call)}


def test_the_script_and_the_modules_are_short():
    assert len(SCRIPT.read_text().splitlines()) <= 1470
    assert [name for name, path in MODULES.items() if len(path.read_text().splitlines()) > 500] == []


def test_one_function_of_the_script_holds_the_step():
    step = {"accelerator.accumulate", "accelerator.backward", "nn.utils.clip_grad_norm_", "optimizer.step"}
    assert step <= calls_in("train_step")


def test_imports_point_one_way_and_never_at_the_script():
    graph = {name: set(imports_of(path)) for name, path in MODULES.items()}
    assert not [name for name, imported in graph.items() if SCRIPT.stem in imported]
    graphlib.TopologicalSorter(graph).prepare()  # it raises on a cycle
    for name, imported in graph.items():
        for other in imported & MODULES.keys():
            assert BOTTOM_UP.index(other.split(".")[1]) <= BOTTOM_UP.index(name.split(".")[1]), (name, other)


def test_the_architecture_page_names_every_package():
    page = (ROOT / "docs" / "changing-the-script.md").read_text()
    assert [name for name in BOTTOM_UP if name not in page] == []


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


def test_only_the_patches_touch_other_libraries_insides():
    own = {"_given", "_is_frozen", "_notes", "_parser", "_exit"}  # the options' own slots, and os._exit
    for path in {SCRIPT, *MODULES.values()} - {PACKAGE / "utils" / "patches.py"}:
        used = {node.attr for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)}
        assert not {name for name in used if name.startswith("_") and not name.endswith("__")} - own, path
        assert not [name for name in imports_of(path) if name.startswith("unittest")], path


def test_without_the_package_a_copy_says_in_one_line_how_to_install_it(tmp_path):
    (tmp_path / "my_trainer.py").write_bytes(SCRIPT.read_bytes())
    result = subprocess.run([*PYTHON, "-S", "-E", "my_trainer.py"], cwd=tmp_path, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "dreambooth_tools" in line and "pip install" in line


def test_the_version_is_the_changelogs_latest(capsys):
    with pytest.raises(SystemExit):
        trainer.parse_args(["--version"])
    assert capsys.readouterr().out.split()[-1] == dreambooth_tools.__version__
    assert (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1].startswith(dreambooth_tools.__version__)
