// The XLA FFI entry points: they divide each operation into tasks for the thread pool.
// Shapes are checked by the Python module that calls them.
#include <vector>

#include "attention.h"
#include "delta_rule.h"
#include "gating.h"
#include "matmul.h"
#include "parallel.h"

namespace mkd {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using Output = ffi::ResultBuffer<ffi::F32>;
using U32 = ffi::Buffer<ffi::U32>;
using Spec = ffi::Span<const int64_t>;

// What a matrix's Spec lists.
enum { kFormat, kActivations, kScaleFormat, kCount, kRows, kColumns, kBlockRows, kBlockColumns, kGainDivides };

constexpr int64_t kArenaLine = 256;  // LINE in arena.py
constexpr int64_t kQueriesPerTask = 64;
constexpr int64_t kRoundingWork = 16;  // rounding a value takes about as long as this many multiply-adds
constexpr int64_t kStoringWork = 128;  // and storing one in a pool, where each may miss the cache

// The stack of matrices at `index` among an operation's. Each has three buffers, for its codes, scales, and zero
// points or gains, and `lines` says where in each buffer they start.
Matrix MatrixOf(const ffi::RemainingArgs& buffers, const U32& lines, int index, Spec spec) {
  const auto array = [&](int which) {
    const int at = 3 * index + which;
    return static_cast<const uint8_t*>(buffers.get<Any>(at)->untyped_data()) + lines.typed_data()[at] * kArenaLine;
  };
  return {array(0), array(1), array(2), reinterpret_cast<const float*>(array(2)), spec[kGainDivides] != 0,
          Format(spec[kFormat]), Format(spec[kScaleFormat]),
          spec[kRows], spec[kColumns], spec[kBlockRows], spec[kBlockColumns]};
}

// [B, M, K] by [B, N, K]. Rows of zeros, which is what padding is, are skipped.
ffi::Error MatMul(ffi::ThreadPool threads, F32 x, U32 lines, ffi::RemainingArgs buffers, Output out, Spec spec) {
  const Matrix stack = MatrixOf(buffers, lines, 0, spec);
  const int64_t rows = x.dimensions()[1];
  for (int64_t batch = 0; batch < x.dimensions()[0]; ++batch) {
    const Matrix w = stack[batch];
    const float* in = x.typed_data() + batch * rows * w.columns;
    float* result = out->typed_data() + batch * rows * w.rows;
    std::vector<int64_t> live;
    for (int64_t row = 0; row < rows; ++row) {
      const float* values = in + row * w.columns;
      if (std::any_of(values, values + w.columns, [](float value) { return value != 0; })) {
        live.push_back(row);
      } else {
        std::fill_n(result + row * w.rows, w.rows, 0.0f);
      }
    }
    const int64_t count = live.size(), lead = w.panels_to_prefetch();
    Activations rounded(count, Format(spec[kActivations]), w);
    ParallelFor(threads, count, count * w.columns * kRoundingWork,
                [&](int64_t i) { rounded.Set(i, in + live[i] * w.columns); });
    ParallelFor(threads, CeilDiv(count, kRowsPerPass) * w.panels(), count * w.rows * w.columns, [&](int64_t task) {
      const int64_t first = task / w.panels() * kRowsPerPass, panel = task % w.panels();
      MultiplyPanel(
          w, panel, lead, rounded, std::min(kRowsPerPass, count - first), [&](int64_t i) { return first + i; },
          [&](int64_t i) { return result + live[first + i] * w.rows + panel * kPanel; });
    });
  }
  return ffi::Error::Success();
}

// The (token, choice) pairs sorted by expert, and cut into runs that share one.
struct Routing {
  struct Run {
    int64_t expert, first, count;
  };
  std::vector<int64_t> pairs, tokens;
  std::vector<Run> runs;

  Routing(const int32_t* chosen, int64_t size, int64_t top_k, int64_t experts) {
    for (int64_t pair = 0; pair < size; ++pair) {
      if (chosen[pair] >= 0 && chosen[pair] < experts) pairs.push_back(pair);
    }
    std::stable_sort(pairs.begin(), pairs.end(), [&](int64_t a, int64_t b) { return chosen[a] < chosen[b]; });
    for (int64_t i = 0; i < int64_t(pairs.size()); ++i) {
      const int64_t expert = chosen[pairs[i]];
      tokens.push_back(pairs[i] / top_k);
      if (runs.empty() || runs.back().expert != expert || runs.back().count == kRowsPerPass) {
        runs.push_back({expert, i, 0});
      }
      ++runs.back().count;
    }
  }

