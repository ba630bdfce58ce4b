"""Options that take several names with commas between."""

import pytest

from toolkit import UsageError
from toolkit.cli.options import split_commas


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a, b ,,c,", ["a", "b", "c"]),
        ('"arts, culture",sports', ["arts, culture", "sports"]),
        ('sports, "arts, culture" , "say ""hi""" ', ["sports", "arts, culture", 'say "hi"']),
        ("5\" disk,it's", ['5" disk', "it's"]),
        ("a,\nb", ["a", "b"]),
        ("", []),
    ],
)
def test_quotes_work_as_in_csv(text, names):
    assert split_commas(text) == names


@pytest.mark.parametrize("text", ['"arts, culture,sports', '"best" of,rest'])
def test_quotes_that_enclose_no_whole_name_are_refused(text):
    with pytest.raises(UsageError, match="as in CSV"):
        split_commas(text)
