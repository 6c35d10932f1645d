// Rounding one float to a narrower format, to nearest with ties to even. NaN stays NaN.
#pragma once

#include <algorithm>

#include "simd.h"

namespace mkd {

constexpr float kFp8Max = 448.0f;

template <int kBits>
MKD_INLINE float KeepMantissa(float value) {
  constexpr uint32_t kDropped = 23 - kBits, kMask = (1u << kDropped) - 1;
  const uint32_t bits = Load<uint32_t>(&value);
  const uint32_t rounded = (bits + kMask / 2 + ((bits >> kDropped) & 1)) & ~kMask;
  return value == value ? Load<float>(&rounded) : value;
}

MKD_INLINE float RoundToFp8(float value) {
  return std::abs(value) < 0x1p-6f ? std::nearbyint(value * 0x1p9f) * 0x1p-9f : KeepMantissa<3>(value);
}

MKD_INLINE uint16_t EncodeBf16(float value) {
  const float rounded = KeepMantissa<7>(value);
  return value == value ? Load<uint32_t>(&rounded) >> 16 : 0x7FC0;
}

// Overflow saturates. In integers, with no branch, so that loops over it vectorise.
MKD_INLINE uint8_t EncodeFp8(float value) {
  constexpr uint32_t kLargest = 0x43E00000, kSmallestNormal = 0x3C800000, kInfinity = 0x7F800000;
  const uint32_t bits = Load<uint32_t>(&value), size = bits & 0x7FFFFFFF, bounded = std::min(size, kLargest);
  const float aligned = std::abs(value) + 0x1p14f;  // whose last place is a subnormal's
  const uint32_t normal = ((bounded + 0x7FFFF + (bounded >> 20 & 1)) >> 20) - (120 << 3);
  const uint32_t is_small = -uint32_t(size < kSmallestNormal);
  const uint32_t code = (Load<uint32_t>(&aligned) & 15 & is_small) | (normal & ~is_small);
  return size > kInfinity ? 0x7F : code | (bits >> 24 & 0x80);
}

}  // namespace mkd
