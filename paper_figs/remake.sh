#!/usr/bin/env bash
# Remake result files: paper_figs/remake.sh NAME... Each NAME is a function below, and a file in results/.
# Run it in a scratch folder that holds the data/ described in README.md here, with nothing else running.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
model=ibm-granite/granite-3.1-1b-a400m-instruct
small=HuggingFaceTB/SmolLM2-135M-Instruct
prose=(--text data/wikitext2_test_raw.txt)
plain_and_calibrated=(--no-floor --recipe fp8/int4,kv=fp8 --recipe calibrated)

speed() {  # README.md here says what LLAMA and IK_LLAMA hold
    mkd bench speed --json --llama-bench "$LLAMA/llama-batched-bench" --ik-bench "$IK_LLAMA/llama-batched-bench" \
        --gguf "$LLAMA/Q4_0.gguf" --gguf "$LLAMA/Q5_K_M.gguf" \
        --prefill fp8 --decode int4,kv=fp8 --prefill int4,rest=int4 --decode int4,rest=int4,kv=fp8 \
        --load 1x32 --load 8x32 --load 32x32 --load 1x512 --load 1x4096
}
backends() { mkd bench speed --json --backend native --backend xla --load 1x32; }
kv_32() { mkd bench kv --json --bf16-requests 32 --context 48 --steps 16; }
kv_4() { mkd bench kv --json --bf16-requests 4 --context 256; }
kv_long() { mkd bench speed --json --decode int4,kv=bf16 --decode int4,kv=fp8 --load 1x4096 --steps 64; }
weights() { mkd bench weights --json --load 1x512 --load 32x16 --load 64x16 --steps 16; }
integrity() { mkd bench integrity --json --load 1x128 --load 32x32; }
serving() { mkd bench serve --json; }
overheads() { python "$here/overheads.py"; }
pools() { python "$here/pools.py" $small; }
idle() { python "$here/idle.py"; }
load() { python "$here/load.py" $small; }
cluster() { (cd "$here/.." && python -m tests.cluster $small); }
soak() { (cd "$here/.." && python -m tests.churn); }

launches_granite() { mkd bench launches granite --whole --json; }
launches_kimi() { mkd bench launches kimi-k2.6 --whole --json; }
launches_glm() { mkd bench launches glm-5.2 --whole --json; }
startup() { python "$here/startup.py"; }

formats() {
    mkd eval $model --json "${prose[@]}" --windows 4 --stride 80000 --recipe bf16/bf16,kv=fp8 \
        --recipe fp8 --recipe fp8/fp8,kv=fp8 --recipe fp8/int4,kv=fp8 --recipe fp8/int4,kv=fp8,group=128 \
        --recipe fp8/nvfp4,kv=fp8 --recipe fp8/int4,rest=int4,kv=fp8 --recipe int4,rest=int4,kv=fp8
}
sensitivity() {  # its recipe is configs/granite-best.toml
    python "$here/texts.py" data .
    mkd eval $model --json --text choosing.jsonl --windows 12 --sensitivity --budget 1000MiB --out best.toml
}
llama_cpp_kl() { python "$here/llama_cpp_kl.py" "$LLAMA" data/wikitext2_test_raw.txt; }
extending() { python "$here/extending.py" data/wikitext2_test_raw.txt; }
position() {
    mkd eval $model --json "${prose[@]}" --no-floor --recipe bf16 --recipe bf16/bf16,kv=fp8 --windows 3 \
        --length 128 --position 256 --position 1024 --position 4096 --position 8064
}
calibration() {  # writes the checkpoint that the results below need
    python "$here/texts.py" data .
    mkd quantize $model calibrated --json --calibrate calibration.jsonl | sed '/"path"/d'
}
held_out_prose() { mkd eval $model --json "${prose[@]}" "${plain_and_calibrated[@]}" --windows 8; }
held_out_chat() { mkd eval $model --json --text chat.jsonl "${plain_and_calibrated[@]}" --windows 24; }
held_out_code() { mkd eval $model --json --text code.jsonl "${plain_and_calibrated[@]}" --windows 8; }
tasks() {
    echo "page_size = 32" > small-pages.toml  # the choices of one question then share more of its prefix
    mkd eval $model --json --tasks gsm8k,arc_easy,arc_challenge,mmlu --data data --limit 300 \
        --config small-pages.toml --recipe fp8 --recipe fp8/fp8,kv=fp8 --recipe calibrated
}

for name in "$@"; do
    declare -F "$name" > /dev/null || { echo "no result is named $name" >&2; exit 2; }
    "$name" > "$name.partial"
    python -m json.tool --compact "$name.partial" "$here/results/$name.json"
    rm "$name.partial"
done
