import ast
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
IMPLICIT_DEPENDENCIES = {"circlet.tune": "torch", "circlet.torch": "torch", "_zarr(": "zarr"}


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def list_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def find_missing_packages(code):
    packages = {package for text, package in IMPLICIT_DEPENDENCIES.items() if text in code}
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            packages.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            packages.add(node.module.partition(".")[0])
    return {package for package in packages if find_spec(package) is None}


def find_names(code, context):
    """Return the names that `code` reads (ast.Load) or binds (ast.Store)."""
    nodes = list(ast.walk(ast.parse(code)))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)}
    if context is ast.Store:
        names |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
        names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if list_code_blocks(page)], ids=get_page_id)
def test_page_examples_run(page, tmp_path, monkeypatch):
    """Skip each block that requires a missing package, or a name that only a skipped block defines."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    skipped_names = set()
    for code in list_code_blocks(page):
        required_names = find_names(code, ast.Load) - find_names(code, ast.Store) - namespace.keys()
        if find_missing_packages(code) or required_names & skipped_names:
            skipped_names |= find_names(code, ast.Store)
        else:
            exec(compile(code, page.name, "exec"), namespace)
    if not namespace:
        pytest.skip("every example requires a missing package")
    assert any(
        name == "circlet" or "circlet" in str(getattr(value, "__module__", "")) for name, value in namespace.items()
    )


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_page_links_resolve(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
