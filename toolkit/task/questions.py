"""Yes-or-no tasks: a statement that an NLI model judges for each row, or a question that is turned into one."""

import logging
import re

from toolkit.errors import UsageError
from toolkit.task.spec import Task
from toolkit.task.template import escape

log = logging.getLogger(__name__)

_QUESTION_MARKS = ("?", "\N{FULLWIDTH QUESTION MARK}", "\N{ARABIC QUESTION MARK}")
_ONLY_IN_QUESTIONS = re.compile(r"(is|are|was|were|does|did)\s", re.IGNORECASE)  # as the first word
_TEXT_NOUNS = "text|message|review|e-?mail|article|post|comment|ticket|document|tweet|question|request|customer|user"
_PRONOUN = rf"(?:i|you|we|it|he|she|they|there|(?:some|any)(?:one|body)|(?:this|that)(?:\s+(?:{_TEXT_NOUNS}))?)"
_NOUN_PHRASE = r"(?:(?:the|an?|this|that|these|those)\s+)?(?:\S+['\u2019]s\s+)?\S+"
_MODAL = "can|could|will|would|should|must|may|might"
# Each form of question, and its statement. A verb is dropped where the end of the subject is not certain.
_REWRITES = [
    (r"(?:do|does|did)\s+(.+)", r"\1"),
    (rf"(am|is|are|was|were|has|have|had|{_MODAL})\s+({_PRONOUN})\s+(.+)", r"\2 \1 \3"),
    (rf"({_MODAL})\s+({_NOUN_PHRASE})\s+(.+)", r"\2 \1 \3"),
    (r"(?:is|are|was|were|has|have|had)\s+(.+)", r"\1"),
]


def as_statement(text: str) -> str:
    """Return a statement as it is, and an English yes-or-no question in a statement's word order.

    An NLI model finds that hardly any text entails a question. It is not misled by a missing auxiliary verb.

    Raises:
        UsageError: The text is a question of another kind, or in another language.
    """
    text = " ".join(text.split())
    if not text.endswith(_QUESTION_MARKS) and not _ONLY_IN_QUESTIONS.match(text):
        return text
    question = text[0].lower() + text[1:].rstrip("".join(_QUESTION_MARKS) + ". ")
    for form, statement_form in _REWRITES:
        if match := re.fullmatch(form, question, re.IGNORECASE):
            statement = match.expand(statement_form)
            return f"{statement[0].upper()}{statement[1:]}."
    raise UsageError(
        f"{text!r} is not an English question that begins with a word such as is, does or has. "
        "Write the statement that is true where the answer is yes, such as 'The customer asks for a refund.'"
    )


def yes_or_no_task(text: str, model: str) -> Task:
    """Return the task whose label is "true" where a row entails a statement, and else "false".

    Args:
        text: A statement or a question, as plain text.
        model: An NLI model, or an empty string for the default one.

    Raises:
        UsageError: The question cannot be turned into a statement.
    """
    statement = as_statement(text)
    if statement.split() != text.split():
        log.info("Judging %r by the statement %r.", text, statement)
    return Task(model=model, template="{text}{sep}{label}", labels={"true": escape(statement)}, none_label="false")