  // How far ahead in the stack to prefetch, for a task that reads panels [begin, end) of each run's expert in turn.
  int64_t Ahead(const Run& run, const Matrix& w, int64_t lead, int64_t panel, int64_t begin, int64_t end) const {
    if (panel + lead < end || &run == &runs.back()) return lead;
    return lead + ((&run)[1].expert - run.expert) * w.panels() - (end - begin);
  }
};

ffi::Error Experts(ffi::ThreadPool threads, F32 x, S32 chosen, F32 gate_weights, U32 lines, ffi::RemainingArgs buffers,
                   Output out, Spec gate_spec, Spec up_spec, Spec down_spec, ffi::Span<const float> bounds) {
  const Gating gating = {bounds[0], bounds[1], bounds[2]};
  const Matrix gate = MatrixOf(buffers, lines, 0, gate_spec), up = MatrixOf(buffers, lines, 1, up_spec);
  const Matrix down = MatrixOf(buffers, lines, 2, down_spec);
  const int64_t tokens = chosen.dimensions()[0], top_k = chosen.dimensions()[1], width = down.columns;
  const Routing routing(chosen.typed_data(), tokens * top_k, top_k, gate_spec[kCount]);
  const int64_t pairs = routing.pairs.size(), runs = routing.runs.size(), work = pairs * width * down.rows;

  Activations inputs(tokens, Format(gate_spec[kActivations]), gate);
  const bool shares_inputs = inputs.Suit(Format(up_spec[kActivations]), up);
  Activations own_inputs(shares_inputs ? 0 : tokens, Format(up_spec[kActivations]), up);
  const Activations& up_inputs = shares_inputs ? inputs : own_inputs;
  ParallelFor(threads, tokens, tokens * gate.columns * kRoundingWork, [&](int64_t token) {
    inputs.Set(token, x.typed_data() + token * gate.columns);
    if (!shares_inputs) own_inputs.Set(token, x.typed_data() + token * gate.columns);
  });

  const int64_t gate_lead = gate.panels_to_prefetch(), down_lead = down.panels_to_prefetch();
  const std::unique_ptr<float[]> hidden(new float[pairs * gate.rows]);
  ParallelFor(threads, runs * gate.panels(), 2 * work, [&](int64_t task) {
    const Routing::Run& run = routing.runs[task / gate.panels()];
    const int64_t panel = task % gate.panels();
    auto token_of = [&](int64_t i) { return routing.tokens[run.first + i]; };
    float gates[kRowsPerPass][kPanel], ups[kRowsPerPass][kPanel];
    const int64_t ahead = routing.Ahead(run, gate, gate_lead, panel, 0, gate.panels());
    MultiplyPanel(gate[run.expert], panel, ahead, inputs, run.count, token_of, [&](int64_t i) { return gates[i]; });
    MultiplyPanel(up[run.expert], panel, ahead, up_inputs, run.count, token_of, [&](int64_t i) { return ups[i]; });
    for (int64_t i = 0; i < run.count; ++i) {
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        Store(&hidden[(run.first + i) * gate.rows + panel * kPanel + lane],
              gating(Load<Floats>(gates[i] + lane), Load<Floats>(ups[i] + lane)));
      }
    }
  });

  Activations rounded(pairs, Format(down_spec[kActivations]), down);
  ParallelFor(threads, pairs, pairs * width * kRoundingWork,
              [&](int64_t i) { rounded.Set(i, &hidden[i * gate.rows]); });

