// Causal attention over pages, one page at a time with a running softmax.
//
// A query meets the same pages in the same order whatever shares its tile, and masked slots weigh exactly
// zero, so its result does not depend on batching or chunking. Rotated pages stay so: the queries are rotated to
// meet them, and the results are rotated back.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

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
        rotated_(keys.is_rotated() ? queries_.size() * keys.width : 0) {
    for (size_t i = 0; keys.is_rotated() && i < queries_.size(); ++i) {
      float* vector = &rotated_[i * keys.width];
      std::copy_n(queries_[i].vector, keys.width, vector);
      Hadamard(vector, keys.width, RotationBlock(keys.width));
      queries_[i].vector = vector;
    }
    for (int64_t column = 0; centre.entries && column < keys.width; ++column) {
      if (centre.amplitudes[column] != 0) centred_columns_.push_back(column);
    }
    page_centres_.resize(centred_columns_.size() * padded_slots_);
  }

  void Run(const int32_t* pages, int64_t head, float score_scale, float value_scale) {
    const int64_t count = queries_.size();
    thread_local Pages::Scratch key_scratch, value_scratch;
    for (int64_t entry = FirstSeen(0), next; entry >= 0; entry = next) {
      next = FirstSeen(entry + 1);
      const int64_t start = entry * keys_.page_size, next_page = pages[std::max(entry, next)];
      const int64_t used = std::min(keys_.page_size, queries_.back().length - start);
      const Lines keys = keys_.View(pages[entry], next_page, head, used, true, key_scratch);
      const Lines values = values_.View(pages[entry], next_page, head, used, false, value_scratch);
      if (centre_.entries) FindCentres(centre_.entries[entry] * keys_.page_size, used);
      for (int64_t first = 0; first < count; first += kTileRows) {
        WithRows(std::min<int64_t>(kTileRows, count - first), [&](auto rows) {
          AddPage<decltype(rows)::value>(keys, values, start, first, score_scale);
        });
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      if (values_.is_rotated()) Hadamard(&mixed_[i * padded_width_], mixed_width_, RotationBlock(values_.width));
      const float mass = SumLanes(Load<Floats>(&masses_[i * kLanes]));
      const float factor = value_scale * Gain(values_.format) / mass;
      *queries_[i].logsumexp = peaks_[i] + std::log(mass);
      for (int64_t d = 0; d < value_width_; ++d) queries_[i].output[d] = mixed_[i * padded_width_ + d] * factor;
    }
  }

 private:
  // The first entry of the table, from this one on, that a query sees, or -1. The others may hold NaN.
  int64_t FirstSeen(int64_t entry) const {
    for (const Query& query : queries_) {
      if (query.length > entry * keys_.page_size) return std::max(entry, query.begin / keys_.page_size);
    }
    return -1;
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
    WithFormat(keys_.view_format(),
               [&](auto format) { Score<decltype(format)::value, R>(keys, slots, first, score_scale); });
    float decays[R];
    for (int r = 0; r < R; ++r) {
      const int64_t visible = std::clamp<int64_t>(queries_[first + r].length - start, 0, slots);
      const int64_t hidden = std::clamp<int64_t>(queries_[first + r].begin - start, 0, slots);
      std::fill_n(&weights_[r * padded_slots_], hidden, -INFINITY);
      decays[r] = ScoresToWeights(first + r, &weights_[r * padded_slots_], visible, slots);
    }
    WithFormat(values_.view_format(),
               [&](auto format) { Mix<decltype(format)::value, R>(values, unseen, slots, first, decays); });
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
  std::vector<float> peaks_, masses_, mixed_, weights_, rotated_, page_centres_;
  std::vector<int64_t> centred_columns_;
};

}  // namespace mkd
