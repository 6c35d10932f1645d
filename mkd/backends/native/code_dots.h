// A few rows of floats times the codes of an integer cache.
//
// A few rows widen the codes in registers. More rows share a copy in float32, which gives the same bits.
// A byte's high nibble stays where it is, so an odd column of INT4 reads kOddGain times too large.
#pragma once

#include <vector>

#include "tile.h"

namespace mkd {

constexpr float kOddGain = 16.0f;
constexpr int kFewRows = 4;

MKD_INLINE Floats EvenCodes(Ints bytes) { return ToFloats(bytes & 0x0F); }
MKD_INLINE Floats OddCodes(Ints bytes) { return ToFloats(bytes & 0xF0); }

// The float32 copy of `count` lines of keys or of values, of which `length` bytes each are needed.
inline Lines Widen(Format format, Lines codes, bool are_keys, int64_t count, int64_t length,
                   std::vector<Floats>& copy) {
  const int64_t stride = codes.stride, columns = format == Format::kInt4 ? 2 : 1;
  copy.resize(count * stride * columns / kLanes);
  for (int64_t line = 0; line < count; ++line) {
    const uint8_t* from = codes.data + line * stride;
    float* to = reinterpret_cast<float*>(copy.data()) + line * stride * columns;
    for (int64_t at = 0; at < length; at += kCacheLine) Prefetch(from + at, codes.ahead);
    for (int64_t at = 0; at < length; at += kLanes) {
      const Ints bytes = LoadSignedBytes(from + at);
      if (format == Format::kInt4) {
        Store(to + (are_keys ? at : 2 * at), EvenCodes(bytes));
        Store(to + (are_keys ? at + stride : 2 * at + kLanes), OddCodes(bytes));
      } else {
        Store(to + at, ToFloats(bytes));
      }
    }
  }
  const int64_t wide_stride = stride * (are_keys ? 1 : columns) * sizeof(float);
  return {reinterpret_cast<const uint8_t*>(copy.data()), wide_stride, 0};
}

// sums[r] += x[r][k] * (V vectors of column or slot k, from place `first`), for k from `begin` to `end` in order.
// A line of INT4 keys holds two columns. In a panel of INT4 values, the even columns come first and then the odd.
template <Format F, bool kAreKeys, int R, int V>
MKD_INLINE void AccumulateCodes(const float* const* x, Lines codes, int64_t first, int64_t begin, int64_t end,
                                Floats (&sums)[R][V]) {
  constexpr int kPerLine = F == Format::kInt4 && kAreKeys ? 2 : 1, kPerByte = F == Format::kInt4 && !kAreKeys ? 2 : 1;
  const uint8_t* line = codes.data + begin / kPerLine * codes.stride + first * BytesPerValue(F) / kPerByte;
  const auto add = [&](int64_t k, int v, Floats some) __attribute__((always_inline)) {
    MKD_UNROLL for (int r = 0; r < R; ++r) sums[r][v] = MulAdd(Splat(x[r][k]), some, sums[r][v]);
  };
  for (int64_t k = begin; k < end; k += kPerLine, line += codes.stride) {
    if constexpr (F == Format::kF32) {
      Floats panel[2];
      LoadPanel<F>(line, panel);
      AddOuterProduct<R>(x, k, panel, sums);
    } else {
      Prefetch(line, codes.ahead);
      MKD_UNROLL for (int v = 0; v < V; v += kPerByte) {
        const Ints bytes = LoadSignedBytes(line + v / kPerByte * kLanes);
        add(k, v, F == Format::kInt4 ? EvenCodes(bytes) : ToFloats(bytes));
        if (F == Format::kInt4) add(k + kPerLine - 1, v + kPerByte - 1, OddCodes(bytes));
      }
    }
  }
}

// Calls body(first, vectors) for runs of whole panels that cover [begin, end). The fewest rows take two panels at a
// time, since with one each multiply-add would wait for the one before.
template <Format F, int R, typename Body>
MKD_INLINE void ForPanels(int64_t begin, int64_t end, Body&& body) {
  if constexpr (F != Format::kF32 && 2 * R < kTileRows) {
    for (; begin + kPanel < end; begin += 2 * kPanel) body(begin, std::integral_constant<int, 4>{});
  }
  for (; begin < end; begin += kPanel) body(begin, std::integral_constant<int, 2>{});
}

// Calls body with the format in which a tile of R rows reads the codes, as a compile-time constant.
template <int R, typename Body>
MKD_INLINE void WithCodeFormat(Format format, bool is_widened, Body&& body) {
  if constexpr (R <= kFewRows) {
    if (!is_widened && format == Format::kInt4) return body(std::integral_constant<Format, Format::kInt4>{});
    if (!is_widened) return body(std::integral_constant<Format, Format::kInt8>{});
  }
  body(std::integral_constant<Format, Format::kF32>{});
}

}  // namespace mkd
