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

template <int kStep>
MKD_INLINE void Butterflies(float* x, int64_t length) {
  for (int64_t first = 0; first < length; first += 2 * kStep) {
    for (int i = 0; i < kStep; ++i) {
      const float a = x[first + i], b = x[first + kStep + i];
      x[first + i] = a + b, x[first + kStep + i] = a - b;
    }
  }
}

// In place, and its own inverse. `length` is a multiple of `block`.
template <int kStep = 1>
void Hadamard(float* x, int64_t length, int64_t block) {
  if constexpr (kStep < kSpan) {
    if (kStep < block) {
      Butterflies<kStep>(x, length);
      return Hadamard<2 * kStep>(x, length, block);
    }
  }
  const float factor = 1 / std::sqrt(double(block));
  for (int64_t i = 0; i < length; ++i) x[i] *= factor;
}

MKD_INLINE float DecodeBf16(uint16_t code) {
  const uint32_t bits = uint32_t(code) << 16;
  return Load<float>(&bits);
}

// At most kSpan rotated values. Consecutive codes, and consecutive scales, lie `step` apart.
inline void EncodeSpan(Format format, const float* x, int64_t length, uint8_t* codes, uint16_t* scales, int64_t step) {
  Floats lows = Splat(x[0]), highs = lows, poisons = {};
  for (int64_t i = 0; i < length; i += kLanes) {
    Floats some = Splat(x[0]);
    std::memcpy(&some, x + i, std::min<int64_t>(kLanes, length - i) * sizeof(float));
    lows = -Max(-lows, -some), highs = Max(highs, some);
    poisons += some * 0.0f;  // integers cannot carry a NaN, so the scale does
  }
  const float low = -MaxLane(-lows), high = MaxLane(highs), poison = SumLanes(poisons);
  const bool is_int8 = format == Format::kInt8;
  scales[0] = EncodeBf16((is_int8 ? std::max(-low, high) * float(1.0 / 127) : (high - low) * float(1.0 / 15)) + poison);
  if (!is_int8) scales[step] = EncodeBf16(low);
  const float scale = DecodeBf16(scales[0]), offset = is_int8 ? 0 : DecodeBf16(scales[step]);
  const float divisor = scale == 0 ? 1 : scale, lowest = is_int8 ? -127 : 0, highest = is_int8 ? 127 : 15;
  int32_t steps[kSpan];
  for (int64_t i = 0; i < length; ++i) {
    steps[i] = std::nearbyint(std::min(highest, std::max(lowest, (x[i] - offset) / divisor)));
  }
  if (is_int8) {
    for (int64_t i = 0; i < length; ++i) codes[i * step] = steps[i];
  } else {
    for (int64_t i = 0; i < length / 2; ++i) codes[i * step] = steps[2 * i] | steps[2 * i + 1] << 4;
  }
}

// The first `used` slots of one head of a page as floats, still rotated and in the order in which they are stored.
inline void DecodePage(Format format, bool is_transposed, const uint8_t* __restrict codes, const uint16_t* scales,
                       int64_t slots, int64_t used, int64_t width, float* __restrict to) {
  const int64_t per_span = ScalesPerSpan(format), spans = CeilDiv(width, kSpan);
  if (is_transposed) {
    for (int64_t k = 0; k < width; ++k, to += slots) {
      const uint16_t* scale = scales + k / kSpan * per_span * slots;
      if (format == Format::kInt8) {
        for (int64_t i = 0; i < slots; ++i) to[i] = int8_t(codes[k * slots + i]) * DecodeBf16(scale[i]);
      } else {
        for (int64_t i = 0; i < slots; ++i) {
          to[i] = (codes[k / 2 * slots + i] >> int(k % 2 * 4) & 15) * DecodeBf16(scale[i]) + DecodeBf16(scale[slots + i]);
        }
      }
    }
    return;
  }
  for (int64_t slot = 0; slot < used; ++slot) {
    for (int64_t span = 0; span < spans; ++span, scales += per_span) {
      const int64_t begin = slot * width + span * kSpan, end = std::min(begin + kSpan, (slot + 1) * width);
      const float scale = DecodeBf16(scales[0]);
      if (format == Format::kInt8) {
        for (int64_t i = begin; i < end; ++i) to[i] = int8_t(codes[i]) * scale;
      } else {
        const float offset = DecodeBf16(scales[1]);
        for (int64_t i = begin / 2; i < end / 2; ++i) {
          to[2 * i] = (codes[i] & 15) * scale + offset, to[2 * i + 1] = (codes[i] >> 4) * scale + offset;
        }
      }
    }
  }
}

}  // namespace mkd
