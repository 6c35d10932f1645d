// Rows of activations times a matrix in the panel layout.
//
// A panel is kPanel rows of the matrix, transposed: [K][kPanel] values, or for INT4 [K / 8][kPanel] words
// of eight nibbles with scales [K / group][kPanel]. FP8 scales keep their plain layout.
#pragma once

#include <memory>

#include "rounding.h"
#include "tile.h"

namespace mkd {

constexpr int kInt8Group = 32, kFp8ActivationGroup = 128;

struct Matrix {
  const uint8_t* codes;
  const uint8_t* scales;
  Format format;
  bool has_bf16_scales;
  int64_t rows, columns, block_rows, block_columns;

  int64_t panels() const { return rows / kPanel; }
  int64_t column_blocks() const { return CeilDiv(columns, block_columns); }
  int64_t panel_bytes() const {
    return kPanel * (format == Format::kInt4 ? columns / 2 : columns * BytesPerValue(format));
  }
  int64_t scale_bytes() const { return has_bf16_scales ? 2 : 4; }

  // The matrix at `index` in a stack.
  Matrix operator[](int64_t index) const {
    Matrix one = *this;
    one.codes += index * panels() * panel_bytes();
    if (format == Format::kFp8 || format == Format::kInt4) {
      one.scales += index * CeilDiv(rows, block_rows) * column_blocks() * scale_bytes();
    }
    return one;
  }
};

// Rows rounded to the activation format. INT4 weights take int8 as integers; all else is held as floats.
class Activations {
 public:
  struct Group {
    int8_t codes[kInt8Group];  // in each eight, the even columns and then the odd, as the nibbles unpack
    float scale;
    int32_t offset;  // cancels the 8 added to each weight
  };

  Activations(int64_t rows, int64_t columns, Format format, Format weights)
      : columns_(columns),
        format_(format),
        are_integers_(format == Format::kInt8 && weights == Format::kInt4),
        // The extra cache line keeps rows from sharing cache sets.
        stride_(are_integers_ ? columns / kInt8Group * sizeof(Group) : columns * sizeof(float) + 64),
        storage_(new uint8_t[rows * stride_]) {}

  bool are_integers() const { return are_integers_; }
  const void* row(int64_t index) const { return storage_.get() + index * stride_; }

  void Set(int64_t index, const float* x) {
    void* to = storage_.get() + index * stride_;
    if (are_integers_) return Quantise(x, static_cast<Group*>(to));
    float* out = static_cast<float*>(to);
    if (format_ == Format::kF32) {
      std::copy_n(x, columns_, out);
    } else if (format_ == Format::kBf16) {
      std::transform(x, x + columns_, out, KeepMantissa<7>);
    } else {
      RoundScaled(x, out);
    }
  }

 private:
  void RoundScaled(const float* x, float* out) const {
    const bool is_fp8 = format_ == Format::kFp8;
    const int64_t width = is_fp8 ? kFp8ActivationGroup : kInt8Group;
    for (int64_t begin = 0; begin < columns_; begin += width) {
      const int64_t end = std::min(begin + width, columns_);
      float peak = 0;
      for (int64_t k = begin; k < end; ++k) peak = std::max(peak, std::abs(x[k]));
      float scale = peak / (is_fp8 ? kFp8Max : 127.0f);
      if (scale == 0) scale = 1;
      for (int64_t k = begin; k < end; ++k) {
        out[k] = scale * (is_fp8 ? RoundToFp8(x[k] / scale) : std::nearbyint(x[k] / scale));
      }
    }
  }

  void Quantise(const float* x, Group* out) const {
    for (const float* end = x + columns_; x < end; x += kInt8Group, ++out) {
      Floats peaks = {}, poison = {};
      for (int k = 0; k < kInt8Group; k += kLanes) {
        peaks = Max(peaks, Abs(Load<Floats>(x + k)));
        poison += Load<Floats>(x + k) * 0.0f;  // integers cannot carry a NaN, so the scale does
      }
      const float scale = MaxLane(peaks) / 127.0f;
      int8_t codes[kInt8Group];
      for (int k = 0; k < kInt8Group; k += kLanes) {
        const Ints steps = RoundToInts(Load<Floats>(x + k) / (scale == 0 ? 1.0f : scale));
        Store(codes + k, __builtin_convertvector(steps, NarrowBytes));
      }
      int32_t sum = 0;
      for (int8_t code : codes) sum += code;
      MKD_UNROLL for (int k = 0; k < kInt8Group; k += 8) {
        MKD_UNROLL for (int i = 0; i < 8; ++i) out->codes[k + i / 2 + 4 * (i % 2)] = codes[k + i];
      }
      out->scale = scale + SumLanes(poison);
      out->offset = -8 * sum;
    }
  }

