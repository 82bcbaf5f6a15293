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

IS_TRANSFORMERS_5 = int(transformers.__version__.partition(".")[0]) >= 5
IDS = torch.arange(48).mul(7).remainder(96)[None]  # longer than the zoo's windows and original contexts
ABSENT = object()
CLASSES = {model_type: name for name, (model_type, _) in reversed(MODELS.items())}  # the first zoo entry of each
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
        self.weights, self.exported_logits = {}, {}
        self.config = self.read_config({})
        self.original = self.run_transformers({})[1]

    def config_text(self, changes):
        return json.dumps({key: value for key, value in (self.fields | changes).items() if value is not ABSENT})

    def read_config(self, changes):
        (self.folder / "config.json").write_text(self.config_text(changes))
        return AutoConfig.from_pretrained(self.folder)

    def attributes(self):
        """What the config class declares or takes from its keywords, and what the model asks for, present or not."""
        kind = type(self.config)
        with recording_reads(kind) as asked:
            logits_of(AutoModelForCausalLM.from_config(self.read_config({}), attn_implementation="eager"))
        keywords = re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"', inspect.getsource(kind))
        declared = {*inspect.signature(kind.__init__).parameters, *kind.attribute_map} - {"self", "kwargs"}
        machinery = {name for name in asked if name.startswith("_") or hasattr(kind, name)}
        return sorted({*keywords, *declared, *(asked - machinery)})

    def run_transformers(self, changes):
        """The source folder and its logits. None if transformers rejects the config, or the model is not tiny."""
        try:
            config = self.read_config(changes)
            if ABSENT in changes.values():
                with torch.device("meta"):
                    if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
                        return None
            model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
            source = self._with_weights(model)
            logits = logits_of(model)
        except Exception:  # each class fails in a way of its own
            return None
        (source / "config.json").write_text(self.config_text(changes))
        return (source, logits) if logits.isfinite().all() else None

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
            if not may_refuse or (same(expected, self.original) and _HEEDED_ELSEWHERE.isdisjoint(changes)):
                return f"{changes} is refused without need: {error}"
            return None
        return None if same(found, expected) else f"{changes} gives other logits than transformers"

    def faults(self, variants, may_refuse=True):
        return [fault for changes in variants if (fault := self.fault(changes, may_refuse))]
