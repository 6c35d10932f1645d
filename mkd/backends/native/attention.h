// Causal attention over pages, one page at a time with a running softmax.
//
// A query meets the same pages in the same order whatever shares its tile, and masked slots weigh exactly
// zero, so its result does not depend on batching or chunking. Rotated pages stay so: the queries are rotated to
// meet them, and the results are rotated back. Their codes are multiplied as they are: the keys' scales and offsets go
// into the scores, and the values' into the weights.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "code_dots.h"
#include "pages.h"

namespace mkd {

struct Query {
  const float* vector;
  float* output;
  float* logsumexp;  // of its scores
  int64_t begin, length;  // it sees the positions from `begin` up to `length`
};

// What one head's keys lack, as `RotatingCentre` in Python describes it.
struct KeyCentre {
  const int32_t* entries = nullptr;  // each page's place in its sequence; null if the keys are whole
  const float* amplitudes;
  const uint32_t *phases, *rates;
};

// Of kLanes angles, from `first` in steps of `rate`. A whole turn is 2^32.
MKD_INLINE Floats Cosines(uint32_t first, uint32_t rate) {
  float sizes[kLanes];
  for (int i = 0; i < kLanes; ++i) sizes[i] = std::abs(float(int32_t(first + i * rate)));
  // cos(x) is sin(pi / 2 - |x|), whose series is exact in float32 after six terms.
  const Floats x = MulAdd(Load<Floats>(sizes), Splat(-M_PI / 0x1p31), Splat(M_PI / 2)), square = x * x;
  Floats sum = Splat(-1.0f / 39916800);
  for (const float term : {1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f}) {
    sum = MulAdd(sum, square, Splat(term));
  }
  return sum * x;
}

class Attention {
 public:
  // Queries are of one row and one KV head, by rising `begin` and `length`. Each sees a position at least.
  Attention(const Pages& keys, const Pages& values, int64_t value_width, std::vector<Query> queries, KeyCentre centre)
      : keys_(keys),
        values_(values),
        centre_(centre),
        queries_(std::move(queries)),
        value_width_(value_width),
        mixed_width_(values.is_rotated() ? RoundUp(value_width, RotationBlock(values.width)) : value_width),
        padded_slots_(RoundUp(keys.page_size, kPanel)),
        padded_width_(RoundUp(mixed_width_, kPanel)),
        peaks_(queries_.size(), std::numeric_limits<float>::lowest()),
        masses_(queries_.size() * kLanes),
        mixed_(queries_.size() * padded_width_),
        weights_(kTileRows * padded_slots_),
        scaled_weights_(values.is_rotated() ? weights_.size() : 0),
        key_scales_(keys.is_rotated() ? keys.vector_scales() * padded_slots_ : 0),
        value_scales_(values.is_rotated() ? values.vector_scales() * padded_slots_ : 0) {
    for (int64_t column = 0; centre.entries && column < keys.width; ++column) {
      if (centre.amplitudes[column] != 0) centred_columns_.push_back(column);
    }
    page_centres_.resize(centred_columns_.size() * padded_slots_);
  }

