"""The docs point only at things that exist: pages, headings, images, and the repository's files."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE_FOLDERS = ("benchmarks", "device", "docs", "edgespec", "protos", "schedulers", "server", "sim", "tests")
PAGES = [ROOT / "README.md", *sorted(page for folder in SOURCE_FOLDERS for page in (ROOT / folder).rglob("*.md"))]
PACKAGES = [path.parent.name for path in (ROOT / "edgespec").glob("*/__init__.py")]

CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`[^`]+`")
LINK = re.compile(r"""(?:\]\(|<img src=")([^)"]+)""")
HEADING = re.compile(r"^#+ (.+)", re.MULTILINE)
# A path that starts with one of the repository's folders, or with a subpackage of edgespec.
PATH = re.compile(rf"(?<![\w/.-])(?:{'|'.join([*SOURCE_FOLDERS, *PACKAGES])})/[\w/.*-]*")
MODULE_COMMAND = re.compile(r"python -m ((?:benchmarks|tests)[\w.]*)")
# These look like the repository's paths, but are made by the reader or belong to a model's repository.
FOREIGN_PATHS = {"models/OWNER/REPO/", "models/OWNER/REPO/TAG.export", "wisv/head.json"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in HEADING.findall(prose(page))}


def relative_links(page):
    """Yields the text of each link within the repository, with the file and the anchor that it points at."""
    for link in LINK.findall(CODE_SPAN.sub("", prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            yield link, target, anchor


def broken_links(page):
    return [
        link
        for link, target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def missing_paths(page):
    """A path in code may start at the repository's root, at the package `edgespec`, or at the page's own folder."""
    code = "\n".join([*CODE_BLOCK.findall(page.read_text()), *CODE_SPAN.findall(prose(page))])
    paths = {path.rstrip(".") for path in PATH.findall(code)} - FOREIGN_PATHS
    bases = (ROOT, ROOT / "edgespec", page.parent)
    return sorted(path for path in paths if not any(any(base.glob(path)) for base in bases))


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


@each_page
def test_every_repository_path_exists(page):
    assert missing_paths(page) == []


def test_every_module_that_a_command_runs_exists():
    modules = {module for page in PAGES for module in MODULE_COMMAND.findall(page.read_text())}
    assert modules
    for module in modules:
        path = ROOT.joinpath(*module.split("."))
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


def test_the_kernel_page_names_only_files_of_the_kernel():
    named = set(re.findall(r"`(\w+\.[ch])`", (ROOT / "docs/reference/kernel.md").read_text()))
    assert named
    assert named <= {path.name for path in (ROOT / "edgespec/models/llamacpp/kernel").iterdir()}


def test_the_readme_links_to_every_page_under_docs():
    linked = {target for _, target, _ in relative_links(ROOT / "README.md")}
    assert set((ROOT / "docs").rglob("*.md")) <= linked


def test_the_checks_find_planted_mistakes(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `[key]`, and more\n"
        "[fine](#a-key-and-more) [fine](page.md) [no page](gone.md) [no heading](page.md#gone) `edgespec/core/`\n"
        '<img src="gone.png"> `verifier/gone.py`\n'
        "```\npython benchmarks/gone.py\n```\n"
    )
    assert broken_links(page) == ["gone.md", "page.md#gone", "gone.png"]
    assert missing_paths(page) == ["benchmarks/gone.py", "verifier/gone.py"]
