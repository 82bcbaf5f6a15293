#!/usr/bin/env bash
# Convert, verify and run a checkpoint that NeMo wrote; then do the same with a trained model, if the hub is in reach.
set -euo pipefail
cd "$(dirname "$0")/.."
sample=tests/samples/llama2/nemo1.nemo
trained=HuggingFaceTB/SmolLM2-135M-Instruct
out=out/demo

run() {
    printf '\n$ trtllm-export'
    for word in "$@"; do [[ $word == *' '* ]] && printf ' "%s"' "$word" || printf ' %s' "$word"; done
    echo
    trtllm-export "$@"
}

run doctor
run inspect $sample
run convert $sample -o $out/sample --tp 2 --overwrite
run verify $out/sample --against $sample

echo
echo "Fetching $trained (270 MB)."
if trtllm-export inspect $trained > /dev/null; then
    run convert $trained -o $out/smollm2.nemo --overwrite
    run convert $out/smollm2.nemo -o $out/smollm2 --tp 3 --pp 2 --overwrite
    run verify $out/smollm2 --against $trained
    run generate $out/smollm2 --chat --greedy --max-new-tokens 40 "What is the capital of France?"
else
    echo "Offline, so the small sample answers instead. Its weights are random, and so is its text."
    run generate $out/sample --greedy --max-new-tokens 16 "Who are you?"
fi
