"""The names, arguments, flags and routes that the released docs show. Anything else may change.

Add to these lists when the docs show more. Take from them only with an upgrade step in CHANGELOG.md.
The stored checkpoint formats are held by test_checkpoints.py.
"""

import ast
import inspect
import pkgutil

import pytest
import typer

import mkd
from mkd import cli
from mkd.engine.options import Options
from mkd.scheduler.settings import Settings
from tests.models import tiny

# Each is a call as a user may write it. `_` is an argument that the docs give only by its place, and `...`
# a value that they do not give as the default.
CALLS = """
mkd.Engine.load(_)
mkd.Engine.random(config, seed=0)
mkd.Engine.from_model(model)
mkd.Engine.generate(self, _, n=None)
mkd.Engine.chat(self, messages, template=None)
mkd.Engine.stream(self, prompt)
mkd.Engine.stream_events(self, prompt)
mkd.Engine.score(self, prompt, _, logits=False)
mkd.Engine.tokenize(self, prompt)
mkd.Engine.read(self, prompt, template=None, tools=None, tool_choice=None, response_format=None)
mkd.Engine.read(self, prompt, parallel_tool_calls=None, hold_tool_calls=None)
mkd.Engine.prepare(self, prompt, forced=..., unspoken=..., observe=..., group=..., affinity=...)
mkd.Engine.submit(self, prompt)
mkd.Engine.as_finished(self, requests)
mkd.Engine.wait(self, request)
mkd.Engine.cancel(self, request)
mkd.Model.load(_)
mkd.Model.random(_)
mkd.Model.with_kv(self, prefill=..., decode=..., kv_recent=..., state=...)
mkd.Model.save(self, out)
mkd.Model.prepared(self)
mkd.Model.with_kv_sharding(self, _)
mkd.Model.with_weights(self, prefill=..., decode=...)
mkd.Precision(weights, kv="bf16", rest=None, group=32, activations="auto", overrides={}, kv_recent=0)
mkd.Precision(weights, state="f32")
mkd.new_cache(weights, pages, page_size=64, slots=8)
mkd.prefill_step(weights, cache, table, tokens, sampler=None, every_position=False)
mkd.decode_step(weights, cache, table, tokens, sampler=None)
mkd.export_pages(source, table, entries, destination)
mkd.import_pages(cache, handoff, pages, generations)
mkd.token_hash(tokens, positions, phase)
mkd.PageTable(pages, generations, digests, starts, counts)
mkd.Sequences(cache, max_context=...)
mkd.Sequences.free(self, sequence)
mkd.Sequences.for_prefill(self, _, chunk=1)
mkd.Sequences.for_decode(self, _)
mkd.Sequences.fork(self, cache, sequence)
mkd.Sequences.truncate(self, cache, sequence, length)
mkd.Sequences.send(self, cache, sequence, destination)
mkd.Sequences.receive(self, _, sent)
mkd.Sequences.tokens(self, sequence)
mkd.Sequences.table(self, sequences)
mkd.inspect(_, _, _)
mkd.forward(weights, tokens, activations=None, page_size=64)
mkd.read_profile(_)
mkd.quantize(model, out, prefill=..., decode=..., calibrate=...)
mkd.export(model, out)
mkd.plan(_, device=..., gpus=..., weights=..., rest=..., kv=..., overrides=..., kv_sharding=...)
mkd.plan_deployment(_, requests_per_second=..., prompt_tokens=..., output_tokens=..., gpus=...)
mkd.plan_deployment(_, trace=..., host_kv_memory=..., kv_store_size=...)
mkd.plan_cache(model, trace)
mkd.Gpu(name=..., memory=..., bandwidth_tb_s=..., bf16_tflops=..., fp8_tflops=..., link_gb_s=...)
mkd.faults.inject(_, _, _)
mkd.evaluate.text(model, file, recipes)
mkd.evaluate.tasks(model, names, recipes)
mkd.evaluate.tools(model, file, recipes)
mkd.evaluate.needle(model, recipes, file=..., contexts=...)
mkd.evaluate.sensitivity(model, file)
mkd.evaluate.TextReport.difference(self, recipe, baseline)
mkd.evaluate.SensitivityReport.recipe(self, budget)
mkd.evaluate.SensitivityReport.to_toml(self, budget)
mkd.formats.quantize(_, _)
mkd.formats.Simulated(_, _, bits=...)
mkd.formats.Simulated.at(self, _)
mkd.formats.CachePolicy(_, _, bits=..., before_rope=False)
mkd.formats.Stored(dtype, columns=1, rows=1, count=1)
mkd.formats.Pages.read(self, page_ids)
mkd.backends.get(name)
pallas_kernels.IntegerPages(codes, scales)
pallas_kernels.arrange_scales(_)
pallas_kernels.matmul(x, weights, scales, block_rows=128, interpret=False)
pallas_kernels.fp8_matmul(x, weights, scales, block_rows=128, interpret=False)
pallas_kernels.grouped_matmul(x, weights, scales, experts, block_rows=128, interpret=False)
pallas_kernels.grouped_fp8_matmul(x, weights, scales, experts, block_rows=128, interpret=False)
pallas_kernels.paged_attention(_, keys, values, table, lengths, scale=..., splits=..., with_log_totals=False)
pallas_kernels.prefill_attention(_, keys, values, table, starts, counts, scale=..., splits=...)
pallas_kernels.latent_attention(_, pages, table, lengths, scale=..., value_width=..., splits=...)
pallas_kernels.latent_prefill_attention(_, pages, table, starts, counts, scale=..., value_width=...)
pallas_kernels.latent_share_attention(_, pages, table, lengths, scale=..., value_width=...)
pallas_kernels.selected_attention(_, pages, slots, counts, scale=..., value_width=..., with_log_totals=False)
""".strip().splitlines()

