"""An engine's hits on a trace, scaled down, beside the planner's: python trace_hits.py TRACE."""

import json
import sys
from pathlib import Path

import mkd
from mkd.bench import arrivals, machine, shapes
from mkd.memory.trace import BLOCK_TOKENS, TraceHits, read_trace

SCALE, POOL_TOKENS = 64, 686_000
CACHE_TOKENS = (POOL_TOKENS, 1_370_000, 11_000_000, 50_000_000, 200_000_000)  # the last drops nothing
SHAPE = shapes.TINY["grouped"] | {"max_position_embeddings": 2048, "vocab_size": 256}


def main(path: Path) -> None:
    """One request at a time. A page is one of the trace's blocks, and host memory has what the pool lacks."""
    trace, model = read_trace(path), mkd.Model.random(SHAPE)
    prompts = [one.prompt for one in arrivals.from_trace(trace, model.config.vocab, 0, SCALE)]
    token_bytes, hits, rows = mkd.plan(SHAPE, kv="bf16").kv_bytes_per_token, TraceHits(trace), []
    for tokens in CACHE_TOKENS:
        llm = mkd.Engine.from_model(
            model,
            page_size=BLOCK_TOKENS // SCALE,
            prefill_kv_memory=POOL_TOKENS // SCALE * token_bytes,
            host_kv_memory=(tokens - POOL_TOKENS) // SCALE * token_bytes,
        )
        for prompt in prompts:
            assert llm.generate(prompt, max_tokens=1).finish_reason == "length"
        stats, asked = llm.stats(), sum(map(len, prompts))
        rates = {"engine": stats.prefix_hit_tokens / asked, "from_host": stats.host_hit_tokens / asked}
        rows.append({"cache_tokens": tokens, "planner": hits.rate(tokens), **rates})
        print(rows[-1], file=sys.stderr)
    print(json.dumps({"requests": len(trace), "scale": SCALE, "rows": rows, "machine": machine.describe()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