  void Run(const int32_t* pages, int64_t head, float score_scale, float value_scale) {
    const int64_t count = queries_.size();
    thread_local std::vector<uint8_t> key_scratch, value_scratch;
    thread_local std::vector<Floats> wide_keys, wide_values;
    if (keys_.is_rotated()) RotateQueries(score_scale);
    for (int64_t entry = FirstSeen(0), next; entry >= 0; entry = next) {
      next = FirstSeen(entry + 1);
      const int64_t start = entry * keys_.page_size, next_page = pages[std::max(entry, next)];
      const int64_t used = std::min(keys_.page_size, queries_.back().length - start);
      Lines keys = keys_.View(pages[entry], next_page, head, true, key_scratch);
      Lines values = values_.View(pages[entry], next_page, head, false, value_scratch);
      const int64_t unseen = std::max<int64_t>(queries_.front().begin - start, 0);
      if (keys_.is_rotated()) {
        keys_.ReadScales(pages[entry], next_page, head, unseen, used, padded_slots_, key_scales_.data());
        if (widens()) keys = Widen(keys_.format, keys, true, keys_.vector_bytes(), used, wide_keys);
      }
      if (values_.is_rotated()) {
        values_.ReadScales(pages[entry], next_page, head, unseen, used, padded_slots_, value_scales_.data());
        if (widens()) values = Widen(values_.format, values, false, used, values_.vector_bytes(), wide_values);
      }
      if (centre_.entries) FindCentres(centre_.entries[entry] * keys_.page_size, used);
      for (int64_t first = 0; first < count; first += kTileRows) {
        WithRows(std::min<int64_t>(kTileRows, count - first), [&](auto rows) {
          AddPage<decltype(rows)::value>(keys, values, start, first, score_scale);
        });
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      if (values_.is_rotated()) RotateBack(&mixed_[i * padded_width_]);
      const float mass = SumLanes(Load<Floats>(&masses_[i * kLanes]));
      const float factor = value_scale * Gain(values_.format) / mass;
      *queries_[i].logsumexp = peaks_[i] + std::log(mass);
      for (int64_t d = 0; d < value_width_; ++d) queries_[i].output[d] = mixed_[i * padded_width_ + d] * factor;
    }
  }

 private:
  bool widens() const { return queries_.size() > kFewRows; }

  // The first entry of the table, from this one on, that a query sees, or -1. The others may hold NaN.
  int64_t FirstSeen(int64_t entry) const {
    for (const Query& query : queries_) {
      if (query.length > entry * keys_.page_size) return std::max(entry, query.begin / keys_.page_size);
    }
    return -1;
  }

  // A key's offset adds the same to every column of a span, so it meets the query's sum over that span.
  void RotateQueries(float score_scale) {
    const int64_t width = keys_.width, spans = CeilDiv(width, kSpan);
    rotated_.resize(queries_.size() * width);
    span_sums_.resize(queries_.size() * spans);
    for (size_t i = 0; i < queries_.size(); ++i) {
      float* vector = &rotated_[i * width];
      std::transform(queries_[i].vector, queries_[i].vector + width, vector, [=](float x) { return x * score_scale; });
      Hadamard(vector, width, RotationBlock(width));
      if (keys_.format != Format::kInt4) continue;
      for (int64_t begin = 0; begin < width; begin += kSpan) {
        const int64_t end = std::min(begin + kSpan, width);
        span_sums_[i * spans + begin / kSpan] = std::accumulate(vector + begin, vector + end, 0.0);
      }
      for (int64_t column = 1; column < width; column += 2) vector[column] /= kOddGain;
    }
  }

  void RotateBack(float* mixed) const {
    for (int64_t column = 0; values_.format == Format::kInt4 && column < mixed_width_; column += kPanel) {
      const Floats even = Load<Floats>(mixed + column), odd = Load<Floats>(mixed + column + kLanes) / kOddGain;
      for (int i = 0; i < kLanes; ++i) mixed[column + 2 * i] = even[i], mixed[column + 2 * i + 1] = odd[i];
    }
    Hadamard(mixed, mixed_width_, RotationBlock(values_.width));
  }

  // For the page that starts at `position`, in the units in which its codes are read.
  void FindCentres(uint32_t position, int64_t used) {
    for (size_t i = 0; i < centred_columns_.size(); ++i) {
      const int64_t column = centred_columns_[i];
      const uint32_t phase = centre_.phases[column], rate = centre_.rates[column];
      const float amplitude = centre_.amplitudes[column] / Gain(keys_.format);
      for (uint32_t slot = 0; slot < RoundUp(used, kPanel); slot += kLanes) {
        Store(&page_centres_[i * padded_slots_ + slot], Cosines(phase + (position + slot) * rate, rate) * amplitude);
      }
    }
  }

  template <int R>
  void AddPage(Lines keys, Lines values, int64_t start, int64_t first, float score_scale) {
    const int64_t slots = std::min(keys_.page_size, queries_[first + R - 1].length - start);
    const int64_t unseen = std::max<int64_t>(queries_[first].begin - start, 0);  // by the whole tile
    if (slots <= unseen) return;
    if (keys_.is_rotated()) {
      WithCodeFormat<R>(keys_.format, widens(),
                        [&](auto format) { ScoreCodes<decltype(format)::value, R>(keys, slots, first, score_scale); });
    } else {
      WithFormat(keys_.format,
                 [&](auto format) { Score<decltype(format)::value, R>(keys, slots, first, score_scale); });
    }
    float decays[R];
    for (int r = 0; r < R; ++r) {
      const int64_t visible = std::clamp<int64_t>(queries_[first + r].length - start, 0, slots);
      const int64_t hidden = std::clamp<int64_t>(queries_[first + r].begin - start, 0, slots);
      std::fill_n(&weights_[r * padded_slots_], hidden, -INFINITY);
      decays[r] = ScoresToWeights(first + r, &weights_[r * padded_slots_], visible, slots);
    }
    if (values_.is_rotated()) {
      WithCodeFormat<R>(values_.format, widens(), [&](auto format) {
        MixCodes<decltype(format)::value, R>(values, unseen, slots, first, decays);
      });
    } else {
      WithFormat(values_.format,
                 [&](auto format) { Mix<decltype(format)::value, R>(values, unseen, slots, first, decays); });
    }
  }

  template <Format F, int R>
  __attribute__((noinline)) void Score(Lines keys, int64_t slots, int64_t first, float score_scale) {
    const float* vectors[R];
    for (int r = 0; r < R; ++r) vectors[r] = queries_[first + r].vector;
    for (int64_t slot = 0; slot < slots; slot += kPanel) {
      Floats sums[R][2] = {};
      Accumulate<F, R>(vectors, keys, slot, keys_.width, sums);
      for (size_t i = 0; i < centred_columns_.size(); ++i) {
        const float* centres = &page_centres_[i * padded_slots_ + slot];
        AddOuterProduct<R>(vectors, centred_columns_[i], {Load<Floats>(centres), Load<Floats>(centres + kLanes)}, sums);
      }
      MKD_UNROLL for (int r = 0; r < R; ++r) {
        Store(&weights_[r * padded_slots_ + slot], sums[r][0] * (score_scale * Gain(F)));
        Store(&weights_[r * padded_slots_ + slot + kLanes], sums[r][1] * (score_scale * Gain(F)));
      }
    }
  }

  // The `unseen` slots may hold NaN, so a weight of zero would not keep them out.
  template <Format F, int R>
  __attribute__((noinline)) void Mix(Lines values, int64_t unseen, int64_t slots, int64_t first, const float* decays) {
    const float* weights[R];
    for (int r = 0; r < R; ++r) weights[r] = &weights_[r * padded_slots_ + unseen];
    values.data += unseen * values.stride;
    for (int64_t column = 0; column < mixed_width_; column += kPanel) {
      float* mixed = &mixed_[first * padded_width_ + column];
      Floats sums[R][2] = {};
      Accumulate<F, R>(weights, values, column, slots - unseen, sums);
      MKD_UNROLL for (int r = 0; r < R; ++r) {
        MKD_UNROLL for (int half = 0; half < 2; ++half) {
          float* to = mixed + r * padded_width_ + half * kLanes;
          Store(to, MulAdd(Load<Floats>(to), Splat(decays[r]), sums[r][half]));
        }
      }
    }
  }

  template <Format F, int R>
  __attribute__((noinline)) void ScoreCodes(Lines keys, int64_t slots, int64_t first, float score_scale) {
    const int64_t spans = CeilDiv(keys_.width, kSpan), stride = padded_slots_;
    const bool has_offsets = keys_.format == Format::kInt4;
    float* const scores = weights_.data();
    const float* vectors[R];
    for (int r = 0; r < R; ++r) vectors[r] = &rotated_[(first + r) * keys_.width];
    for (int64_t span = 0; span < spans; ++span) {
      const float* scales = &key_scales_[span * ScalesPerSpan(keys_.format) * stride];
      const float* offsets = scales + stride;
      const float* span_sums = span_sums_.data() + first * spans + span;
      ForPanels<F, R>(0, slots, [&](int64_t slot, auto size) __attribute__((always_inline)) {
        constexpr int V = decltype(size)::value;
        Floats sums[R][V] = {};
        AccumulateCodes<F, true>(vectors, keys, slot, span * kSpan, std::min((span + 1) * kSpan, keys_.width), sums);
        MKD_UNROLL for (int r = 0; r < R; ++r) {
          MKD_UNROLL for (int v = 0; v < V; ++v) {
            const int64_t at = slot + v * kLanes;
            Floats score = span ? Load<Floats>(scores + r * stride + at) : Floats{};
            if (has_offsets) score = MulAdd(Load<Floats>(offsets + at), Splat(span_sums[r * spans]), score);
            Store(scores + r * stride + at, MulAdd(Load<Floats>(scales + at), sums[r][v], score));
          }
        }
      });
    }
    // The centre was taken off before the rotation, so it meets the query as that was given.
    for (size_t i = 0; i < centred_columns_.size(); ++i) {
      for (int r = 0; r < R; ++r) {
        const Floats x = Splat(queries_[first + r].vector[centred_columns_[i]] * score_scale);
        for (int64_t slot = 0; slot < slots; slot += kLanes) {
          float* score = scores + r * stride + slot;
          Store(score, MulAdd(x, Load<Floats>(&page_centres_[i * stride + slot]), Load<Floats>(score)));
        }
      }
    }
  }

  template <Format F, int R>
  __attribute__((noinline)) void MixCodes(Lines values, int64_t unseen, int64_t slots, int64_t first,
                                          const float* decays) {
    const int64_t stride = padded_slots_, width = padded_width_;
    const bool has_offsets = values_.format == Format::kInt4;
    const float* const weights = weights_.data();
    float *const mixed = &mixed_[first * width], *scaled[R];
    for (int r = 0; r < R; ++r) scaled[r] = &scaled_weights_[r * stride];
    for (int64_t begin = 0; begin < mixed_width_; begin += kSpan) {
      const float* scales = &value_scales_[begin / kSpan * ScalesPerSpan(values_.format) * stride];
      float offsets[R];
      MKD_UNROLL for (int r = 0; r < R; ++r) {
        Floats offset = {};
        for (int64_t slot = 0; slot < slots; slot += kLanes) {
          const Floats weight = Load<Floats>(weights + r * stride + slot);
          Store(scaled[r] + slot, weight * Load<Floats>(scales + slot));
          if (has_offsets) offset = MulAdd(weight, Load<Floats>(scales + stride + slot), offset);
        }
        offsets[r] = FoldLanes(offset, [](Floats a, Floats b) { return a + b; });
      }
      const int64_t end = std::min(begin + kSpan, mixed_width_);
      ForPanels<F, R>(begin, end, [&](int64_t column, auto size) __attribute__((always_inline)) {
        constexpr int V = decltype(size)::value;
        Floats sums[R][V] = {};
        AccumulateCodes<F, false>(scaled, values, column, unseen, slots, sums);
        MKD_UNROLL for (int r = 0; r < R; ++r) {
          MKD_UNROLL for (int v = 0; v < V; ++v) {
            if (has_offsets) sums[r][v] += offsets[r] * (v % 2 ? kOddGain : 1);
            float* to = mixed + r * width + column + v * kLanes;
            Store(to, MulAdd(Load<Floats>(to), Splat(decays[r]), sums[r][v]));
          }
        }
      });
    }
  }

  // Returns the factor by which the query's earlier sums shrink under its new peak.
  float ScoresToWeights(int64_t query, float* scores, int64_t visible, int64_t slots) {
    const int64_t end = CeilDiv(slots, kLanes) * kLanes;
    std::fill(scores + visible, scores + end, -INFINITY);
    Floats peaks = Splat(peaks_[query]);
    for (int64_t slot = 0; slot < end; slot += kLanes) peaks = Max(peaks, Load<Floats>(scores + slot));
    const float peak = MaxLane(peaks);
    const Floats decay = Exp(Splat(peaks_[query] - peak));
    Floats mass = Load<Floats>(&masses_[query * kLanes]) * decay;
    for (int64_t slot = 0; slot < end; slot += kLanes) {
      const Floats weights = Exp(Load<Floats>(scores + slot) - peak);
      Store(scores + slot, weights);
      mass += weights;
    }
    Store(&masses_[query * kLanes], mass);
    peaks_[query] = peak;
    return decay[0];
  }

  const Pages &keys_, &values_;
  const KeyCentre centre_;
  std::vector<Query> queries_;
  const int64_t value_width_, mixed_width_, padded_slots_, padded_width_;
  std::vector<float> peaks_, masses_, mixed_, weights_, page_centres_;
  std::vector<float> scaled_weights_, key_scales_, value_scales_, rotated_, span_sums_;  // for integer codes
  std::vector<int64_t> centred_columns_;
};

}  // namespace mkd
