// The integer KV formats: a Hadamard rotation, and then whole numbers with bfloat16 scales for each span.
// `mkd.formats.kv` defines them, and this rounds as it does.
#pragma once

#include <algorithm>
#include <numeric>

#include "rounding.h"
#include "tile.h"

namespace mkd {

constexpr int64_t kSpan = 128;

constexpr int64_t RotationBlock(int64_t width) { return std::gcd(width, kSpan); }
// INT4 has an offset beside each scale.
constexpr int64_t ScalesPerSpan(Format format) { return format == Format::kInt4 ? 2 : 1; }

// The stages whose pairs lie within one vector. Flipping a sign and adding rounds as subtracting does.
template <int kStep = 1>
MKD_INLINE Floats ButterfliesInLanes(Floats x) {
  Words signs;
  MKD_UNROLL for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kStep ? 1u << 31 : 0;
  x = SwapLanes<kStep>(x) + Floats(Words(x) ^ signs);
  if constexpr (2 * kStep < kLanes) return ButterfliesInLanes<2 * kStep>(x);
  return x;
}

template <typename Values>
MKD_INLINE void Butterflies(float* x, int64_t length, int64_t step) {
  for (int64_t first = 0; first < length; first += 2 * step) {
    for (int64_t i = first; i < first + step; i += sizeof(Values) / sizeof(float)) {
      const Values a = Load<Values>(x + i), b = Load<Values>(x + i + step);
      Store(x + i, a + b);
      Store(x + i + step, a - b);
    }
  }
}

// In place, and its own inverse. `length` is a multiple of `block`.
inline void Hadamard(float* x, int64_t length, int64_t block) {
  if (block < kLanes) {
    for (int64_t step = 1; step < block; step *= 2) Butterflies<float>(x, length, step);
  } else {
    for (int64_t i = 0; i < length; i += kLanes) Store(x + i, ButterfliesInLanes(Load<Floats>(x + i)));
    for (int64_t step = kLanes; step < block; step *= 2) Butterflies<Floats>(x, length, step);
  }
  const float factor = 1 / std::sqrt(double(block));
  for (int64_t i = 0; i < length; ++i) x[i] *= factor;
}

MKD_INLINE float DecodeBf16(uint16_t code) {
  const uint32_t bits = uint32_t(code) << 16;
  return Load<float>(&bits);
}

// At most kSpan rotated values, which it may overwrite up to kSpan. Consecutive codes, and scales, lie `step` apart.
inline void EncodeSpan(Format format, float* x, int64_t length, uint8_t* codes, uint16_t* scales, int64_t step) {
  std::fill(x + length, x + RoundUp(length, kLanes), x[0]);
  Floats lows = Splat(x[0]), highs = lows, poisons = {};
  for (int64_t i = 0; i < length; i += kLanes) {
    const Floats some = Load<Floats>(x + i);
    lows = Min(lows, some), highs = Max(highs, some);
    poisons += some * 0.0f;  // integers cannot carry a NaN, so the scale does
  }
  const bool is_int8 = format == Format::kInt8;
  const float low = -MaxLane(-lows), high = MaxLane(highs);
  const float size = is_int8 ? std::max(-low, high) * float(1.0 / 127) : (high - low) * float(1.0 / 15);
  scales[0] = EncodeBf16(size + SumLanesInAnyOrder(poisons));
  if (!is_int8) scales[step] = EncodeBf16(low);
  const float scale = DecodeBf16(scales[0]), offset = is_int8 ? 0 : DecodeBf16(scales[step]);
  const Floats lowest = Splat(is_int8 ? -127 : 0), highest = Splat(is_int8 ? 127 : 15);
  int32_t steps[kSpan];
  for (int64_t i = 0; i < length; i += kLanes) {
    const Floats exact = (Load<Floats>(x + i) - offset) / (scale == 0 ? 1 : scale);
    Store(steps + i, RoundToInts(Min(Max(exact, lowest), highest)));
  }
  if (is_int8) {
    for (int64_t i = 0; i < length; ++i) codes[i * step] = steps[i];
  } else {
    for (int64_t i = 0; i < length / 2; ++i) codes[i * step] = steps[2 * i] | steps[2 * i + 1] << 4;
  }
}

}  // namespace mkd
