from html.parser import HTMLParser

import pytest

from tests.conftest import write_corpus
from tests.predictions import noisy
from toolkit import ToolkitError, evaluate

MARKUP = "\"'><script>alert(1)</script><img src=x>{{ 7 * 7 }}&amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("classes", [2, 15])
def test_the_page_stands_alone_and_text_stays_text(classes, tmp_path):
    rows = noisy(60, [f"{MARKUP} {at}" for at in range(classes)])
    rows = [row | {"text": MARKUP + " \ud83d", MARKUP: MARKUP} for row in rows]
    evaluate(rows, group_by=MARKUP, report=tmp_path / "out.html")
    page = Page(tmp_path / "out.html")
    assert page.tags.isdisjoint({"script", "img", "link", "iframe"})
    assert page.attributes.isdisjoint({"src", "href"})
    titles = {"Confusion matrix", "Precision and coverage", "Reliability", "The most confident mistakes"}
    assert {*titles, MARKUP + " \\ud83d"} <= set(page.texts)


def test_a_report_replaces_nothing_unasked(tmp_path):
    corpus, report = write_corpus(tmp_path / "in.jsonl", noisy(1)), tmp_path / "out.html"
    evaluate(corpus, report=report)
    for path, message in ((report, "--overwrite"), (corpus, "is the input"), (tmp_path / "a" / "b", "does not exist")):
        with pytest.raises(ToolkitError, match=message):
            evaluate(corpus, report=path)
    evaluate(corpus, report=report, overwrite=True)
    assert sorted(tmp_path.iterdir()) == [corpus, report]
