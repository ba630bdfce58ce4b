"""KnowPrompt: a virtual word for each relation and for the entities' types, and a loss on their geometry."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from toolkit.errors import ToolkitError
from toolkit.examples.labelled import Labelled
from toolkit.task.spec import Task
from toolkit.task.template import Soft, soft_ids
from toolkit.tokens import Array, Sequences
from toolkit.train import loop, losses, measure
from toolkit.train.finetune import train_learner
from toolkit.train.job import Job, Result
from toolkit.train.learner import Learner
from toolkit.train.vectors import Vector, vectors_of

TEMPLATE = "{soft} {head} {soft} {label} {soft} {tail} {soft}.{sep}{text}"
STRUCTURE_WEIGHT = 0.001
_TYPES = " person organization location date country"
_LONGEST_FALSE_SPAN = 5


def relation_words(name: str) -> str:
    """`per:city_of_birth` reads "person city of birth". Both directions of a relation read the same."""
    name = re.sub(r"\(e\d, ?e\d\)$", "", name).lower()
    if name in ("other", "na", "none"):
        return "no relation"
    name = re.sub(r"^(per|org):", lambda kind: {"per": "person ", "org": "organization "}[kind[1]], name)
    return " ".join(re.findall(r"[^\W_]+", name))


def with_virtual_words(task: Task) -> Task:
    def start(name: str) -> str:
        given = task.labels[name] if isinstance(task.labels, dict) else relation_words(name)
        return re.sub("[{}]", "", given if isinstance(given, str) else " ".join(given))

    labels: dict[str, str | list[str]] = {name: f"{{soft:{start(name)}}}" for name in task.labels}
    return structs.replace(task, template=TEMPLATE, labels=labels, calibration=task.calibration or "none")


def _type_words(task: Task) -> list[Soft]:
    return [part for part in task.all_patterns()[0].parts if isinstance(part, Soft)]


class KnowPromptLearner(Learner):
    def _spans(self, queries: Sequences, random: np.random.Generator) -> Array:
        """Rows by 5 by positions: weights that average over the mask, subject, object and two spans at random."""
        ids, lengths = queries.input_ids.padded(self.scorer.prompts.limit), queries.input_ids.lengths
        edges = [(ids == soft_ids(word, self.network.tokenizer)[0]).argmax(axis=1) for word in _type_words(self.task)]
        sizes = np.minimum(random.integers(1, _LONGEST_FALSE_SPAN + 1, (2, len(ids))), lengths - 2)
        false = random.integers(1, lengths - sizes)
        starts = np.stack([queries.output_positions[:, 0], edges[0] + 1, edges[2] + 1, *false], axis=1)
        ends = np.stack([queries.output_positions[:, 0] + 1, edges[1], edges[3], *(false + sizes)], axis=1)
        inside = (starts[..., None] <= np.arange(ids.shape[1])) & (np.arange(ids.shape[1]) < ends[..., None])
        return inside / np.maximum(inside.sum(axis=2, keepdims=True), 1)

    def loss(self, examples: Sequence[Labelled]) -> loop.Loss:
        network, targets = self.network, measure.targets(self.answers, examples)
        words = np.array([soft_ids(word, network.tokenizer)[0] for (word,) in self.task.all_patterns()[0].candidates])  # type: ignore[arg-type]

        absent = network.tensor(~targets.any(axis=0))

        def loss(batch: Array, random: np.random.Generator) -> Iterator[Tensor]:
            for part in self.parts([examples[at].values for at in batch]):
                queries = self.scorer.render([examples[at].values for at in batch[part]]).sequences
                weights, wanted = self._spans(queries, random), targets[batch[part]]
                picked = weights.any(axis=1)
                states = network.states(
                    replace(queries, output_positions=np.where(picked, np.arange(picked.shape[1]), -1))
                )
                grid = states.new_zeros(*picked.shape, states.shape[1]).index_put((network.tensor(picked),), states)
                relation, subject, object_, false_subject, false_object = (network.tensor(weights) @ grid).unbind(1)
                total = losses.divergence(
                    network.head(relation, words).masked_fill(absent, -torch.inf),
                    network.tensor(wanted),
                    smoothing=self.smoothing(len(examples)),
                )
                gold = network.word_vectors(network.tensor(words[wanted.argmax(axis=1)]))
                triples = subject + relation - object_, false_subject + gold - false_object
                yield (total + STRUCTURE_WEIGHT * losses.structure(*triples)) / len(batch)

        return loss


def knowprompt(job: Job) -> Result:
    task, network = job.task, job.network
    if not task.spans or not task.labels:
        raise ToolkitError(
            'KnowPrompt needs `labels` and the entities\' fields, as in `spans = ["head_span", "tail_span"]`. Add them.'
        )
    if unused := [
        key for key in task.given if key not in ("model", "labels", "spans", "max_tokens", "calibration", "prior")
    ]:
        raise ToolkitError(f"KnowPrompt writes its own prompt and gives one label, so `{unused[0]}` does not apply.")
    if network.manifest.head != "masked-lm" or network.model.get_input_embeddings().embedding_dim != network.width:
        raise ToolkitError(
            f"KnowPrompt needs a masked LM whose embeddings are as wide as its layers, and {task.model} is not one. "
            'Set `model = "FacebookAI/roberta-base"`.'
        )
    task = with_virtual_words(task)
    names, types = [word.token() for word in _type_words(task)], network.tokenizer.encode(_TYPES).ids
    answers = [vector for vector in vectors_of(task, network.tokenizer) if vector.is_answer]
    network.add_vectors([Vector(tuple(names[:2]), types), Vector(tuple(names[2:]), types), *answers])
    return train_learner(job, KnowPromptLearner(network, task, published=job.options.published), "knowprompt")
