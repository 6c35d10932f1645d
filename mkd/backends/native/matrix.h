// A matrix in the panel layout.
//
// A panel is kPanel rows of the matrix, transposed: [K][kPanel] values. The integer formats have words of four
// bytes or eight nibbles in place of values, and scales and zero points [K / group][kPanel]. INT8 is held plus 128.
// NVFP4 and MXFP4 are laid out as they are. NVFP4's gains, and FP8's scales, keep their plain layout.
#pragma once

#include "tile.h"

namespace mkd {

struct Matrix {
  const uint8_t* codes;
  const uint8_t* scales;
  const uint8_t* zeros;
  const float* gain;  // NVFP4's, of the whole matrix
  bool gain_divides;
  Format format;
  Format scale_format;
  int64_t rows, columns, block_rows, block_columns;
  // Kept, since a panel can be so little work that dividing would show.
  int64_t column_blocks = CeilDiv(columns, block_columns), blocks = CeilDiv(rows, block_rows) * column_blocks;

  int64_t panels() const { return rows / kPanel; }
  int64_t panel_bytes() const { return kPanel * (IsFourBit(format) ? columns / 2 : columns * BytesPerValue(format)); }
  int64_t panels_to_prefetch() const { return CeilDiv(kPrefetchDistance, panel_bytes()); }
  int64_t scale_bytes() const { return scale_format == Format::kF16 ? 2 : BytesPerValue(scale_format); }

  // The matrix at `index` in a stack. Pointers that its format has no use for are never followed.
  Matrix operator[](int64_t index) const {
    Matrix one = *this;
    one.codes += index * panels() * panel_bytes();
    if (format == Format::kFp8 || IsInteger(format)) one.scales += index * blocks * scale_bytes();
    if (format == Format::kUint4) one.zeros += index * blocks;
    if (format == Format::kNvfp4) one.gain += index;
    return one;
  }

  // For half a panel of an integer format. `block` counts from the matrix's first panel.
  template <Format F>
  MKD_INLINE Floats Scales(int64_t block, int half) const {
    if constexpr (F == Format::kNvfp4) {
      Floats both[2];
      LoadFp8(scales + block * kPanel, both);
      return both[half];
    }
    const int64_t at = block * kPanel + half * kLanes;
    if constexpr (F == Format::kMxfp4) {
      const Floats powers = Floats(Words(LoadSignedBytes(scales + at)) << 24 >> 1);
      return MulAdd(powers, Floats{}, powers);  // the code for NaN came out infinite
    }
    if (__builtin_expect(scale_format == Format::kBf16, 1)) return LoadBf16(scales + 2 * at);
    return scale_format == Format::kF16 ? LoadF16(scales + 2 * at) : Load<Floats>(scales + 4 * at);
  }
  MKD_INLINE Ints Zeros(int64_t block, int half) const { return LoadSignedBytes(zeros + block * kPanel + half * kLanes); }

  // Sums of e2m1 are of doubled codes, and NVFP4's are of scales as LoadFp8 gives them.
  template <Format F>
  MKD_INLINE Floats WithGain(Floats sums) const {
    if constexpr (F != Format::kNvfp4) return IsE2m1(F) ? sums * 0.5f : sums;
    sums *= kFp8Gain / 2;
    return gain_divides ? sums / *gain : sums * *gain;
  }
};

}  // namespace mkd