  // A task owns some output columns and adds the experts in rising order, the same in any batch.
  // Wide tasks read longer runs of memory, so they are as wide as leaves each thread two.
  int64_t panels_per_task = 1;
  while (down.panels() % (2 * panels_per_task) == 0 && down.panels() / panels_per_task >= 4 * threads.num_threads()) {
    panels_per_task *= 2;
  }
  ParallelFor(threads, down.panels() / panels_per_task, work, [&](int64_t task) {
    const int64_t begin = task * panels_per_task, end = begin + panels_per_task;
    for (int64_t token = 0; token < tokens; ++token) {
      std::fill_n(out->typed_data() + token * down.rows + begin * kPanel, panels_per_task * kPanel, 0.0f);
    }
    float results[kRowsPerPass][kPanel];
    for (const Routing::Run& run : routing.runs) {
      const Matrix w = down[run.expert];
      for (int64_t panel = begin; panel < end; ++panel) {
        MultiplyPanel(
            w, panel, routing.Ahead(run, w, down_lead, panel, begin, end), rounded, run.count,
            [&](int64_t i) { return run.first + i; }, [&](int64_t i) { return results[i]; });
        for (int64_t i = 0; i < run.count; ++i) {
          const Floats weight = Splat(gate_weights.typed_data()[routing.pairs[run.first + i]]);
          float* to = out->typed_data() + routing.tokens[run.first + i] * down.rows + panel * kPanel;
          for (int lane = 0; lane < kPanel; lane += kLanes) {
            Store(to + lane, MulAdd(Load<Floats>(results[i] + lane), weight, Load<Floats>(to + lane)));
          }
        }
      }
    }
  });
  return ffi::Error::Success();
}

Pages PagesOf(const Any& codes, const Any& scales, int64_t format, bool is_transposed) {
  const auto shape = codes.dimensions();
  const int64_t width = shape[is_transposed ? 2 : 3] * (IsFourBit(Format(format)) ? 2 : 1);
  return {static_cast<uint8_t*>(codes.untyped_data()), static_cast<uint16_t*>(scales.untyped_data()), Format(format),
          is_transposed, shape[1], shape[is_transposed ? 3 : 2], width};
}

// `layout` is the keys' format and whether they are transposed, and then the same for the values. Keys that
// lack a centre come with each page's place in its sequence, and the centre's amplitudes, phases and rates.
// `windows` and `spans` are as in `Rows`, or empty.
ffi::Error Attend(ffi::ThreadPool threads, F32 q, Any key_codes, Any key_scales, Any value_codes, Any value_scales,
                  S32 table, S32 starts, S32 counts, S32 windows, S32 spans, ffi::RemainingArgs centre,
                  Output out, Output logsumexp, Spec layout, float score_scale, float value_scale) {
  const Pages keys = PagesOf(key_codes, key_scales, layout[0], layout[1]);
  const Pages values = PagesOf(value_codes, value_scales, layout[2], layout[3]);
  const int64_t rows = q.dimensions()[0], tokens = q.dimensions()[1], heads = q.dimensions()[2];
  const int64_t group = heads / keys.heads, value_width = out->dimensions()[3];
  const int64_t blocks = CeilDiv(tokens * group, kQueriesPerTask);
  // The first position that a query sees, and the one after its last.
  const auto seen = [&](int64_t row, int64_t token) {
    int64_t begin = 0, end = starts.typed_data()[row] + token + 1;
    if (windows.element_count()) begin = std::max(begin, end - windows.typed_data()[row]);
    if (spans.element_count()) {
      const int32_t* span = spans.typed_data() + 2 * (row * tokens + token);
      begin = std::max(begin, span[0] * keys.page_size);
      end = std::min(end, span[1] * keys.page_size);
    }
    return std::pair(begin, end);
  };
  int64_t work = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t token = 0; token < counts.typed_data()[row]; ++token) {
      const auto [begin, end] = seen(row, token);
      work += std::max<int64_t>(end - begin, 0) * heads * (keys.width + value_width);
    }
  }
  std::fill_n(out->typed_data(), out->element_count(), 0.0f);
  std::fill_n(logsumexp->typed_data(), logsumexp->element_count(), -1e30f);
  ParallelFor(threads, rows * keys.heads * blocks, work, [&](int64_t task) {
    const int64_t row = task / blocks / keys.heads, head = task / blocks % keys.heads;
    const int64_t first = task % blocks * kQueriesPerTask;
    std::vector<Query> queries;
    for (int64_t i = first; i < std::min(first + kQueriesPerTask, counts.typed_data()[row] * group); ++i) {
      const int64_t token = i / group, at = (row * tokens + token) * heads + head * group + i % group;
      const auto [begin, end] = seen(row, token);
      if (begin >= end) continue;
      queries.push_back({q.typed_data() + at * keys.width, out->typed_data() + at * value_width,
                         logsumexp->typed_data() + at, begin, end});
    }
    if (queries.empty()) return;
    KeyCentre own_centre;
    if (!centre.empty()) {
      own_centre = {centre.get<S32>(0)->typed_data() + row * table.dimensions()[1],
                    centre.get<F32>(1)->typed_data() + head * keys.width,
                    centre.get<U32>(2)->typed_data() + head * keys.width,
                    centre.get<U32>(3)->typed_data() + head * keys.width};
    }
    Attention(keys, values, value_width, std::move(queries), own_centre)
        .Run(table.typed_data() + row * table.dimensions()[1], head, score_scale, value_scale);
  });
  return ffi::Error::Success();
}