# The attributes and fields of each module and class, beside those above.
NAMES = {
    "mkd": """
        CapacityError CheckpointError Completion DeploymentPlan Event FAULT_KINDS Fault Inspection MkdError
        MkdWarning OptionError PageFault Plan Request RequestError Sampler Score Stats ToolCall CachePlan
    """,
    "mkd.Engine": """
        model options sizes prefill_weights decode_weights queue_room step step_events warmup stats pages
        describe flush has_idle_work
    """,
    "mkd.Model": "config recipe tokenizer identity prefill_weights decode_weights",
    "mkd.Completion": """
        text reasoning_content tool_calls message token_ids logprobs token_times prompt_token_ids faults
        finish_reason top_logprobs
    """,
    "mkd.Event": """
        request token_ids logprobs text reasoning_content tool_calls observations finish_reason top_logprobs
    """,
    "mkd.Score": "token_ids logprobs logits",
    "mkd.Stats": """
        prefix_hit_tokens preemptions faults failed_prefills saturated_values underflowed_values
        host_hit_tokens store_hit_tokens host_kv_bytes damaged_pages store_failures unstored_pages
        idle_prefill_tokens
    """,
    "mkd.Fault": "kind stage page expected found",
    "mkd.ToolCall": "id name arguments",
    "mkd.Inspection": "tokens phases logits hidden experts shares kv",
    "mkd.Sequences": "new free_pages",
    "mkd.Plan": "weight_bytes kv_tokens concurrent_requests to_dict",
    "mkd.faults": "KINDS",
    "mkd.evaluate.SensitivityReport": "figure",
    "mkd.evaluate.NeedleReport": "rows figure to_dict",
    "mkd.bench.profile.Profile": "seconds save_timeline",
    "mkd.formats.Cached": "keys values kept positions position queries layer replace",
    "mkd.formats": "WeightFormat",
    "mkd.formats.KvFormat": "arrays encode decode largest takes_stored_scales",
    "mkd.formats.Matrix": "codes scales format shape backend arrays dequantize replace",
    "mkd.backends": "Declined",
    "mkd.bench.shapes": "GLM_5_2 KIMI_K2_6 TINY",
}

BACKEND_PARTS = """
    matmul experts write attend route select add_norm rms_norm rotate exp row_sum arrange page_layout empty
    fastest_activations
"""

OPTIONS = {
    **dict.fromkeys(["prefill", "decode", "kv_memory", "prefill_kv_memory", "max_context", "prefill_chunk"]),
    **dict.fromkeys(["prefill_budget", "mesh", "prefill_mesh", "kv_sharding", "prefill_api_key", "revision"]),
    **dict.fromkeys(["draft", "draft_tokens", "host_kv_memory", "kv_store", "kv_store_size"]),
    "kv_store_timeout": 2,
    "prefill_replies": False,
    "max_batch": None,  # the engine chooses it, and a test below holds it to the documented 64
    "max_queue": 4096,
    "page_size": 64,
    "step_shapes": "auto",
    "backend": "auto",
    "overlap": True,
    "prefix_cache": True,
    "progress": True,
    "integrity": "full",
    "on_fault": "abort",
    "role": "both",
    "prefill_urls": (),
    "prefill_timeout": 30,
    "transfer_host": "127.0.0.1",
}
SETTINGS = {
    "max_tokens": 256,
    "temperature": 0,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "seed": None,
    "logit_bias": (),
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "stop": (),
    "stop_token_ids": (),
    "ignore_eos": False,
    "cache_salt": "",
}

