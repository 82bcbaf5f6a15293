"""ModelRunnerCpp, computed by the reference runtime. As on a GPU, a window exists only if it is passed here."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch

from trtllm_export.runtime.reference.graph import read_graph
from trtllm_export.runtime.reference.stack import ReferenceRunner, ReferenceStack
from trtllm_export.runtime.tensors import file_tensors

from . import check_windows, mpi_world_size, record, state

SAMPLING = {"top_k", "top_p", "temperature", "repetition_penalty", "random_seed", "no_repeat_ngram_size"}


def _load(folder, windows=None):
    engine = json.loads((folder / "config.json").read_text())
    check_windows(windows, engine)
    config = {**engine["pretrained_config"], "max_attention_window": windows}
    graph = read_graph(config, folder)
    files = [
        file_tensors(folder, f"rank{rank}.engine", rank, graph.stored_quantization)
        for rank in range(graph.tp * graph.pp)
    ]
    return engine["build_config"], ReferenceStack(graph, files, torch.device("cpu"))


class ModelRunnerCpp:
    @classmethod
    def from_dir(
        cls,
        engine_dir,
        *,
        rank=0,
        max_attention_window_size=None,
        is_enc_dec=False,
        cross_kv_cache_fraction=None,
        is_orchestrator_mode=False,
        max_tokens_in_paged_kv_cache=None,
        enable_chunked_context=False,
        multi_block_mode=None,
    ):
        record("from_dir", **{name: value for name, value in locals().items() if name != "cls"})
        if state()["fault"] == "oom":
            raise RuntimeError("CUDA runtime error in cudaMallocAsync: out of memory")
        assert is_enc_dec == (cross_kv_cache_fraction is not None)
        self, folder = cls(), Path(engine_dir)
        self.limits, self.decoder = _load(folder / "decoder" if is_enc_dec else folder, max_attention_window_size)
        self.input_limits, self.encoder = _load(folder / "encoder") if is_enc_dec else (self.limits, None)
        self.ranks = len(self.decoder.files)
        assert not is_enc_dec if is_orchestrator_mode else self.ranks == mpi_world_size()
        self.model = ReferenceRunner(self.decoder, self.encoder)
        self.session = SimpleNamespace(shutdown=lambda: record("shutdown"), can_enqueue_requests=lambda: rank == 0)
        return self

    def generate(
        self,
        batch_input_ids,
        *,
        max_new_tokens,
        end_id,
        return_dict,
        output_sequence_lengths,
        encoder_input_ids=None,
        stop_words_list=None,
        bad_words_list=None,
        lora_uids=None,
        **sampling,
    ):
        if not self.session.can_enqueue_requests():
            return []
        print("[TensorRT-LLM][INFO] a line of the log")
        record("generate", end_id=end_id, stops=stop_words_list, bad=bad_words_list, lora_uids=lora_uids, **sampling)
        assert set(sampling) <= SAMPLING and return_dict and output_sequence_lengths
        assert (encoder_input_ids is None) == (self.encoder is None)
        assert all(int(uid) < len(self.limits["lora_config"]["lora_dir"]) for uid in lora_uids or ())
        (ids,) = (tensor.tolist() for tensor in batch_input_ids)
        prompt = encoder_input_ids[0].tolist() if self.encoder else ids
        if len(prompt) > self.input_limits["max_input_len"] or len(ids) > self.limits["max_input_len"]:
            raise RuntimeError("Maximum input length exceeds the engine or specified limit")
        if len(ids) + max_new_tokens > self.limits["max_seq_len"]:
            raise RuntimeError("Maximum input length + maximum new tokens exceeds the engine or specified limit")

        with torch.inference_mode():
            self.model.start_token = ids[0]
            logits, advance = self.model.start([prompt] if self.encoder else [ids[:1]])
            rows = [logits[0], *(advance(torch.tensor([token]))[0] for token in ids[1:])]
            tokens, row = list(ids), rows[-1]
            generator = torch.Generator().manual_seed(sampling.get("random_seed", 0))
            for _ in range(max_new_tokens):
                best = row.topk(sampling["top_k"] or len(row))
                chances = (best.values / sampling.get("temperature", 1)).softmax(0)
                token = int(best.indices[torch.multinomial(chances, 1, generator=generator)])
                if token == end_id:
                    break
                tokens.append(token)  # a stop word stays in the output; the end token does not
                if any(tokens[len(ids) :][-len(word) :] == word for word in (stop_words_list or [[]])[0]):
                    break
                row = advance(torch.tensor([token]))[0]
        padding = [end_id] * (self.limits["max_seq_len"] - len(tokens))
        output = {"output_ids": torch.tensor([[tokens + padding]]), "sequence_lengths": torch.tensor([[len(tokens)]])}
        if self.limits["gather_context_logits"]:
            output["context_logits"] = [torch.nn.functional.pad(torch.stack(rows), (0, -len(row) % self.ranks))]
        return output
