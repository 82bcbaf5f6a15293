"""Give one config.json to transformers and to `convert`, and compare what comes of it."""

import inspect
import json
import re
import zlib
from contextlib import contextmanager

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from tests.conversion.helpers import export, load_model
from tests.zoo import MODELS
from trtllm_export import ExportError
from trtllm_export.model.tables.loading import built_in_architectures
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.hf.config import describe_hf

IS_TRANSFORMERS_5 = int(transformers.__version__.partition(".")[0]) >= 5
IDS = torch.arange(48).mul(7).remainder(96)[None]  # longer than the zoo's windows and original contexts
ABSENT = object()
CLASSES = {model_type: name for name, (model_type, _) in reversed(MODELS.items())}  # the first zoo entry of each
_PASSED_ON = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_weights")
_MOST_PARAMETERS = 2_000_000
# Refusals use transformers 4's keys, or the spec's words.
_CALLED = {
    "torchscript": "tie_word_embeddings",
    "rope_parameters": "rope_parameters|rope_scaling|partial_rotary_factor",
    "head_dim": "head_dim|head_size",
}
# These may be refused even where a forward pass shows no change: they act on longer sequences, on the cache, on extra
# weights, in the other release of transformers or in other loaders.
_HEEDED_ELSEWHERE = {
    *("add_cross_attention", "architectures", "is_encoder_decoder", "layer_types"),
    *("partial_rotary_factor", "rope_parameters", "rope_scaling"),
    *("attn_logit_softcapping", "max_position_embeddings", "use_bidirectional_attention"),
}
_HEEDED_IN_ONE_CLASS = {  # by the code that came with the model, by TensorRT-LLM or by transformers 4
    "nemotron_h": {"attention_bias", "mamba_proj_bias", "tie_word_embeddings"},
    "deepseek_v3": {"original_max_position_embeddings"},
    "qwen2_moe": {"use_sliding_window"},
}


def logits_of(model):
    with torch.no_grad():
        return model(IDS, use_cache=False, return_dict=True).logits


def same(first, second):
    return first.shape == second.shape and torch.allclose(first, second, atol=1e-4, rtol=0)


@contextmanager
def recording_reads(config_class):
    names, real = set(), config_class.__getattribute__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config_class, "__getattribute__", lambda self, name: names.add(name) or real(self, name))
        yield names


class Comparison:
    """One zoo model, whose config is varied. Weights are made once for each set of shapes."""

    def __init__(self, name, folder):
        model_type, fields = MODELS[name]
        self.folder, self.fields = folder, {"model_type": model_type, **fields}
        self.weights, self.exported_logits, self.exports = {}, {}, {}
        self.heeded_elsewhere = _HEEDED_ELSEWHERE | _HEEDED_IN_ONE_CLASS.get(model_type, set())
        self.config = self.read_config({})
        with recording_reads(type(self.config)) as asked:
            logits_of(AutoModelForCausalLM.from_config(self.read_config({}), attn_implementation="eager"))
        self.asked = {
            name for name in asked if not name.startswith("_") and not callable(getattr(type(self.config), name, None))
        }
        self.source, self.original = self._run(self.read_config({}))

    def config_text(self, changes):
        return json.dumps({key: value for key, value in (self.fields | changes).items() if value is not ABSENT})

    def read_config(self, changes):
        (self.folder / "config.json").write_text(self.config_text(changes))
        return AutoConfig.from_pretrained(self.folder)

    def attributes(self):
        """What the config class declares or takes from its keywords, and what the model asks for, present or not."""
        kind = type(self.config)
        keywords = re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"', inspect.getsource(kind))
        declared = {*inspect.signature(kind.__init__).parameters, *kind.attribute_map} - {"self", "kwargs"}
        return sorted({*keywords, *declared, *(name for name in self.asked if not hasattr(kind, name))})

    def run_transformers(self, changes):
        """The source folder and its logits. None if transformers rejects the config, or the model is not tiny."""
        try:
            config = self.read_config(changes)
            if ABSENT in changes.values():
                with torch.device("meta"):
                    if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
                        return None
            source, logits = (self.source, self.original) if self._reads_the_same(config) else self._run(config)
        except Exception:  # each class fails in a way of its own
            return None
        (source / "config.json").write_text(self.config_text(changes))
        return (source, logits) if logits.isfinite().all() else None

    def _reads_the_same(self, config):
        """A model that gets the same answer to all that it asks is the same model, and need not be built again."""
        return all(
            repr(getattr(config, name, ABSENT)) == repr(getattr(self.config, name, ABSENT)) for name in self.asked
        )

    def _run(self, config):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
        return self._with_weights(model), logits_of(model)

    def _with_weights(self, model):
        shapes = tuple((name, parameter.shape) for name, parameter in model.named_parameters())
        if shapes in self.weights:
            model.load_state_dict(self.weights[shapes][1])
            return self.weights[shapes][0]
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
                noise = torch.randn(parameter.shape, generator=generator)
                parameter.copy_(0.5 + 0.25 * noise if parameter.ndim == 1 else 0.12 * noise)
        source = self.folder / f"source{len(self.weights)}"
        model.save_pretrained(source)
        self.weights[shapes] = source, model.state_dict()
        return source

    def run_export(self, source):
        """An export follows from the weights and from what was read of the config, so each is made once."""
        config = json.loads((source / "config.json").read_text())
        description = describe_hf(Fields(config, "config.json"), built_in_architectures())
        key = source, description.architecture.name, description.specs[""], *map(str, map(config.get, _PASSED_ON))
        if key not in self.exports:
            self.exports[key] = self._export(source)
        return self.exports[key]

    def _export(self, source):
        out = export(source, self.folder / "out", format="hf", dtype="float32", overwrite=True).out
        content = (out / "config.json").read_text(), zlib.crc32((out / "model.safetensors").read_bytes())
        if content not in self.exported_logits:
            self.exported_logits[content] = logits_of(load_model(out))
        return self.exported_logits[content]

    def fault(self, changes, may_refuse=True):
        """What is wrong with our answer to these changes, if anything."""
        if (theirs := self.run_transformers(changes)) is None:
            return None if may_refuse else f"{changes} is rejected by transformers"
        source, expected = theirs
        try:
            found = self.run_export(source)
        except ExportError as error:
            if not any(re.search(_CALLED.get(key, key), str(error)) for key in changes):
                return f"{changes} is refused, but not by name: {error}"
            if not may_refuse or (same(expected, self.original) and self.heeded_elsewhere.isdisjoint(changes)):
                return f"{changes} is refused without need: {error}"
            return None
        return None if same(found, expected) else f"{changes} gives other logits than transformers"

    def faults(self, variants, may_refuse=True):
        return [fault for changes in variants if (fault := self.fault(changes, may_refuse))]
