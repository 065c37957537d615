"""What the manual points to exists."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
ARCHITECTURE = ROOT / "docs/architecture.md"
PACKAGES = [ROOT / "gateway/moe_gateway", ROOT / "engine/moe_engine"]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub("`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_and_anchor_leads_somewhere():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {path for path, _ in links(readme)} - {readme} == set()


def test_the_benchmarks_and_scripts_that_it_names_exist():
    text = "".join(page.read_text() for page in PAGES)
    modules = set(re.findall(r"-m (benchmarks[.\w]+)", text))
    scripts = set(re.findall(r"(?<![\w/])(?:tests|benchmarks)/[\w/-]+\.\w+", text))
    assert modules and [name for name in modules if not find_spec(name)] == []
    assert scripts and [name for name in scripts if not (ROOT / name).exists()] == []


def test_the_architecture_page_lists_every_folder():
    folders = {path.parent.name for package in PACKAGES for path in package.glob("*/__init__.py")}
    assert set(re.findall(r"(?m)^\| `(\w+)/` \|", prose(ARCHITECTURE))) == folders


def test_the_paths_on_the_architecture_page_exist():
    paths = re.findall(r"`([\w.]+/[\w./]*|\w+\.pyi?)`", prose(ARCHITECTURE))
    roots = [ROOT, *PACKAGES]
    missing = [path for path in paths if not any((root / path).exists() for root in roots)]
    assert paths and missing == []


def test_the_classes_and_methods_on_the_architecture_page_exist():
    defined = set()
    for package in PACKAGES:
        for path in package.rglob("*.py"):
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    methods = [each for each in node.body if hasattr(each, "name")]
                    defined |= {node.name, *(f"{node.name}.{each.name}" for each in methods)}
    cited = set(re.findall(r"`([A-Z][a-z]\w*(?:\.\w+)?)`", prose(ARCHITECTURE)))
    assert cited and cited - defined == set()
