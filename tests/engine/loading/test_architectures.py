"""A model that would load and then answer wrongly is refused by name."""

import dataclasses
import json

import pytest

from s1_engine import LoadError
from s1_engine.loading.checkpoint import Checkpoint
from support import chats
from support.checkpoints import copy_model, edit_json

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}


@pytest.fixture
def llama(chat, tmp_path):
    return copy_model(chat, tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mistral"}, "model_type is 'mistral'"),
        ({"model_type": "qwen2"}, "model_type is 'qwen2'"),
        ({"model_type": "qwen3_moe"}, "model_type is 'qwen3_moe'"),
        ({"rope_parameters": YARN}, "rope_type is 'yarn'"),
        ({"rope_parameters": YARN | {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({"rope_parameters": chats.LLAMA3_ROPE | {"partial_rotary_factor": 0.5}}, "partial_rotary"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"mlp_bias": True}, "mlp_bias is True"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"is_causal": False}, "is_causal = False; only causal attention"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention = True"),
        ({"attention_mode": "noncausal_full_attention"}, "attention_mode = 'noncausal_full"),
        ({"architectures": ["LlamaEncoderModel"]}, "LlamaEncoderModel is its own code"),
    ],
    ids=str,
)
def test_a_llama_that_is_not_plain_is_refused(llama, changes, cause):
    edit_json(llama.model / "config.json", **changes)
    with pytest.raises(LoadError, match=cause):
        Checkpoint(llama)


def test_a_stock_class_under_a_trainers_prefix_loads(llama):
    edit_json(llama.model / "config.json", architectures=["FSDPLlamaForCausalLM"])
    assert Checkpoint(llama).format_name == "chat"


def test_a_qwen3_with_a_sliding_window_is_refused(chat, tmp_path):
    folder = chats.write_qwen3(tmp_path, use_sliding_window=True, max_window_layers=1)
    with pytest.raises(LoadError, match="a layer's type is 'sliding_attention'"):
        Checkpoint(dataclasses.replace(chat, model=folder))


def test_naming_a_format_does_not_let_non_causal_attention_through(copied):
    (path := copied.model / "decision_config.json").write_text('{"attention_mode": "causal"}')
    Checkpoint(copied)
    edit_json(path, attention_mode="noncausal_full_attention")
    with pytest.raises(LoadError, match=r"decision_config\.json: attention_mode = 'noncausal"):
        Checkpoint(copied)
    path.unlink()
    text = json.loads((path := copied.model / "config.json").read_text())["text_config"]
    edit_json(path, text_config=text | {"is_causal": False})
    with pytest.raises(LoadError, match="is_causal = False"):
        Checkpoint(copied)


def test_a_stock_model_is_asked_for_its_format(chat):
    with pytest.raises(LoadError, match="give --format, as chat"):
        Checkpoint(dataclasses.replace(chat, format=None))