FLAGS = {
    "generate": "--model -m --raw --input --output --resume --config --prefill --decode --backend --json",
    "chat": "--config --draft --draft-tokens --no-prefill-replies",
    "plan": """
        --device --gpus --weights --rest --kv --override --memory-fraction --kv-sharding --prefill --config
        --requests-per-second --prompt-tokens --output-tokens --first-token-seconds --token-seconds
        --prefill-tokens-per-second --draft --json --trace --host-kv-memory --kv-store-size --plot
        --kv-recent
    """,
    "quantize": """
        --config --prefill --decode --calibrate --calibration-tokens --calibration-steps --draft --json
    """,
    "export": "--decode --kv --config --json",
    "eval": """
        --text --tasks --tools --recipe --position --sensitivity --narrow --wide --budget --out --plot --data
        --limit --hold-tool-calls --config --backend --json --needle --context --needles --haystacks --seed
    """,
    "serve": """
        --host --port --api-key --name --max-body --max-reply --client-timeout --no-model-defaults
        --drain-seconds --no-warmup --config --max-queue --role --prefill-url --host-kv-memory --kv-store
        --kv-store-size --no-prefill-replies
    """,
    "bench speed": """
        --model -m --config --decode --prefill --recipe --backend --load --llama-bench --ik-bench --gguf
        --json
    """,
    "bench kv": "--config --json",
    "bench weights": "--config --json",
    "bench integrity": "--config --json",
    "bench serve": "--config --json",
    "bench load": """
        --config --url --api-key --rate --prompt-tokens --output-tokens --trace --plot --json --scale --speed
        --requests
    """,
    "bench kernels": "--rehearse --output --json",
    "bench launches": "--rows --gpus --decode --kv-sharding --backend --whole --list --json",
}

ROUTES = (
    "POST /v1/completions",
    "POST /v1/chat/completions",
    "GET /v1/models",
    "GET /health",
    "GET /metrics",
)


@pytest.mark.parametrize("written", CALLS, ids=lambda written: written.partition("(")[0])
def test_a_call_takes_the_arguments_that_the_docs_show(written):
    if written.startswith("pallas_kernels"):
        pytest.importorskip("jax", minversion="0.11.2")
    call = ast.parse(written, mode="eval").body
    signature = inspect.signature(pkgutil.resolve_name(ast.unparse(call.func)))
    places = [argument.id for argument in call.args]
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    signature.bind(*places, **keywords)
    assert all(shown in ("_", name) for shown, name in zip(places, signature.parameters, strict=False))
    for name, shown in keywords.items():
        default = signature.parameters[name].default
        assert shown is ... or default == shown, name


@pytest.mark.parametrize("path", NAMES)
def test_a_module_or_class_has_the_names_that_the_docs_show(path):
    owner = pkgutil.resolve_name(path)
    fields = [name for kind in getattr(owner, "__mro__", ()) for name in inspect.get_annotations(kind)]
    assert not set(NAMES[path].split()) - {*dir(owner), *fields}


def test_a_request_and_weights_have_the_names_that_the_docs_show():
    llm = tiny()
    request = llm.prepare([1], max_tokens=2)
    shown = {"text", "token_ids", "logprobs", "cached_tokens", "finish_reason", "observations", "faults"}
    assert not [name for name in shown if not hasattr(request, name)]
    matrix = llm.decode_weights.layers[0]["expert_up"]
    assert matrix.format == "int4" and callable(llm.decode_weights.with_tensors)


@pytest.mark.parametrize("part", BACKEND_PARTS.split())
def test_each_part_of_a_backend_can_be_replaced(part):
    plain = mkd.backends.get("xla")
    assert plain.replace(name="mine", **{part: lambda *arguments: None}).name == "mine"


@pytest.mark.parametrize(("kind", "defaults"), [(Options, OPTIONS), (Settings, SETTINGS)])
def test_options_and_settings_keep_their_names_and_defaults(kind, defaults):
    assert defaults.items() <= vars(kind.parse(dict.fromkeys(defaults))).items()


@pytest.mark.parametrize("memory", [None, "64KiB"])
def test_an_engine_runs_64_requests_at_once_by_default_whatever_its_pool(memory):
    assert tiny(max_batch=None, kv_memory=memory).sizes.max_batch == 64


@pytest.mark.parametrize("path", FLAGS)
def test_a_command_has_the_flags_that_the_docs_show(path):
    command = typer.main.get_command(cli.app)
    for name in path.split():
        command = command.commands[name]
    flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
    assert not set(FLAGS[path].split()) - flags


def test_the_server_has_the_routes_that_the_docs_show():
    from mkd.server.running import create_server

    paths = create_server(tiny(), "tiny").config.app.openapi()["paths"]
    assert not set(ROUTES) - {f"{method.upper()} {path}" for path in paths for method in paths[path]}
