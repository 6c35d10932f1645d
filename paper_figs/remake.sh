#!/usr/bin/env bash
# Remake result files: paper_figs/remake.sh NAME... Each NAME is a function below, and a file in results/.
# Run it in a scratch folder that holds the data/ described in README.md here, with nothing else running.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
model=ibm-granite/granite-3.1-1b-a400m-instruct
small=HuggingFaceTB/SmolLM2-135M-Instruct
prose=(--text data/wikitext2_test_raw.txt)
windows=("${prose[@]}" --windows 4 --stride 80000)
best=granite-best.toml
cp "$here/../configs/$best" .

# README.md here says what LLAMA, IK_LLAMA and IK_VARIED hold.
speed() {
    mkd bench speed --json --llama-bench "$LLAMA/llama-batched-bench" --ik-bench "$IK_LLAMA/llama-batched-bench" \
        --recipe $best --recipe fp8/int4,kv=fp8 --gguf "$LLAMA/Q5_K_M.gguf" \
        --recipe int8,kv=int8 --recipe int4,rest=int4,kv=fp8 \
        --gguf "$LLAMA/Q8_0.gguf" --gguf "$LLAMA/Q4_K_M.gguf" --gguf "$LLAMA/Q4_0.gguf" \
        --load 1x32 --load 8x32 --load 32x32 --load 1x512
}
drafts() { PYTHONPATH="$here/.." python -m paper_figs.drafts data "$LLAMA"; }
tiers() { PYTHONPATH="$here/.." python -m paper_figs.tiers data "$LLAMA"; }
trace_hits() { python "$here/trace_hits.py" data/mooncake_conversation_trace.jsonl; }
varied_tokens() {
    mkd bench speed --json --ik-bench "$IK_VARIED/llama-batched-bench" --gguf "$LLAMA/Q5_K_M.gguf" --recipe $best \
        --load 8x32 --load 32x32
}
resident() {
    mkd quantize $model best --config $best >&2
    mkd quantize $model defaults >&2
    python "$here/resident.py" "$LLAMA" "$IK_LLAMA" best defaults
}
backends() { mkd bench speed --json --backend native --backend xla --load 1x32; }
kv_32() { mkd bench kv --json --bf16-requests 32 --context 48 --steps 16; }
kv_4() { mkd bench kv --json --bf16-requests 4 --context 256; }
kv_long() { mkd bench speed --json --decode int4,kv=bf16 --decode int4,kv=fp8 --load 1x4096 --steps 64; }
recent_speed() {
    mkd bench speed --json --decode int4,kv=fp8 --decode int4,kv=int4,kv_recent=128 --decode int4,kv=int4 --load 1x4096 --steps 64
}
weights() { mkd bench weights --json --load 1x512 --load 32x16 --load 64x16 --steps 16; }
nvfp4_speed() {
    mkd bench speed --json --recipe fp8/int4,kv=fp8 --recipe fp8/nvfp4,kv=fp8 \
        --recipe int4,rest=int4,kv=fp8 --recipe nvfp4,rest=nvfp4,kv=fp8 --load 1x32 --load 8x32
}
integrity() { mkd bench integrity --json --load 1x128 --load 32x32; }
serving() { mkd bench serve --json --repeats 9; }
agents() { python "$here/agents.py" $model; }
hostile() { python "$here/hostile.py" $model; }
overheads() { python "$here/overheads.py"; }
pools() { python "$here/pools.py" $small; }
idle() { python "$here/idle.py"; }
scoring() { python "$here/scoring.py" $small $model; }
load() { python "$here/load.py" $small; }
cluster() { (cd "$here/.." && python -m tests.cluster $small); }
store_soak() { (cd "$here/.." && python -m tests.store_soak); }
soak() { (cd "$here/.." && python -m tests.churn); }
soak_recurrent() { (cd "$here/.." && python -m tests.churn --model kimi_linear --faults 2000 --reallocations 20000); }
loading() { python "$here/loading.py"; }
first_token() { python "$here/first_token.py" ${OTHER:+"$OTHER"}; }

launches_granite() { mkd bench launches granite --whole --json; }
launches_qwen3_a100() { mkd bench launches qwen3-30b --device a100 --whole --json; }
launches_qwen3_l4() { mkd bench launches qwen3-30b --device l4 --whole --json; }
launches_kimi() { mkd bench launches kimi-k2.6 --whole --json; }
launches_glm() { mkd bench launches glm-5.2 --whole --json; }
launches_kimi_split() { mkd bench launches kimi-k2.6 --kv-sharding tokens --whole --json; }
launches_glm_split() { mkd bench launches glm-5.2 --kv-sharding tokens --whole --json; }
launches_glm_mtp() { mkd bench launches glm-5.2 --mtp-drafts 3 --rows 32 --whole --json; }
compiled() { (cd "$here/.." && JAX_PLATFORMS=cpu python -m tests.kernels.whole_steps "$@"); }
whole_steps() { compiled granite qwen3-30b kimi-k2.6{,-split} glm-5.2{,-published,-split}; }
whole_step_int4() { compiled kimi-k2.6-split-int4; }
whole_steps_recurrent() { compiled kimi-linear glm-5.3-flash; }
kernel_resources() { (cd "$here/.." && JAX_PLATFORMS=cpu python -m tests.kernels.resources); }
emulated_model() { (cd "$here/.." && JAX_PLATFORMS=cpu python -m tests.kernels.emulated_model); }
startup() { python "$here/startup.py"; }

