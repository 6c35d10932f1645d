// Causal attention over pages, one page at a time with a running softmax.
//
// A query meets the same pages in the same order whatever shares its tile, and masked slots weigh exactly
// zero, so its result does not depend on batching or chunking.
#pragma once

#include <limits>
#include <vector>

#include "tile.h"

namespace mkd {

struct Pages {
  const uint8_t* data;
  Format format;
  bool is_transposed;
  int64_t heads, page_size, width;

  // One head of a page as [width][slots] if `transposed`, else as [slots][width]. A pool that is stored
  // the other way, or whose lines end inside a panel, goes through `scratch`.
  Lines View(int64_t page, int64_t next_page, int64_t head, bool transposed, std::vector<uint8_t>& scratch) const {
    const int64_t bytes = BytesPerValue(format);
    const uint8_t* stored = data + (page * heads + head) * page_size * width * bytes;
    const int64_t lines = transposed ? width : page_size, length = transposed ? page_size : width;
    const int64_t ahead = (next_page - page) * heads * page_size * width * bytes;
    if (transposed == is_transposed && length % kPanel == 0) return {stored, length * bytes, ahead};
    const int64_t padded = CeilDiv(length, kPanel) * kPanel;
    const int64_t line_step = transposed == is_transposed ? length : 1;
    const int64_t value_step = transposed == is_transposed ? 1 : lines;
    scratch.resize(lines * padded * bytes);
    WithFormat(format, [&](auto known) {
      constexpr int64_t kBytes = BytesPerValue(decltype(known)::value);
      for (int64_t line = 0; line < lines; ++line) {
        uint8_t* to = scratch.data() + line * padded * kBytes;
        for (int64_t i = 0; i < length; ++i) {
          std::memcpy(to + i * kBytes, stored + (line * line_step + i * value_step) * kBytes, kBytes);
        }
      }
    });
    return {scratch.data(), padded * bytes, 0};
  }
};

struct Query {
  const float* vector;
  float* output;
  int64_t length;  // tokens it may see
};

class Attention {
 public:
  // Queries are of one row and one KV head, by rising length.
  Attention(const Pages& keys, const Pages& values, int64_t value_width, const std::vector<Query>& queries)
      : keys_(keys),
        values_(values),
        queries_(queries),
        value_width_(value_width),
        padded_slots_(CeilDiv(keys.page_size, kPanel) * kPanel),
        padded_width_(CeilDiv(value_width, kPanel) * kPanel),
        peaks_(queries.size(), std::numeric_limits<float>::lowest()),
        masses_(queries.size() * kLanes),
        mixed_(queries.size() * padded_width_),
        weights_(kTileRows * padded_slots_) {}

  void Run(const int32_t* pages, int64_t head, float score_scale, float value_scale) {
    const int64_t count = queries_.size();
    std::vector<uint8_t> key_scratch, value_scratch;
    for (int64_t start = 0; start < queries_.back().length; start += keys_.page_size, ++pages) {
      const int64_t next_page = pages[start + keys_.page_size < queries_.back().length];
      const Lines keys = keys_.View(*pages, next_page, head, true, key_scratch);
      const Lines values = values_.View(*pages, next_page, head, false, value_scratch);
      for (int64_t first = 0; first < count; first += kTileRows) {
        WithRows(std::min<int64_t>(kTileRows, count - first), [&](auto rows) {
          AddPage<decltype(rows)::value>(keys, values, start, first, score_scale);
        });
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      const float factor = value_scale * Gain(values_.format) / SumLanes(Load<Floats>(&masses_[i * kLanes]));
      for (int64_t d = 0; d < value_width_; ++d) queries_[i].output[d] = mixed_[i * padded_width_ + d] * factor;
    }
  }

 private:
  template <int R>
  void AddPage(Lines keys, Lines values, int64_t start, int64_t first, float score_scale) {
    const int64_t slots = std::min(keys_.page_size, queries_[first + R - 1].length - start);
    if (slots <= 0) return;
    WithFormat(keys_.format, [&](auto format) { Score<decltype(format)::value, R>(keys, slots, first, score_scale); });
    float decays[R];
    for (int r = 0; r < R; ++r) {
      const int64_t visible = std::clamp<int64_t>(queries_[first + r].length - start, 0, slots);
      decays[r] = ScoresToWeights(first + r, &weights_[r * padded_slots_], visible, slots);
    }
    WithFormat(values_.format, [&](auto format) { Mix<decltype(format)::value, R>(values, slots, first, decays); });
  }

  template <Format F, int R>
  __attribute__((noinline)) void Score(Lines keys, int64_t slots, int64_t first, float score_scale) {
    const float* vectors[R];
    for (int r = 0; r < R; ++r) vectors[r] = queries_[first + r].vector;
    for (int64_t slot = 0; slot < slots; slot += kPanel) {
      Floats sums[R][2] = {};
      Accumulate<F, R>(vectors, keys, slot, keys_.width, sums);
      MKD_UNROLL for (int r = 0; r < R; ++r) {
        Store(&weights_[r * padded_slots_ + slot], sums[r][0] * (score_scale * Gain(F)));
        Store(&weights_[r * padded_slots_ + slot + kLanes], sums[r][1] * (score_scale * Gain(F)));
      }
    }
  }

  template <Format F, int R>
  __attribute__((noinline)) void Mix(Lines values, int64_t slots, int64_t first, const float* decays) {
    const float* weights[R];
    for (int r = 0; r < R; ++r) weights[r] = &weights_[r * padded_slots_];
    for (int64_t column = 0; column < value_width_; column += kPanel) {
      float* mixed = &mixed_[first * padded_width_ + column];
      Floats sums[R][2] = {};
      Accumulate<F, R>(weights, values, column, slots, sums);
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
  const std::vector<Query>& queries_;
  const int64_t value_width_, padded_slots_, padded_width_;
  std::vector<float> peaks_, masses_, mixed_, weights_;
};

}  // namespace mkd
