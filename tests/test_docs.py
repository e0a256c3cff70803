import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize(
    "name", sorted(name for name, text in PAGES.items() if "```python" in text)
)
def test_every_code_block_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", PAGES[name], flags=re.DOTALL):
        exec(block, namespace)
    plt.close("all")
    assert "gc" in namespace


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_and_source_paths_exist(name):
    folder = ROOT if name == "README.md" else ROOT / "docs"
    links = [folder / link for link in re.findall(r"\]\((?!http|#)([^)#]+)", PAGES[name])]
    sources = [
        ROOT / "gpcalib" / path
        for path in re.findall(r"`(?!scripts|tests)([a-z]+/\w+\.py)`", PAGES[name])
    ]
    assert [path for path in links + sources if not path.exists()] == []


def test_links_to_headings_exist():
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", text, flags=re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-") for words in headings}

    broken = [
        (name, page, anchor)
        for name, text in PAGES.items()
        for page, anchor in re.findall(r"\]\((?:docs/)?(\w+\.md|)#([^)]+)\)", text)
        if anchor not in anchors(PAGES[page or name])
    ]
    assert broken == []


def test_the_reference_is_current():
    assert runpy.run_path(ROOT / "scripts/build_reference.py")["page"]() == PAGES["reference.md"]