formats() {
    mkd eval $model --json "${windows[@]}" --recipe bf16/bf16,kv=fp8 \
        --recipe fp8 --recipe fp8/fp8,kv=fp8 --recipe fp8/int4,kv=fp8 --recipe fp8/int4,kv=fp8,group=128 \
        --recipe fp8/nvfp4,kv=fp8 --recipe fp8/int4,rest=int4,kv=fp8 --recipe int4,rest=int4,kv=fp8 \
        --recipe int8,kv=int8 --recipe $best
}
integer_formats() {  # with exact activations, so that each row shows one format's own loss
    local int8=int8,kv=f32,activations=f32 rest=rest=int8,kv=int8,activations=f32
    python "$here/texts.py" data .
    mkd quantize $model balanced --prefill bf16,kv=f32 --decode bf16,kv=int4 --calibrate calibration.jsonl \
        --calibration-tokens 2048 >&2
    mkd eval $model --json "${windows[@]}" --no-floor --recipe bf16,kv=f32/bf16,kv=int8 \
        --recipe "bf16,kv=f32/bf16,kv=int8,*.values=int4" --recipe bf16,kv=f32/bf16,kv=int4 --recipe balanced \
        --recipe $int8 --recipe $int8/int4,$rest --recipe $int8/uint4,$rest \
        --recipe "$int8/int4,$rest,*.expert_down=int8"
}
sensitivity() {  # its recipe is configs/granite-best.toml
    python "$here/texts.py" data .
    mkd eval $model --json --text choosing.jsonl --windows 12 --sensitivity --budget 1026MiB --out best.toml
}
packed() {  # ORACLE is a Python with what make_packed.py needs
    local kinds=(ct-fp8-channel ct-int8-channel ct-int4-zeros ct-nvfp4 gptq-ordered awq modelopt-fp8)
    "$ORACLE" "$here/../tests/reference/make_packed.py" $small data/wikitext2_test_raw.txt packed "${kinds[@]}" >&2
    python "$here/packed.py" "${kinds[@]/#/packed/}"
}
exports() {
    python "$here/texts.py" data .
    local both=(--prefill int4,kv=fp8 --decode int4,kv=fp8)
    mkd quantize $small small-calibrated "${both[@]}" --calibrate calibration.jsonl --calibration-tokens 4096 >&2
    python "$here/exports.py" "$ORACLE" small-calibrated data/wikitext2_test_raw.txt
}
llama_cpp_kl() { python "$here/llama_cpp_kl.py" "$LLAMA" data/wikitext2_test_raw.txt; }
extending() { python "$here/extending.py" data/wikitext2_test_raw.txt; }
position() {
    mkd eval $model --json "${prose[@]}" --no-floor --recipe bf16 --recipe bf16/bf16,kv=fp8 --windows 3 \
        --length 128 --position 256 --position 1024 --position 4096 --position 8064
}
# Caches beside exact weights. The prefill is spelled as the float32 reference's is, so each prompt is computed once.
exact=bf16,kv=f32,activations=f32
caches=(--recipe $exact/bf16,kv=fp8 --recipe $exact/bf16,kv=int4 --recipe $exact/bf16,kv=int4,kv_recent=128 --recipe balanced-recent)
with_caches() {
    python "$here/texts.py" data .
    printf 'max_context = 9472\nmax_batch = 1\n' > long.toml
    [[ -d balanced-recent ]] || mkd quantize $model balanced-recent --prefill $exact --decode bf16,kv=int4,kv_recent=128 \
        --calibrate calibration.jsonl --calibration-tokens 2048 >&2
    mkd eval $model --json "${caches[@]}" "$@"
}
recent_on() { with_caches --config long.toml --no-floor --windows 3 --length 512 --position 2048 --position 8064 --text "$1"; }
recent_prose() { recent_on data/wikitext2_test_raw.txt; }
recent_chat() { recent_on long_chat.jsonl; }
recent_code() { recent_on code.jsonl; }
needle() {
    with_caches --config long.toml --recipe $exact/bf16,kv=bf16 --recipe "$exact/bf16,kv=int8,*.values=int4,kv_recent=128" \
        --needle "${prose[@]}" --context 2048 --context 8192 --needles 32 --haystacks 1
}
recent_tool_calls() {
    python "$here/tool_cases.py" > cases.jsonl
    with_caches --tools cases.jsonl
}
calibrate_into() {  # the report, with the machine in place of the path
    python "$here/texts.py" data .
    mkd quantize $model "$@" --json --calibrate calibration.jsonl | python -c '
import json, sys
from mkd.bench import machine
report = json.load(sys.stdin)
del report["path"]
print(json.dumps(report | {"machine": machine.describe()}))'
}
# It writes the checkpoint that the next three results need.
best_calibration() { calibrate_into best-calibrated --config $best; }
best_on() { mkd eval $model --json --no-floor --recipe $best --recipe best-calibrated "$@"; }
best_prose() { best_on "${windows[@]}"; }
best_chat() { best_on --text chat.jsonl --windows 24; }
best_code() { best_on --text code.jsonl --windows 8; }
calls_with() {
    python "$here/tool_cases.py" > cases.jsonl
    mkd eval $model --json --tools cases.jsonl "$@"
}
tool_calls() {
    calls_with --recipe fp8 --recipe fp8/fp8,kv=fp8 --recipe fp8/int4,kv=bf16 --recipe fp8/int4,kv=fp8 --recipe $best
}
held_tool_calls() { calls_with --hold-tool-calls --recipe fp8 --recipe fp8/int4,kv=fp8 --recipe $best; }
tasks() {
    calibrate_into calibrated >&2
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