  int64_t columns_;
  Format format_;
  bool are_integers_;
  int64_t stride_;
  std::unique_ptr<uint8_t[]> storage_;
};

MKD_INLINE Floats Int4Scales(const Matrix& w, int64_t first_block, int64_t block, int half) {
  const int64_t at = (first_block + block) * kPanel + half * kLanes;
  return w.has_bf16_scales ? LoadBf16(w.scales + 2 * at) : Load<Floats>(w.scales + 4 * at);
}

MKD_INLINE Floats Fp8Scales(const Matrix& w, int64_t first_row, int64_t block) {
  auto scale_of = [&](int64_t row) {
    return kFp8Gain * Load<float>(w.scales + 4 * (row / w.block_rows * w.column_blocks() + block));
  };
  Floats scales = Splat(scale_of(first_row));
  if (w.block_rows % kLanes != 0) {
    for (int lane = 1; lane < kLanes; ++lane) scales[lane] = scale_of(first_row + lane);
  }
  return scales;
}

template <Format F, int R>
void FloatTile(const Matrix& w, int64_t panel, const float* const* x, float* const* out) {
  constexpr bool kIsScaled = F == Format::kFp8 || F == Format::kInt4;
  const uint8_t* codes = w.codes + panel * w.panel_bytes();
  const int64_t block_columns = kIsScaled ? w.block_columns : w.columns;
  const int64_t first_block = panel * w.column_blocks();
  for (int r = 0; r < R; ++r) std::fill_n(out[r], kPanel, 0.0f);
  for (int64_t block = 0, begin = 0; begin < w.columns; ++block, begin += block_columns) {
    const int64_t end = std::min(begin + block_columns, w.columns);
    Floats sums[R][2] = {};
    if constexpr (F == Format::kInt4) {
      for (int64_t k = begin; k < end; ++k) {
        const uint8_t* words = codes + k / 8 * 4 * kPanel;
        PrefetchAhead(words);
        auto unpack = [&](int half) {
          return ToFloats(Ints(Load<Words>(words + half * sizeof(Words)) >> int(k % 8 * 4) & 15) - 8);
        };
        AddOuterProduct<R>(x, k, {unpack(0), unpack(1)}, sums);
      }
    } else {
      Accumulate<F, R>(x, codes, kPanel * BytesPerValue(F), begin, end, sums);
    }
    MKD_UNROLL for (int half = 0; half < 2; ++half) {
      const Floats scales = F == Format::kInt4  ? Int4Scales(w, first_block, block, half)
                            : F == Format::kFp8 ? Fp8Scales(w, panel * kPanel + half * kLanes, block)
                                                : Splat(1);
      MKD_UNROLL for (int r = 0; r < R; ++r) {
        float* to = out[r] + half * kLanes;
        Store(to, MulAdd(sums[r][half], scales, Load<Floats>(to)));
      }
    }
  }
}

template <int R>
void IntegerTile(const Matrix& w, int64_t panel, const Activations::Group* const* x, float* const* out) {
  const uint8_t* codes = w.codes + panel * w.panel_bytes();
  const int64_t first_block = panel * w.column_blocks();
  const int groups_per_block_log2 = __builtin_ctzll(w.block_columns / kInt8Group);
  Floats totals[R][2] = {};
  for (int64_t group = 0; group < w.columns / kInt8Group; ++group, codes += kInt8Group / 2 * kPanel) {
    MKD_UNROLL for (int half = 0; half < 2; ++half) {
      Words nibbles[8];
      MKD_UNROLL for (int word = 0; word < 4; ++word) {
        const uint8_t* at = codes + (2 * word + half) * sizeof(Words);
        PrefetchAhead(at);
        nibbles[2 * word] = Load<Words>(at) & 0x0F0F0F0F;
        nibbles[2 * word + 1] = Load<Words>(at) >> 4 & 0x0F0F0F0F;
      }
      const Floats scales = Int4Scales(w, first_block, group >> groups_per_block_log2, half);
      MKD_UNROLL for (int r = 0; r < R; ++r) {
        const Activations::Group& in = x[r][group];
        const Floats dots = ToFloats(DotNibbles(nibbles, in.codes, in.offset));
        totals[r][half] = MulAdd(dots, scales * in.scale, totals[r][half]);
      }
    }
  }
  MKD_UNROLL for (int r = 0; r < R; ++r) {
    Store(out[r], totals[r][0]);
    Store(out[r] + kLanes, totals[r][1]);
  }
}

// For i in [0, count): the kPanel floats at output(i) = row input(i) of x times one panel of w.
template <typename Input, typename Output>
void MultiplyPanel(const Matrix& w, int64_t panel, const Activations& x, int64_t count, Input input,
                   Output output) {
  for (int64_t first = 0, tiles = CeilDiv(count, kTileRows); tiles > 0; --tiles) {
    const int rows = CeilDiv(count - first, tiles);
    const float* floats[kTileRows];
    const Activations::Group* groups[kTileRows];
    float* out[kTileRows];
    for (int r = 0; r < rows; ++r) {
      const void* row = x.row(input(first + r));
      floats[r] = static_cast<const float*>(row);
      groups[r] = static_cast<const Activations::Group*>(row);
      out[r] = output(first + r);
    }
    WithRows(rows, [&](auto tile_rows) {
      constexpr int R = decltype(tile_rows)::value;
      if (x.are_integers()) return IntegerTile<R>(w, panel, groups, out);
      if (w.format == Format::kInt4) return FloatTile<Format::kInt4, R>(w, panel, floats, out);
      WithFormat(w.format, [&](auto format) { FloatTile<decltype(format)::value, R>(w, panel, floats, out); });
    });
    first += rows;
  }
}

}  // namespace mkd
