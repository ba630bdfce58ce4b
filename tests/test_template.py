import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit import ToolkitError
from toolkit.task.template import Field, Slot, Soft, escape, parse


def test_every_kind_of_part():
    assert parse("{{{ a | trim_end|lower_first }}}{sep}{soft}{soft:It was} {label}.") == (
        *("{", Field("a", ("trim_end", "lower_first")), "}"),
        *(Slot.SEP, Soft(None), Soft("It was"), " ", Slot.LABEL, "."),
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("It {text", "character 4.*no partner"),
        ("{text} }", "character 8.*no partner"),
        ("a {}", "character 3.*empty"),
        ("{text|trimend}", "Did you mean 'trim_end'"),
        ("{label|lower}", "no filters"),
    ],
)
def test_errors_give_the_position(template, message):
    with pytest.raises(ToolkitError, match=message):
        parse(template)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("trim_end", "Really?! ", "Really"),
        ("trim_end", 'He said "no".', 'He said "no"'),
        ("trim_end", "up 5%", "up 5%"),
        ("trim_end", "好。", "好"),
        ("lower_first", "The UN", "the UN"),
        ("lower_first", "", ""),
    ],
)
def test_filters(name, text, expected):
    assert Field("x", (name,)).apply(text) == expected


@given(st.text(min_size=1))
def test_escaped_text_parses_to_itself(text):
    assert parse(escape(text)) == (text,)


@given(st.text("{}|: labelsoft", max_size=20))
def test_a_template_parses_or_gives_a_position(template):
    try:
        assert bool(parse(template)) == bool(template)
    except ToolkitError as error:
        assert "at character" in str(error)
