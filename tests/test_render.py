import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from toolkit import ToolkitError
from toolkit.task.render import Renderer, truncate_longest_first
from toolkit.task.template import field_names, parse, word_ids
from toolkit_export.cache import cached_export


class Kit:
    def __init__(self, folder):
        self.export, self.original = cached_export(folder), transformers.AutoTokenizer.from_pretrained(folder)
        self.mask = self.original.mask_token

    def renderer(self, template, limit=250):
        return Renderer(
            [parse(template)],
            field_names([parse(template)]),
            self.export.tokenizer,
            self.export.manifest.special_tokens,
            limit,
        )

    def ids(self, template, *values, limit=250):
        return self.renderer(template, limit).render([values]).sequences.input_ids.flat().tolist()

    def plain(self, text):
        return self.original.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta", "albert"])
def kit(request, checkpoint):
    return Kit(checkpoint(request.param))


@pytest.mark.parametrize("template", ["{text} It was {label}.", '{label}: "{text}"', "({text}). It was ({label})!"])
@given(text=st.text("ab .!?é\n'{}0", max_size=20))
def test_a_prompt_is_tokenised_as_one_string_would_be(kit, template, text):
    expected = kit.original.encode(template.replace("{label}", kit.mask).replace("{text}", text))
    rendered = kit.renderer(template).render([(text,)])
    assert rendered.sequences.input_ids.flat().tolist() == expected
    assert expected[rendered.sequences.output_positions[0, 0]] == kit.original.mask_token_id


def test_truncation_keeps_the_template_the_mask_and_the_closing_token(kit):
    rendered = kit.renderer("Category: {text} It was {label}.", 128).render([("slow " * 2000 + "end",), ("ok",)])
    ids = rendered.sequences.input_ids.take(np.array([0])).flat().tolist()
    whole = kit.original.encode(f"Category: {'slow ' * 2000}It was {kit.mask}.")
    output_head = len(kit.plain(f"slow It was {kit.mask}.")) - len(kit.plain("slow")) + 1
    assert ids == whole[: 128 - output_head] + whole[-output_head:]
    assert ids[rendered.sequences.output_positions[0, 0]] == kit.original.mask_token_id
    assert rendered.shortened.tolist() == [True, False]
    short = rendered.sequences.input_ids.take(np.array([1])).flat().tolist()
    assert short == kit.original.encode(f"Category: ok It was {kit.mask}.")


@pytest.mark.parametrize("premise", ["slow " * 2000, " " * 5000 + "slow " * 200])
def test_a_long_premise_leaves_the_hypothesis_whole(kit, premise):
    expected = kit.original(premise, "This is about shipping.", truncation="only_first", max_length=128)
    sequences = kit.renderer("{text}{sep}This is about shipping.", 128).render([(premise,)]).sequences
    assert sequences.input_ids.flat().tolist() == expected["input_ids"]
    assert sequences.segment_start[0] == expected.get("token_type_ids", [0] * 128).count(0)


def test_a_huge_word_is_not_tokenised_whole(checkpoint, monkeypatch):
    monkeypatch.setattr("toolkit.task.render._MOST_CHARACTERS", 2000)
    kit = Kit(checkpoint("bert"))
    text = f"good {'a' * 5000} bad{' ' * 5000}slow"
    assert len(kit.renderer("{text} {label}", 20)._cut_roughly(text, keep_end=False)) < 2000
    assert kit.ids("{text} {label}", text, limit=20) == kit.original.encode(f"{text} {kit.mask}")


def test_the_longest_field_shrinks_first(kit):
    ids = kit.ids("{a} okay {b} {label}", "good " * 99 + "good", "bad bad bad", limit=20)
    assert ids == kit.original.encode(f"{'good ' * 13}okay bad bad bad {kit.mask}")


@given(st.lists(st.integers(0, 30), min_size=1, max_size=4), st.integers(0, 60))
def test_sharing_out_equals_removing_one_token_at_a_time(lengths, room):
    kept = truncate_longest_first(np.array([lengths]), np.array([room]))[0]
    while sum(lengths) > room:
        lengths[int(np.argmax(lengths))] -= 1
    assert sorted(kept) == sorted(lengths)


def test_special_tokens_in_the_text_are_ordinary_characters(kit):
    ids = kit.ids("{text} It was {label}.", "Type [MASK] or <mask> here, was <s>$9</s> [SEP] [CLS][PAD] <pad>")
    special = [token for token in ids if token in kit.original.all_special_ids]
    assert special == [kit.original.cls_token_id, kit.original.mask_token_id, kit.original.sep_token_id]


def test_braces_in_the_text_are_inserted_once(kit):
    text = "body {color: red} {text} {0} }"
    assert kit.ids("{text} {label}", text) == kit.original.encode(f"{text} {kit.mask}")


def test_a_template_that_cannot_fit_is_refused(kit):
    with pytest.raises(ToolkitError, match="no room for text within 6 tokens"):
        kit.renderer("{text} It was good and bad {label}.", 6)


@pytest.mark.parametrize(
    ("template", "word", "token"),
    [
        ("{text} It was {label}.", "great", "Ġgreat"),
        ("{text} {label}", "great", "Ġgreat"),
        ("{label}: {text}", "great", "great"),
        ("{label}: {text}", " great", "Ġgreat"),
        ("{text} It was {label}.", " great", "Ġgreat"),
        ("{text} ({label})", "great", "great"),
        ("{text}{sep}{label}", "great", "great"),
        ("{text}\n{label}", "great", "great"),
    ],
)
def test_a_word_has_a_leading_space_where_the_prompt_gives_it_one(mlm, template, word, token):
    kit = Kit(mlm)
    (ids,) = word_ids(parse(template), [word], kit.export.tokenizer)
    assert kit.original.convert_ids_to_tokens(ids) == [token]


def test_a_word_after_a_line_break_is_the_token_that_the_whole_prompt_has(kit):
    template = "{text} It was\n{label}."
    ids, ((word,),) = kit.ids(template, "ok"), word_ids(parse(template), ["good"], kit.export.tokenizer)
    assert [*ids[: ids.index(kit.original.mask_token_id)], word] == kit.original.encode("ok It was\ngood")[:-1]