// Stores x [tokens, heads, width] in a pool, and returns how many values were clipped.
int32_t StoreVectors(ffi::ThreadPool& threads, const Pages& pool, int64_t pool_size, F32 x, S32 pages, S32 slots,
                     float scale) {
  std::atomic<int32_t> clipped{0};
  ParallelFor(threads, pool.heads, x.element_count() * kStoringWork, [&](int64_t head) {
    for (int64_t token = 0; token < x.dimensions()[0]; ++token) {
      const int64_t page = pages.typed_data()[token];
      if (page < 0 || page >= pool_size) continue;
      const float* from = x.typed_data() + (token * pool.heads + head) * pool.width;
      if (const int count = pool.Write(page, head, slots.typed_data()[token], from, scale)) clipped += count;
    }
  });
  return clipped;
}

// The pool's arrays come last, and the results alias them: codes, and perhaps scales. `layout` is its format and
// whether it is transposed.
ffi::Error Write(ffi::ThreadPool threads, F32 x, S32 pages, S32 slots, ffi::RemainingArgs,
                 ffi::ResultBuffer<ffi::S32> saturated, ffi::RemainingRets arrays, Spec layout, float scale) {
  const Any codes = **arrays.get<Any>(0), scales = **arrays.get<Any>(arrays.size() - 1);
  const Pages pool = PagesOf(codes, scales, layout[0], layout[1]);
  *saturated->typed_data() = StoreVectors(threads, pool, codes.dimensions()[0], x, pages, slots, scale);
  return ffi::Error::Success();
}

// The result `states` aliases the first argument.
ffi::Error DeltaRule(ffi::ThreadPool threads, F32, S32 sources, S32 targets, S32 counts, F32 q, F32 k, F32 v,
                     F32 log_decay, F32 beta, Output outputs, Output states) {
  const int64_t rows = q.dimensions()[0], chunk = q.dimensions()[1], heads = q.dimensions()[2];
  const int64_t key_dim = q.dimensions()[3], value_dim = v.dimensions()[3], decay_dim = log_decay.dimensions()[3];
  std::fill_n(outputs->typed_data(), outputs->element_count(), 0.0f);
  ParallelFor(threads, heads * rows, 3 * q.element_count() * value_dim, [&](int64_t task) {
    const int64_t head = task / rows, row = task % rows, at = row * chunk * heads + head;
    const auto state_in = [&](const S32& slots) -> float* {
      const int64_t slot = slots.typed_data()[row];
      if (slot < 0 || slot >= states->dimensions()[0]) return nullptr;
      return states->typed_data() + (slot * heads + head) * key_dim * value_dim;
    };
    const int64_t count = std::clamp<int64_t>(counts.typed_data()[row], 0, chunk);
    if (!count && !state_in(targets)) return;
    DeltaRuleOfHead({q.typed_data() + at * key_dim, k.typed_data() + at * key_dim, v.typed_data() + at * value_dim,
                     log_decay.typed_data() + at * decay_dim, beta.typed_data() + at,
                     outputs->typed_data() + at * value_dim, count, heads, key_dim, value_dim, decay_dim},
                    state_in(sources), state_in(targets));
  });
  return ffi::Error::Success();
}

