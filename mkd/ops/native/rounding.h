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

// Overflow saturates.
MKD_INLINE uint8_t EncodeFp8(float value) {
  if (value != value) return 0x7F;
  const float magnitude = RoundToFp8(std::min(std::abs(value), kFp8Max));
  const int code = magnitude < 0x1p-6f ? int(magnitude * 0x1p9f) : (Load<uint32_t>(&magnitude) >> 20) - (120 << 3);
  return code | std::signbit(value) << 7;
}

}  // namespace mkd
