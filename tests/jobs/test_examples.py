"""How the examples read users' files, and that the code in the docs runs."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from support import PROGRAMS, ROOT, close, is_emulated, launch, program_environment

sys.path.insert(0, str(ROOT / "examples"))
import click_log
import language_model
import wide_and_deep

ROWS = [["1", "3", "", "a1", ""], ["0", "-1", "2.5", "", "b2"], ["0", "", "7", "a1", "b2"]]
HEADER = ["label", "I1", "I2", "C1", "C2"]


def write(tmp_path, rows, separator="\t", newline="\n", encoding="utf-8"):
    path = tmp_path / "log.txt"
    path.write_bytes((newline.join(separator.join(row) for row in rows) + newline).encode(encoding))
    return path


@pytest.mark.parametrize("header", [[], [HEADER]])
@pytest.mark.parametrize("separator", ["\t", ",", ";", ", "])
@pytest.mark.parametrize(
    ("newline", "encoding"),
    [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16"), ("\n\n", "utf-8")],
)
def test_click_logs_read_the_same_in_any_spelling(tmp_path, header, separator, newline, encoding):
    log = click_log.read_log(write(tmp_path, header + ROWS, separator, newline, encoding), 2)
    close([log.labels, log.numbers], [np.array([1, 0, 0]), np.array([[3, 0], [-1, 2.5], [0, 7]])])
    assert (
        log.categories.tolist() == click_log.read_log(write(tmp_path, ROWS), 2).categories.tolist()
    )
    assert log.categories[0, 0] == log.categories[2, 0] != log.categories[1, 0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["1", "2"], "2 fields"),
        (["2", "1", "1", "a", "b"], "label '2'"),
        (["1", "x", "1", "a", "b"], "field 2, 'x'"),
        (HEADER, "label 'label'"),
    ],
)
def test_a_broken_row_is_named_by_its_line(tmp_path, row, cause):
    with pytest.raises(click_log.LogError, match=f"line 6: .*{cause}"):
        click_log.read_log(write(tmp_path, [HEADER, *ROWS, [], row]), 2)


def test_trailing_separators_and_stray_quotes(tmp_path):
    assert click_log.read_log(
        write(tmp_path, [[*row, ""] for row in ROWS]), 2
    ).categories.shape == (3, 2)
    with pytest.raises(click_log.LogError, match="line 4: unexpected end"):
        click_log.read_log(write(tmp_path, [["1", "2", "3", "a", '"b'], *ROWS]), 2)


def test_a_broken_first_row_is_no_header(tmp_path):
    with pytest.raises(click_log.LogError, match="line 1: the label 'l'"):
        click_log.read_log(write(tmp_path, [["l", "3", "", "a", "b"], *ROWS]), 2)


def test_auc_counts_pairs():
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(0, 2, 50), rng.integers(0, 6, 50)
    pairs = np.sign(scores[labels == 1, None] - scores[labels == 0])
    assert wide_and_deep.auc(labels, scores) == pytest.approx((pairs.mean() + 1) / 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_texts_read_the_same_in_any_encoding(tmp_path, encoding):
    text = "\n\n".join(f"Caf\xe9 number {i % 50} of {i}, again." for i in range(300))
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    corpus = language_model.make_corpus(language_model.read_text(tmp_path / "text"))
    close(corpus.train, language_model.make_corpus(text).train)
    with pytest.raises(ValueError, match="at least 1000"):
        language_model.make_corpus("Too short.")


README, PAGES = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))


def blocks_of(page):
    """A page's Python blocks are one program. A text block right after one is what it prints."""
    return re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", page.read_text(), re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def program_of(page, folder):
    code = "\n".join(code for code, _ in blocks_of(page))
    ranks = 2 if "init()" in code else 1
    (own := folder / f"{page.stem}.{ranks}").mkdir()
    (script := own / "train.py").write_text(code)
    return ranks, script


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By page: its ranks' exit statuses, and what they have printed."""
    folder = tmp_path_factory.mktemp("pages")
    for page in filter(blocks_of, PAGES):
        program_of(page, folder)
    command = [sys.executable, *["-m", "emulator"] * is_emulated(), PROGRAMS / "pages.py", folder]
    statuses = json.loads(subprocess.check_output(command, env=program_environment(), timeout=280))
    return {
        path.stem: (statuses[path.stem], (path / "out").read_text()) for path in folder.iterdir()
    }


@pytest.mark.xdist_group("pages")
@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda p: p.name)
def test_the_docs_run_and_their_links_lead_somewhere(page, tmp_path, request):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors_of(path)), (target, anchor)
    if page == README:
        printed = launch(*program_of(page, tmp_path)).stdout
    elif blocks_of(page):
        statuses, printed = request.getfixturevalue("outcomes")[page.stem]
        assert not any(statuses), printed[-6000:]
    for _, shown in blocks_of(page):
        assert shown in printed


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README.read_text()] == []


def test_the_operator_table_is_what_the_rules_give():
    script = [sys.executable, ROOT / "scripts" / "operator_table.py"]
    printed = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    assert printed == (ROOT / "docs" / "operators.md").read_text()
