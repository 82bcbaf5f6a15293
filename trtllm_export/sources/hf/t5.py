"""Hugging Face's T5, whose one config describes two stacks."""

from collections.abc import Container, Sequence
from dataclasses import replace

from trtllm_export.model.tables.schema import Architecture
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.hf.config import describe_hf
from trtllm_export.sources.source import Description


def describe_t5(original: Fields, tables: Sequence[Architecture], stored: Container[str]) -> Description:
    """`stored` are the names of its tensors."""
    values = dict(original.values)
    if original.get("scale_decoder_outputs", bool, None) is None:  # transformers 4 scales the input of a tied head
        values["scale_decoder_outputs"] = original.get("tie_word_embeddings", bool, True)
    else:  # transformers 5 calls every head tied, and still uses one that is stored
        values["tie_word_embeddings"] = "lm_head.weight" not in stored
    fields = Fields(values, original.what, overridden=original.overridden)
    fields.asked = original.asked
    encoder, decoder = (
        describe_hf(fields, [table for table in tables if table.when.get("stack") == stack])
        for stack in ("encoder", "decoder")
    )
    return replace(decoder, specs={"encoder": encoder.specs[""], "decoder": decoder.specs[""]}, architecture=None)
