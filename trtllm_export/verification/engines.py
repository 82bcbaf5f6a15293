"""An engine against its original. Its layers cannot be seen, so the verdict rests on its logits or its choices."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from trtllm_export.runtime.engines.folder import Engine, open_engine
from trtllm_export.runtime.engines.runner import EngineRunner
from trtllm_export.runtime.interface import LayerStack, Probe
from trtllm_export.runtime.opening import folder_tokenizer
from trtllm_export.runtime.reference.graph import Graph, read_graph
from trtllm_export.runtime.tensors import as_slice, row_blocks
from trtllm_export.storage.documents import read_json
from trtllm_export.storage.files import File
from trtllm_export.verification.exactness import roundoff
from trtllm_export.verification.metrics import LOGITS_AT_ONCE, LogitComparison, LogitSummary
from trtllm_export.verification.results import GreedyAgreement
from trtllm_export.verification.token_checks import Sample
from trtllm_export.verification.verifier import Verifier

# An engine rounds every activation of every layer, and the errors add up. Unrelated logits are 1.4 apart.
_ROUNDINGS = 32
_EIGHT_BITS, _FOUR_BITS = 0.5, 1.0
_PROMPTS = 4


def _tolerance(graph: Graph) -> float:
    if str(graph.quantization):
        return _EIGHT_BITS if graph.quantization.quant_algo in (None, "FP8", "W8A16") else _FOUR_BITS
    return _ROUNDINGS * roundoff(torch.bfloat16 if graph.dtype == "bfloat16" else torch.float16)  # TF32 is as coarse


def _graphs(engine: Engine) -> dict[str, Graph]:
    graph = read_graph(engine.config | {"max_attention_window": engine.stated_windows}, engine.path)
    if not engine.encoder_limits:
        return {"": graph}
    file = File.at(engine.path / "encoder" / "config.json")
    return {"encoder": read_graph(read_json(file)["pretrained_config"], file), "decoder": graph}


def check_engine(verifier: Verifier, path: Path, with_adapter: bool) -> None:
    engine, result = open_engine(path), verifier.result
    graphs = _graphs(engine)
    graph = list(graphs.values())[-1]
    result.quantization = str(graph.quantization) or None
    runnable = verifier.check_engine_settings({name: part.spec for name, part in graphs.items()})
    tokenizer = folder_tokenizer(path, {})
    verifier.check_tokenizer(tokenizer)
    if not runnable:
        return
    verifier.check_vocabulary(graph.spec.vocab, tokenizer)
    longest = min((engine.encoder_limits or engine.limits).max_input_len, engine.limits.max_seq_len - 1)
    sample = verifier.sample(graph.spec.vocab, min(longest, graph.spec.context))
    adapter, tolerance = 0 if with_adapter else None, _tolerance(graph)
    with EngineRunner(path) as runner:
        # A decoder's engine takes one token as its prompt, so it gives no logits for a whole text.
        if runner.has_logits and not engine.encoder_limits:
            what, error = "logits are", _compare_logits(verifier, runner, sample, adapter)
        else:
            what, error = "greedy choices are", _compare_choices(verifier, runner, sample, adapter)
    if not error <= tolerance:
        result.failures.append(
            f"the engine's {what} {error:.2g} standard deviations from the original's, and rounding explains "
            f"{tolerance:.2g} at most. Verify its checkpoint to see whether a layer or the build is at fault"
        )


def _original_logits(verifier: Verifier, inputs: list[Tensor], vocab: int) -> Iterator[tuple[range, Tensor]]:
    """Blocks of the vocabulary, at every position of the last stack's input."""
    memory = None
    stacks: list[LayerStack] = list(verifier.stacks.values())
    for stack, ids in zip(stacks, inputs, strict=True):
        hidden, step = stack.begin(ids, memory)
        for index in range(stack.sizes.layers):
            hidden = stack.layer(index)(hidden, step, Probe())
        memory = stack.final_norm(hidden)
    assert memory is not None
    normed = memory.flatten(0, -2)
    for tokens in row_blocks(range(min(vocab, verifier.last.sizes.vocab)), len(normed), LOGITS_AT_ONCE):
        yield tokens, verifier.last.logits(normed, tokens)


def _compare_logits(verifier: Verifier, runner: EngineRunner, sample: Sample, adapter: int | None) -> float:
    found = torch.cat([torch.from_numpy(runner.logits(row, adapter=adapter)) for row in sample.rows])
    comparison = LogitComparison(torch.tensor(sample.targets()).flatten())
    for tokens, expected in _original_logits(verifier, [torch.tensor(sample.rows)], found.shape[1]):
        comparison.add(found[:, as_slice(tokens)], expected)
    verifier.result.logits = comparison.result()
    return verifier.result.logits.relative_error


def _compare_choices(verifier: Verifier, runner: EngineRunner, sample: Sample, adapter: int | None) -> float:
    """The original scores the engine's own continuations, so that one near tie does not spoil all that follows."""
    text = [token for row in sample.rows for token in row]
    length = max(len(sample.rows[0]) // _PROMPTS, 1)
    prompts = [text[at : at + length] for at in range(0, len(text) - length + 1, length)]
    outputs = [runner.generate(prompt, length, adapter=adapter) for prompt in prompts]
    vocab = verifier.last.sizes.vocab
    chosen = torch.tensor([output + [-1] * (length - len(output)) for output in outputs])
    fed = chosen.clamp(0, vocab - 1)[:, :-1]
    *encoder, (ids, _) = verifier.inputs(replace(sample, rows=prompts))
    ids = torch.cat([ids[:, :1] if encoder else ids, fed], 1)
    targets = torch.cat([torch.full_like(ids[:, length:], -1), chosen], 1).flatten()
    summary = LogitSummary(targets)
    for _, block in _original_logits(verifier, [*(part for part, _ in encoder), ids], vocab):
        summary.add(block.cpu().double())
    made = targets >= 0
    shortfall = ((summary.best - summary.target_logit) / summary.spread)[made].square().mean().sqrt().item()
    verifier.result.greedy = GreedyAgreement(
        int(made.sum()), (summary.choice == targets)[made].double().mean().item(), shortfall
    )
    if not runner.engine.encoder_limits:
        verifier.result.notes.append(
            "The engine returns no logits, so only its greedy choices are judged. "
            "For a finer check, build it with `-- --gather_context_logits`."
        )
    return shortfall
