// The inner loop that matmuls and attention share: a few rows of floats times one panel of columns.
#pragma once

#include <algorithm>
#include <type_traits>

#include "simd.h"

namespace mkd {

// The Python module has these values too.
enum class Format : int32_t { kF32, kBf16, kFp8, kInt4, kInt8, kUint4, kBoundedInt8, kF16, kNvfp4, kMxfp4 };

constexpr bool IsE2m1(Format format) { return format == Format::kNvfp4 || format == Format::kMxfp4; }
constexpr int64_t E2m1Block(Format format) { return format == Format::kNvfp4 ? 16 : 32; }  // in columns
constexpr bool IsFourBit(Format format) {
  return format == Format::kInt4 || format == Format::kUint4 || IsE2m1(format);
}
// NVFP4 and MXFP4 count, since twice an e2m1 value is a whole number.
constexpr bool IsInteger(Format format) { return IsFourBit(format) || format == Format::kInt8; }
constexpr int64_t BytesPerValue(Format format) {
  return format == Format::kF32 ? 4 : format == Format::kBf16 ? 2 : 1;
}
constexpr float Gain(Format format) { return format == Format::kFp8 ? kFp8Gain : 1.0f; }
constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

template <Format F>
MKD_INLINE void LoadPanel(const uint8_t* from, Floats (&out)[2]) {
  if constexpr (F == Format::kFp8) {
    LoadFp8(from, out);
  } else {
    MKD_UNROLL for (int half = 0; half < 2; ++half) {
      const uint8_t* at = from + half * kLanes * BytesPerValue(F);
      out[half] = F == Format::kBf16 ? LoadBf16(at) : Load<Floats>(at);
    }
  }
}

template <int R>
MKD_INLINE void AddOuterProduct(const float* const* x, int64_t k, const Floats (&w)[2], Floats (&sums)[R][2]) {
  MKD_UNROLL for (int r = 0; r < R; ++r) {
    const Floats value = Splat(x[r][k]);
    sums[r][0] = MulAdd(value, w[0], sums[r][0]);
    sums[r][1] = MulAdd(value, w[1], sums[r][1]);
  }
}

// Lines of values, `stride` bytes apart, each readable in whole panels.
struct Lines {
  const uint8_t* data;
  int64_t stride;
  int64_t ahead;  // bytes from here to what will be read later
};

// sums[r] += x[r][k] * (the kPanel values of line k from `column`), for k from 0 to count in order.
template <Format F, int R>
MKD_INLINE void Accumulate(const float* const* x, Lines w, int64_t column, int64_t count, Floats (&sums)[R][2]) {
  const uint8_t* first = w.data + column * BytesPerValue(F);
  const auto add = [&](int64_t k) __attribute__((always_inline)) {
    Floats values[2];
    LoadPanel<F>(first + k * w.stride, values);
    AddOuterProduct<R>(x, k, values, sums);
  };
  int64_t k = 0;
  // With few rows the loop is bound by its count of instructions, so lines that share a cache line go together.
  constexpr int kTogether = kCacheLine / (kPanel * BytesPerValue(F));
  if constexpr (kTogether > 1 && R <= 2) {
    for (; w.stride == kCacheLine / kTogether && k + kTogether <= count; k += kTogether) {
      Prefetch(first + k * w.stride, w.ahead);
      MKD_UNROLL for (int i = 0; i < kTogether; ++i) add(k + i);
    }
  }
  for (; k < count; ++k) {
    Prefetch(first + k * w.stride, w.ahead);
    add(k);
  }
}

// Calls body with `rows`, which is at most kTileRows, as a compile-time constant.
template <int R = kTileRows, typename Body>
MKD_INLINE void WithRows(int rows, Body&& body) {
  if constexpr (R > 1) {
    if (rows < R) return WithRows<R - 1>(rows, body);
  }
  body(std::integral_constant<int, R>{});
}

// Calls body(first, rows) for as few tiles as cover `count` rows, of even sizes.
template <typename Body>
MKD_INLINE void ForTiles(int64_t count, Body&& body) {
  for (int first = 0, tiles = CeilDiv(count, kTileRows); tiles > 0; --tiles) {
    const int rows = (int(count) - first + tiles - 1) / tiles;
    WithRows(rows, [&](auto known) { body(first, known); });
    first += rows;
  }
}

// Calls body with a float format as a compile-time constant.
template <typename Body>
MKD_INLINE void WithFormat(Format format, Body&& body) {
  if (format == Format::kFp8) return body(std::integral_constant<Format, Format::kFp8>{});
  if (format == Format::kBf16) return body(std::integral_constant<Format, Format::kBf16>{});
  body(std::integral_constant<Format, Format::kF32>{});
}

template <typename Body>
MKD_INLINE void WithIntegerFormat(Format format, Body&& body) {
  if (format == Format::kInt8) return body(std::integral_constant<Format, Format::kInt8>{});
  if (format == Format::kInt4) return body(std::integral_constant<Format, Format::kInt4>{});
  if (format == Format::kNvfp4) return body(std::integral_constant<Format, Format::kNvfp4>{});
  if (format == Format::kMxfp4) return body(std::integral_constant<Format, Format::kMxfp4>{});
  body(std::integral_constant<Format, Format::kUint4>{});
}

}  // namespace mkd
