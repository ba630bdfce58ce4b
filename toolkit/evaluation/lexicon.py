"""Synonyms and forms of the English words that labels most often have."""

from dataclasses import dataclass

PARTS_OF_SPEECH = ("adjective", "noun", "verb", "adverb")
POLES = ("positive", "negative")


@dataclass(frozen=True)
class Sense:
    synonyms: list[str]
    forms: dict[str, str]  # by part of speech
    is_feeling: bool


# Synonyms, and after the bar the adjective, noun, verb and adverb. A dash stands for a form that is lacking.
_FEELINGS = """
positive good great excellent wonderful | successful success succeed well
negative bad terrible awful horrible | unsuccessful failure fail badly
neutral okay average mediocre | indifferent indifference shrug indifferently
joy happiness delight pleasure | happy joy enjoy happily
sadness sorrow grief misery | sad sadness grieve sadly
anger rage fury outrage | angry anger enrage angrily
fear terror anxiety dread | afraid fear frighten fearfully
love affection fondness adoration | loving love adore lovingly
surprise amazement shock astonishment | surprised surprise astonish surprisingly
disgust revulsion distaste loathing | disgusted disgust repel disgustingly
shame embarrassment disgrace humiliation | ashamed shame humiliate shamefully
guilt remorse regret contrition | guilty guilt repent guiltily
"""
_OTHERS = """
sports sport athletics games | athletic sport play athletically
business finance economy commerce | commercial business trade commercially
politics government policy elections | political politics govern politically
world international global foreign | international world - internationally
technology tech computing engineering | technical technology engineer technically
science research discovery scholarship | scientific science research scientifically
health medicine healthcare wellness | medical health heal medically
entertainment showbiz culture arts | entertaining entertainment entertain culturally
education school learning teaching | educational education teach academically
travel tourism trips holidays | touristic tourism travel -
food cooking cuisine dining | culinary food cook -
music songs melodies tunes | musical music sing musically
weather climate forecast temperature | meteorological weather rain -
law justice courts legislation | legal law sue legally
religion faith worship belief | religious religion worship religiously
human person people someone | personal person - personally
location place area site | local location locate locally
number quantity amount figure | numeric number count numerically
description definition explanation account | descriptive description describe descriptively
entity thing object item | - entity - -
abbreviation expression acronym shorthand | abbreviated abbreviation abbreviate -
yes true right indeed | correct truth agree certainly
no false wrong never | incorrect falsehood disagree falsely
maybe perhaps possibly unknown | possible possibility doubt possibly
"""


def _senses() -> dict[str, Sense]:
    senses = []
    for table in (_FEELINGS, _OTHERS):
        for line in table.strip().split("\n"):
            synonyms, forms = (half.split() for half in line.split("|"))
            known = {part: form for part, form in zip(PARTS_OF_SPEECH, forms, strict=True) if form != "-"}
            senses.append(Sense(synonyms, known, table is _FEELINGS))
    by_form = {word: sense for sense in senses for word in sense.forms.values()}
    return by_form | {word: sense for sense in senses for word in sense.synonyms}


_SENSES = _senses()


def sense_of(word: str) -> Sense | None:
    return _SENSES.get(word.strip().lower())


def cased_like(word: str, model: str) -> str:
    """With the other word's leading space and capital."""
    return " " * model.startswith(" ") + (word.capitalize() if model.strip()[0].isupper() else word)


def other_number(word: str) -> str:
    """The plural of what looks singular, and the reverse, by the regular rules."""
    for ending, other in (("ies", "y"), ("ss", "sses"), ("s", ""), ("ch", "ches"), ("sh", "shes"), ("x", "xes")):
        if word.endswith(ending) and len(word) > 3:
            return word.removesuffix(ending) + other
    return word[:-1] + "ies" if word.endswith("y") and word[-2:-1] not in "aeiou" else word + "s"
