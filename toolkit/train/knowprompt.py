"""KnowPrompt: a virtual word for each relation and for the entities' types, and a loss on their geometry.

The prompt is `[sub] head [sub] {label} [obj] tail [obj].`, and then the sentence. A relation's virtual word starts as
the mean of its name's words, or of those that the task gives it. `[sub]` and `[obj]` start from "person organization
location date country". The structure loss has weight 0.001 and margin 0.3, and reads the prompt's copy of the entities.
The model must be a masked LM whose embeddings are as wide as its layers, so not ALBERT.
"""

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
from toolkit.train.job import TrainedModel, TrainingJob
from toolkit.train.learner import Learner
from toolkit.train.vectors import SoftEmbedding, vectors_of

TEMPLATE = "{soft} {head} {soft} {label} {soft} {tail} {soft}.{sep}{text}"
STRUCTURE_WEIGHT = 0.001
_TYPES = " person organization location date country"
_LONGEST_FALSE_SPAN = 5


def relation_words(name: str) -> str:
    """Spell a relation's name as words, such as "person city of birth", without its direction."""
    name = re.sub(r"\(e\d, ?e\d\)$", "", name).lower()
    if name in ("other", "na", "none"):
        return "no relation"
    name = re.sub(r"^(per|org):", lambda kind: {"per": "person ", "org": "organization "}[kind[1]], name)
    return " ".join(re.findall(r"[^\W_]+", name))


def with_virtual_words(task: Task) -> Task:
    """Return the task with KnowPrompt's template, and a learned vector as each label's word."""

    def start(name: str) -> str:
        given = task.labels[name] if isinstance(task.labels, dict) else relation_words(name)
        return re.sub("[{}]", "", given if isinstance(given, str) else " ".join(given))

    labels: dict[str, str | list[str]] = {name: f"{{soft:{start(name)}}}" for name in task.labels}
    return structs.replace(task, template=TEMPLATE, labels=labels, calibration=task.calibration or "none")


def _type_words(task: Task) -> list[Soft]:
    return [part for part in task.all_patterns()[0].parts if isinstance(part, Soft)]


class KnowPromptLearner(Learner):
    """Adds KnowPrompt's structure loss to the loss on the relation's virtual word."""

    def _spans(self, queries: Sequences, random: np.random.Generator) -> Array:
        """Return weights [rows, 5, positions] that average over the mask, subject, object and two random spans."""
        ids = queries.input_ids.padded(self.scorer.prompts.limit)
        lengths = queries.input_ids.lengths
        masks = queries.output_positions[:, 0]
        # The four type words stand before and after the subject, and before and after the object.
        edges = [(ids == soft_ids(word, self.network.tokenizer)[0]).argmax(axis=1) for word in _type_words(self.task)]
        false_sizes = np.minimum(random.integers(1, _LONGEST_FALSE_SPAN + 1, (2, len(ids))), lengths - 2)
        false_starts = random.integers(1, lengths - false_sizes)
        starts = np.stack([masks, edges[0] + 1, edges[2] + 1, *false_starts], axis=1)
        ends = np.stack([masks + 1, edges[1], edges[3], *(false_starts + false_sizes)], axis=1)
        positions = np.arange(ids.shape[1])
        inside = (starts[..., None] <= positions) & (positions < ends[..., None])
        return inside / np.maximum(inside.sum(axis=2, keepdims=True), 1)

    def _span_states(self, queries: Sequences, random: np.random.Generator) -> Tensor:
        """Return the mean hidden state of each of the five spans: [rows, 5, width]."""
        network = self.network
        weights = self._spans(queries, random)
        needed = weights.any(axis=1)
        output_positions = np.where(needed, np.arange(needed.shape[1]), -1)
        states = network.hidden_states(replace(queries, output_positions=output_positions))
        by_position = states.new_zeros(*needed.shape, states.shape[1]).index_put((network.tensor(needed),), states)
        return network.tensor(weights) @ by_position

    def loss(self, examples: Sequence[Labelled]) -> loop.Loss:
        """Return the loss on these examples."""
        network = self.network
        targets = measure.targets(self.answers, examples)
        vectors = [word for (word,) in self.task.all_patterns()[0].candidates if isinstance(word, Soft)]
        words = np.array([soft_ids(vector, network.tokenizer)[0] for vector in vectors])
        has_no_example = network.tensor(~targets.any(axis=0))
        smoothing = self.smoothing(len(examples))

        def loss(batch: Array, random: np.random.Generator) -> Iterator[Tensor]:
            for part in self.micro_batches([examples[index].values for index in batch]):
                queries = self.scorer.render([examples[index].values for index in batch[part]]).sequences
                part_targets = targets[batch[part]]
                relation, subject, object_, false_subject, false_object = self._span_states(queries, random).unbind(1)
                logits = network.head(relation, words).masked_fill(has_no_example, -torch.inf)
                total = losses.kl_divergence(logits, network.tensor(part_targets), smoothing=smoothing)
                gold = network.word_vectors(network.tensor(words[part_targets.argmax(axis=1)]))
                structure = losses.structure(subject + relation - object_, false_subject + gold - false_object)
                yield (total + STRUCTURE_WEIGHT * structure) / len(batch)

        return loss


def knowprompt(job: TrainingJob) -> TrainedModel:
    """Train by KnowPrompt.

    Raises:
        ToolkitError: The task has no spans or has settings that do not apply, or the model does not suit.
    """
    task = job.task
    network = job.network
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
    names = [word.token() for word in _type_words(task)]
    types = network.tokenizer.encode(_TYPES).ids
    answers = [vector for vector in vectors_of(task, network.tokenizer) if vector.is_answer]
    network.add_vectors([SoftEmbedding(tuple(names[:2]), types), SoftEmbedding(tuple(names[2:]), types), *answers])
    return train_learner(job, KnowPromptLearner(network, task, published=job.options.published), "knowprompt")