// Native because XLA fuses one of the two products with the sum, and which one depends on the shape.
ffi::Error Rotate(F32 x, F32 cos, F32 sin, Output out, bool interleaved) {
  const int64_t heads = x.dimensions()[1], width = x.dimensions()[2], pairs = cos.dimensions().back();
  for (int64_t row = 0; row < x.dimensions()[0] * heads; ++row) {
    const float* from = x.typed_data() + row * width;
    const float *c = cos.typed_data() + row / heads * pairs, *s = sin.typed_data() + row / heads * pairs;
    float* to = out->typed_data() + row * width;
    for (int64_t i = 0; i < pairs; ++i) {
      const float first = from[interleaved ? 2 * i : i], second = from[interleaved ? 2 * i + 1 : pairs + i];
      to[i] = first * c[i] - second * s[i];
      to[pairs + i] = second * c[i] + first * s[i];
    }
    std::copy(from + 2 * pairs, from + width, to + 2 * pairs);
  }
  return ffi::Error::Success();
}

// Native because XLA's rounds differently in very small arrays, such as one token's routing scores.
ffi::Error Exponential(F32 x, Output out) {
  for (size_t first = 0; first < x.element_count(); first += kLanes) {
    const size_t bytes = std::min<size_t>(kLanes, x.element_count() - first) * sizeof(float);
    Floats values = {};
    std::memcpy(&values, x.typed_data() + first, bytes);
    values = Exp(values);
    std::memcpy(out->typed_data() + first, &values, bytes);
  }
  return ffi::Error::Success();
}

template <typename Term>
float SumInOrder(const float* x, int64_t length, Term term) {
  Floats sums = {};
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) sums += term(Load<Floats>(x + i));
  float sum = SumLanes(sums);
  for (; i < length; ++i) sum += term(x[i]);
  return sum;
}

ffi::Error RowSum(F32 x, Output out) {
  const int64_t length = x.dimensions().back();
  for (size_t row = 0; row < out->element_count(); ++row) {
    out->typed_data()[row] = SumInOrder(x.typed_data() + row * length, length, [](auto value) { return value; });
  }
  return ffi::Error::Success();
}

ffi::Error RmsNorm(F32 x, F32 gain, Output out, float eps) {
  const int64_t length = x.dimensions().back();
  for (size_t first = 0; first < x.element_count(); first += length) {
    const float* row = x.typed_data() + first;
    const float squares = SumInOrder(row, length, [](auto value) { return value * value; });
    const float factor = 1.0f / std::sqrt(squares / length + eps);
    std::transform(row, row + length, gain.typed_data(), out->typed_data() + first,
                   [factor](float value, float weight) { return value * factor * weight; });
  }
  return ffi::Error::Success();
}

// Writes nothing, so the system commits a pool's memory only as its pages come into use.
ffi::Error Empty(ffi::Result<Any>) { return ffi::Error::Success(); }

auto Threaded() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

}  // namespace

extern "C" int mkd_panel() { return kPanel; }
extern "C" int mkd_has_bf16_dot() { return kHasBf16Dot; }
extern "C" int mkd_bytes_need_bounds() { return kBytesNeedBounds; }
extern "C" const char* mkd_instruction_set() { return kInstructionSet; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(mkd_matmul, MatMul,
                              Threaded().Arg<F32>().Arg<U32>().RemainingArgs().Ret<F32>().Attr<Spec>("spec"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(mkd_experts, Experts,
                              Threaded().Arg<F32>().Arg<S32>().Arg<F32>().Arg<U32>().RemainingArgs()
                                  .Ret<F32>().Attr<Spec>("gate_spec").Attr<Spec>("up_spec").Attr<Spec>("down_spec")
                                  .Attr<ffi::Span<const float>>("bounds"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(mkd_attend, Attend,
                              Threaded().Arg<F32>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>()
                                  .Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>()
                                  .RemainingArgs().Ret<F32>().Ret<F32>()
                                  .Attr<Spec>("layout").Attr<float>("score_scale").Attr<float>("value_scale"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(mkd_write, Write,
                              Threaded().Arg<F32>().Arg<S32>().Arg<S32>().RemainingArgs()
                                  .Ret<S32>().RemainingRets().Attr<Spec>("layout").Attr<float>("scale"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(mkd_delta_rule, DeltaRule,
                              Threaded().Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>()
                                  .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mkd_rotate, Rotate,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Attr<bool>("interleaved"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(mkd_empty, Empty, ffi::Ffi::Bind().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mkd_exp, Exponential, ffi::Ffi::Bind().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mkd_row_sum, RowSum, ffi::Ffi::Bind().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mkd_rms_norm, RmsNorm,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Ret<F32>().Attr<float>("eps"));

}  // namespace mkd
