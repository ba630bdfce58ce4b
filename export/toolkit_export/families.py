"""Where each BERT-shaped family keeps the parts that they all share."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """Module paths: the first two within the base model, the rest within a layer."""

    layers: str = "encoder.layer"
    projection: str = "embeddings_project"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    activation: str = "intermediate.intermediate_act_fn"
    down: str = "output.dense"
    norm: str = "output.LayerNorm"


_BERT = Family()
_FAMILIES = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "electra"], _BERT),
    "deberta-v2": replace(
        _BERT, query="attention.self.query_proj", key="attention.self.key_proj", value="attention.self.value_proj"
    ),
    "distilbert": Family(
        layers="transformer.layer",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        activation="ffn.activation",
        down="ffn.lin2",
        norm="output_layer_norm",
    ),
    "albert": Family(
        layers="encoder.albert_layer_groups.0.albert_layers",
        projection="encoder.embedding_hidden_mapping_in",
        query="attention.query",
        key="attention.key",
        value="attention.value",
        attention_out="attention.dense",
        attention_norm="attention.LayerNorm",
        up="ffn",
        activation="activation",
        down="ffn_output",
        norm="full_layer_layer_norm",
    ),
}


def family_of(config: Any) -> Family | None:
    """Find the family that our encoder can rebuild a model as.

    Args:
        config: The model's transformers configuration.

    Returns:
        The family, or None if the model has none or departs from it, and so is traced as transformers wrote it.
    """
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
            return None
    if any(getattr(config, key, value) != value for key, value in usual.items()):
        return None
    return _FAMILIES.get(config.model_type)
