// A matrix in the panel layout.
//
// A panel is kPanel rows of the matrix, transposed: [K][kPanel] values. The integer formats have words of four
// bytes or eight nibbles in place of values, and scales and zero points [K / group][kPanel]. INT8 is held plus 128.
// FP8 scales keep their plain layout.
#pragma once

#include "tile.h"

namespace mkd {

struct Matrix {
  const uint8_t* codes;
  const uint8_t* scales;
  const uint8_t* zeros;
  Format format;
  Format scale_format;
  int64_t rows, columns, block_rows, block_columns;
  // Kept, since a panel can be so little work that dividing would show.
  int64_t column_blocks = CeilDiv(columns, block_columns), blocks = CeilDiv(rows, block_rows) * column_blocks;

  int64_t panels() const { return rows / kPanel; }
  int64_t panel_bytes() const { return kPanel * (IsFourBit(format) ? columns / 2 : columns * BytesPerValue(format)); }
  int64_t panels_to_prefetch() const { return CeilDiv(kPrefetchDistance, panel_bytes()); }
  int64_t scale_bytes() const { return scale_format == Format::kF32 ? 4 : 2; }

  // The matrix at `index` in a stack. Pointers that its format has no use for are never followed.
  Matrix operator[](int64_t index) const {
    Matrix one = *this;
    one.codes += index * panels() * panel_bytes();
    if (format == Format::kFp8 || IsInteger(format)) one.scales += index * blocks * scale_bytes();
    if (format == Format::kUint4) one.zeros += index * blocks;
    return one;
  }

  // For half a panel of an integer format. `block` counts from the matrix's first panel.
  MKD_INLINE Floats Scales(int64_t block, int half) const {
    const int64_t at = block * kPanel + half * kLanes;
    if (__builtin_expect(scale_format == Format::kBf16, 1)) return LoadBf16(scales + 2 * at);
    return scale_format == Format::kF16 ? LoadF16(scales + 2 * at) : Load<Floats>(scales + 4 * at);
  }
  MKD_INLINE Ints Zeros(int64_t block, int half) const { return LoadSignedBytes(zeros + block * kPanel + half * kLanes); }
};

}  // namespace mkd
