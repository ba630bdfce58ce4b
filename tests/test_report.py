from collections import Counter
from html.parser import HTMLParser

import pytest

from tests.conftest import write_corpus
from tests.predictions import noisy, row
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


@pytest.mark.parametrize("classes", [2, 40])
def test_the_page_stands_alone_and_text_stays_text(classes, tmp_path):
    rows = noisy(60, [f"{MARKUP} {at}" for at in range(classes)])
    rows = [fields | {"text": MARKUP + " \ud83d", MARKUP: MARKUP} for fields in rows]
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


def rows_of(pairs, names):
    return [row(gold, dict.fromkeys(names, 0.001) | {predicted: 0.9}) for gold, predicted in pairs]


def test_the_worst_classes_and_commonest_confusions_come_first_among_150_labels(tmp_path):
    names = [f"intent {at}" for at in range(150)]
    mistakes = {("intent 140", "intent 7"): 6, ("intent 90", "intent 3"): 3}
    mistakes |= {(names[at], names[at + 1]): 1 for at in range(20, 80, 2)}
    pairs = [(name, name) for name in names] * 2 + list(Counter(mistakes).elements())
    result = evaluate(rows_of(pairs, names), report=tmp_path / "out.html")

    _, classes, confusions, *_ = result.tables()
    assert [cells[0] for cells in classes.rows[:4]] == ["intent 140", "intent 7", "intent 90", "intent 3"]
    assert confusions.rows[:2] == [["intent 140", "intent 7", "6", "75.0%"], ["intent 90", "intent 3", "3", "60.0%"]]
    assert len(str(result).splitlines()) < 60 and "The other 135" in str(result)
    page = Page(tmp_path / "out.html")
    assert set(names) <= set(page.texts) and "details" in page.tags

    part = result.confusion.most_confused(3)
    assert (part.gold, part.counts) == (["intent 140", "intent 7"], [[2, 6, 0], [0, 2, 0]])


def test_a_report_of_many_labels_with_no_mistake(tmp_path):
    names = [f"intent {at}" for at in range(40)]
    evaluate(rows_of(zip(names, names, strict=True), names), report=tmp_path / "out.html")
    texts = Page(tmp_path / "out.html").texts
    assert "Commonest confusions" in texts and "Confusion matrix" not in texts
