"""BERT and the models of its shape, DeBERTa among them. They differ mostly in where they keep their modules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from toolkit_export.families.base import Batch, Family
from toolkit_export.families.layers import Layer, Layers, SelfAttention
from toolkit_export.families.relative import RelativePositions

if TYPE_CHECKING:
    from toolkit_export.checkpoint import Checkpoint

_Step = str | Callable[[Tensor], Tensor]  # a function, or the path of a module within the whole model


def _first_token(states: Tensor) -> Tensor:
    return states[:, 0]


@dataclass(frozen=True)
class _Paths:
    """Where a model keeps its modules."""

    # the steps of its heads
    masked_lm: tuple[_Step, ...] = ("cls.predictions.transform",)
    classifier: tuple[_Step, ...] = ("base_model.pooler", "dropout", "classifier")
    # within the base model
    layers: str = "encoder.layer"
    projection: str = "embeddings_project"
    # within a layer
    query_key_value: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    feed_forward: tuple[str, ...] = ("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense")
    norms: tuple[str, ...] = ("attention.output.LayerNorm", "output.LayerNorm")


_ROBERTA = _Paths(("lm_head.dense", nn.functional.gelu, "lm_head.layer_norm"), ("classifier",))
_PATHS = {
    "bert": _Paths(),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], _ROBERTA),
    "electra": replace(_ROBERTA, masked_lm=("generator_predictions",)),
    "deberta-v2": _Paths(
        classifier=("pooler", "dropout", "classifier"),
        query_key_value=("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"),
    ),
    "distilbert": _Paths(
        masked_lm=("vocab_transform", "activation", "vocab_layer_norm"),
        classifier=(_first_token, "pre_classifier", nn.functional.relu, "dropout", "classifier"),
        layers="transformer.layer",
        query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        feed_forward=("ffn.lin1", "ffn.activation", "ffn.lin2"),
        norms=("sa_layer_norm", "output_layer_norm"),
    ),
    "albert": _Paths(
        masked_lm=("predictions.dense", "predictions.activation", "predictions.LayerNorm"),
        classifier=(_first_token, "albert.pooler", "albert.pooler_activation", "dropout", "classifier"),
        layers="encoder.albert_layer_groups.0.albert_layers",
        projection="encoder.embedding_hidden_mapping_in",
        query_key_value=("attention.query", "attention.key", "attention.value"),
        attention_out="attention.dense",
        feed_forward=("ffn", "activation", "ffn_output"),
        norms=("attention.LayerNorm", "full_layer_layer_norm"),
    ),
}


def fits(config: Any) -> bool:
    """Say whether `Bert` computes a model with this transformers configuration."""
    usual = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "num_hidden_groups": 1,
        "inner_group_num": 1,
        "conv_kernel_size": 0,
    }
    if config.model_type == "deberta-v2":
        usual["embedding_size"] = config.hidden_size
        if not config.relative_attention or set(config.pos_att_type or ()) != {"c2p", "p2c"}:
            return False
    return config.model_type in _PATHS and all(getattr(config, key, value) == value for key, value in usual.items())


def _setting(config: Any, *names: str) -> float:
    return next(getattr(config, name) for name in names if hasattr(config, name))


class Bert(Family):
    """A model whose configuration `fits`."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        super().__init__(checkpoint)
        base = self.model.base_model
        self.paths = _PATHS[self.model.config.model_type]
        self.first_position = checkpoint.first_position
        self.typed = checkpoint.special_tokens.typed
        self.projection = dict(base.named_modules()).get(self.paths.projection, nn.Identity())
        layers = [self._layer(layer, checkpoint.max_tokens) for layer in base.get_submodule(self.paths.layers)]
        self.layers = Layers(layers * (self.model.config.num_hidden_layers // len(layers)))  # ALBERT repeats one layer.

    def _layer(self, layer: Any, limit: int) -> Layer:
        config = self.model.config
        relative = None
        if config.model_type == "deberta-v2":
            relative = RelativePositions(layer.attention.self, self.model.base_model.encoder.get_rel_embedding, limit)
        projections = list(attrgetter(*self.paths.query_key_value, self.paths.attention_out)(layer))
        attention_dropout = _setting(config, "attention_probs_dropout_prob", "attention_dropout")
        attention = SelfAttention(projections, config.num_attention_heads, attention_dropout, limit, relative=relative)
        feed_forward = nn.Sequential(*attrgetter(*self.paths.feed_forward)(layer))
        dropout = _setting(config, "hidden_dropout_prob", "dropout")
        norms = attrgetter(*self.paths.norms)(layer)
        return Layer(attention, feed_forward, norms, norm_first=False, dropouts=(dropout, dropout))

    def _embed(self, batch: Batch) -> Tensor:
        tables = self.model.base_model.embeddings
        hidden = tables.word_embeddings(batch.ids)
        if (by_type := getattr(tables, "token_type_embeddings", None)) is not None:
            hidden = hidden + (by_type(batch.types) if self.typed else by_type.weight[0])
        if tables.position_embeddings is not None:
            hidden = hidden + tables.position_embeddings(batch.places + self.first_position)
        return self.projection(tables.dropout(tables.LayerNorm(hidden)))

    def encode(self, batch: Batch, output_positions: Tensor | None) -> Tensor:
        return self.layers(self._embed(batch), batch, output_positions)

    def head(self, states: Tensor) -> Tensor:
        for step in {"masked-lm": self.paths.masked_lm, "classifier": self.paths.classifier}.get(self.kind, ()):
            states = attrgetter(step)(self.model)(states) if isinstance(step, str) else step(states)
        return states
