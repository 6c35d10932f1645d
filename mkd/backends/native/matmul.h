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
constexpr int64_t kRowsPerPass = 64;  // few enough to stay in cache while the panels stream past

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

// Rows rounded to the activation format. They stay narrow where an instruction takes them so, and are
// otherwise held as floats.
class Activations {
 public:
  enum class Held { kFloats, kBf16Pairs, kInt8Groups };

  struct Group {
    int8_t codes[kInt8Group];  // in each eight, the even columns and then the odd, as the nibbles unpack
    float scale;
    int32_t start;  // of its NibbleDot
  };

  Activations(int64_t rows, Format format, const Matrix& w)
      : columns_(w.columns),
        format_(format),
        held_(HowToHold(format, w)),
        // The extra cache line keeps rows from sharing cache sets.
        stride_(held_ == Held::kInt8Groups ? columns_ / kInt8Group * sizeof(Group)
                                           : columns_ * (held_ == Held::kFloats ? 4 : 2) + 64),
        storage_(new uint8_t[rows * stride_]) {}

  Held held() const { return held_; }
  const void* row(int64_t index) const { return storage_.get() + index * stride_; }

  void Set(int64_t index, const float* x) {
    void* to = storage_.get() + index * stride_;
    if (held_ == Held::kInt8Groups) return Quantise(x, static_cast<Group*>(to));
    if (held_ == Held::kBf16Pairs) return void(std::transform(x, x + columns_, static_cast<uint16_t*>(to), EncodeBf16));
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
  static Held HowToHold(Format format, const Matrix& w) {
    if (format == Format::kInt8 && w.format == Format::kInt4) return Held::kInt8Groups;
    const bool pairs_up = w.format == Format::kFp8 && w.columns % 2 == 0 && w.block_columns % 2 == 0;
    return kHasBf16Dot && format == Format::kBf16 && pairs_up ? Held::kBf16Pairs : Held::kFloats;
  }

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
      out->start = NibbleDot::Start(sum);
    }
  }

  int64_t columns_;
  Format format_;
  Held held_;
  int64_t stride_;
  std::unique_ptr<uint8_t[]> storage_;
};

MKD_INLINE Floats Int4Scales(const Matrix& w, int64_t first_block, int64_t block, int half) {
  const int64_t at = (first_block + block) * kPanel + half * kLanes;
  return w.has_bf16_scales ? LoadBf16(w.scales + 2 * at) : Load<Floats>(w.scales + 4 * at);
}

// The scales of half a panel's rows. They are all one unless a device's share has cut the blocks finer.
class Fp8Scales {
 public:
  Fp8Scales(const Matrix& w, int64_t first_row) : w_(w), first_row_(first_row), first_(RowOfScales(first_row)) {}

  Floats operator[](int64_t block) const {
    Floats scales = Splat(first_[block]);
    if (w_.block_rows & (kLanes - 1)) {
      for (int lane = 1; lane < kLanes; ++lane) scales[lane] = RowOfScales(first_row_ + lane)[block];
    }
    return scales;
  }

 private:
  const float* RowOfScales(int64_t row) const {
    return reinterpret_cast<const float*>(w_.scales) + row / w_.block_rows * w_.column_blocks();
  }

  const Matrix& w_;
  int64_t first_row_;
  const float* first_;
};

template <int R>
MKD_INLINE void AddScaled(const Floats (&sums)[R][2], int half, Floats scales, float* const* out) {
  MKD_UNROLL for (int r = 0; r < R; ++r) {
    float* to = out[r] + half * kLanes;
    Store(to, MulAdd(sums[r][half], scales, Load<Floats>(to)));
  }
}

// Columns [begin, end) of a panel as floats, before their scales.
template <Format F>
void Widen(const uint8_t* codes, int64_t begin, int64_t end, float* to) {
  for (int64_t k = begin; k < end; ++k, to += kPanel) {
    Floats values[2];
    if constexpr (F == Format::kInt4) {
      MKD_UNROLL for (int half = 0; half < 2; ++half) {
        const Words words = Load<Words>(codes + k / 8 * 4 * kPanel + half * sizeof(Words));
        values[half] = ToFloats(Ints(words >> int(k % 8 * 4) & 15) - 8);
      }
    } else {
      Prefetch(codes + k * kPanel * BytesPerValue(F));
      LoadPanel<F>(codes + k * kPanel * BytesPerValue(F), values);
    }
    Store(to, values[0]);
    Store(to + kLanes, values[1]);
  }
}

// out[r] += scales * (`length` columns of x[r] from `begin`, times as many lines of w).
template <Format F, int R>
__attribute__((noinline)) void FloatTile(const void* const* x, int64_t begin, int64_t length, const Lines& w,
                                         const Floats (&scales)[2], float* const* out) {
  const float* in[R];
  for (int r = 0; r < R; ++r) in[r] = static_cast<const float*>(x[r]) + begin;
  Floats sums[R][2] = {};
  Accumulate<F, R>(in, w, 0, length, sums);
  MKD_UNROLL for (int half = 0; half < 2; ++half) AddScaled<R>(sums, half, scales[half], out);
}

template <Format F>
void FloatPanel(const Matrix& w, int64_t panel, int64_t count, const void* const* x, float* const* out) {
  constexpr bool kIsScaled = F == Format::kFp8 || F == Format::kInt4;
  constexpr int64_t kLineBytes = kPanel * BytesPerValue(F);
  const uint8_t* codes = w.codes + panel * w.panel_bytes();
  const int64_t block_columns = kIsScaled ? w.block_columns : w.columns;
  const int64_t first_block = panel * w.column_blocks();
  const Fp8Scales fp8_scales[] = {{w, panel * kPanel}, {w, panel * kPanel + kLanes}};
  // Widening costs nearly as much as a tile's multiplies, so many tiles share it. The sums are the same.
  const bool widens = F == Format::kInt4 || (F == Format::kFp8 && count > 2 * kTileRows);
  const std::unique_ptr<Floats[]> storage(widens ? new Floats[2 * block_columns] : nullptr);
  const Lines wide = {reinterpret_cast<const uint8_t*>(storage.get()), kPanel * sizeof(float), 0};
  for (int64_t r = 0; r < count; ++r) std::fill_n(out[r], kPanel, 0.0f);
  for (int64_t block = 0, begin = 0; begin < w.columns; ++block, begin += block_columns) {
    const int64_t length = std::min(block_columns, w.columns - begin);
    Floats scales[2];
    MKD_UNROLL for (int half = 0; half < 2; ++half) {
      scales[half] = F == Format::kInt4  ? Int4Scales(w, first_block, block, half)
                     : F == Format::kFp8 ? fp8_scales[half][block] * kFp8Gain
                                         : Splat(1);
    }
    if (widens) Widen<F>(codes, begin, begin + length, reinterpret_cast<float*>(storage.get()));
    ForTiles(count, [&](int64_t first, auto rows) {
      constexpr int R = decltype(rows)::value;
      if (widens) return FloatTile<Format::kF32, R>(x + first, begin, length, wide, scales, out + first);
      if constexpr (F != Format::kInt4) {
        const Lines stored = {codes + begin * kLineBytes, kLineBytes, kPrefetchDistance};
        FloatTile<F, R>(x + first, begin, length, stored, scales, out + first);
      }
    });
  }
}

#if defined(MKD_BF16_DOT)
template <int R>
void PairTile(const Matrix& w, int64_t panel, const void* const* x, float* const* out) {
  static const Fp8PairDecoder kDecoder;
  const Fp8PairDecoder decode = kDecoder;  // a local copy stays in registers
  const uint8_t* codes = w.codes + panel * w.panel_bytes();
  const Fp8Scales scales[] = {{w, panel * kPanel}, {w, panel * kPanel + kLanes}};
  for (int r = 0; r < R; ++r) std::fill_n(out[r], kPanel, 0.0f);
  for (int64_t block = 0, begin = 0; begin < w.columns; ++block, begin += w.block_columns) {
    Floats sums[R][2] = {};
    for (int64_t k = begin, end = std::min(begin + w.block_columns, w.columns); k < end; k += 2) {
      Words pairs[2];
      Prefetch(codes + k * kPanel);
      decode(codes + k * kPanel, pairs);
      MKD_UNROLL for (int r = 0; r < R; ++r) {
        const uint32_t pair = Load<uint32_t>(static_cast<const uint16_t*>(x[r]) + k);
        sums[r][0] = DotPairs(pairs[0], pair, sums[r][0]);
        sums[r][1] = DotPairs(pairs[1], pair, sums[r][1]);
      }
    }
    MKD_UNROLL for (int half = 0; half < 2; ++half) AddScaled<R>(sums, half, scales[half][block], out);
  }
}
#endif

template <int R>
void IntegerTile(const Matrix& w, int64_t panel, const void* const* x, float* const* out) {
  const uint8_t* codes = w.codes + panel * w.panel_bytes();
  const int64_t first_block = panel * w.column_blocks();
  const int groups_per_block_log2 = __builtin_ctzll(w.block_columns / kInt8Group);
  const auto in = [x](int r, int64_t group) { return static_cast<const Activations::Group*>(x[r]) + group; };
  Floats totals[R][2] = {};
  for (int64_t group = 0; group < w.columns / kInt8Group; ++group) {
    Prefetch(w.scales + (first_block + (group >> groups_per_block_log2)) * kPanel * w.scale_bytes(),
             kPrefetchDistance / 8);
    NibbleDot dots[R][2];
    MKD_UNROLL for (int r = 0; r < R; ++r) dots[r][0] = dots[r][1] = NibbleDot(in(r, group)->start);
    MKD_UNROLL for (int word = 0; word < kInt8Group / 8; ++word, codes += 2 * sizeof(Words)) {
      for (size_t line = 0; line < 2 * sizeof(Words); line += kCacheLine) Prefetch(codes + line);
      MKD_UNROLL for (int is_odd = 0; is_odd < 2; ++is_odd) {
        const Words left = Load<Words>(codes) >> 4 * is_odd & 0x0F0F0F0F;
        const Words right = Load<Words>(codes + sizeof(Words)) >> 4 * is_odd & 0x0F0F0F0F;
        MKD_UNROLL for (int r = 0; r < R; ++r) {
          const Words four = Words{} + Load<uint32_t>(in(r, group)->codes + 8 * word + 4 * is_odd);
          dots[r][0].Add(left, four);
          dots[r][1].Add(right, four);
        }
      }
    }
    MKD_UNROLL for (int half = 0; half < 2; ++half) {
      const Floats scales = Int4Scales(w, first_block, group >> groups_per_block_log2, half);
      MKD_UNROLL for (int r = 0; r < R; ++r) {
        totals[r][half] = MulAdd(ToFloats(dots[r][half].Total()), scales * in(r, group)->scale, totals[r][half]);
      }
    }
  }
  MKD_UNROLL for (int r = 0; r < R; ++r) {
    Store(out[r], totals[r][0]);
    Store(out[r] + kLanes, totals[r][1]);
  }
}

// For i in [0, count): the kPanel floats at output(i) = row input(i) of x times one panel of w.
// The count is at most kRowsPerPass.
template <typename Input, typename Output>
void MultiplyPanel(const Matrix& w, int64_t panel, const Activations& x, int64_t count, Input input,
                   Output output) {
  const void* in[kRowsPerPass];
  float* out[kRowsPerPass];
  for (int64_t i = 0; i < count; ++i) in[i] = x.row(input(i)), out[i] = output(i);
  if (x.held() == Activations::Held::kFloats) {
    if (w.format == Format::kInt4) return FloatPanel<Format::kInt4>(w, panel, count, in, out);
    return WithFormat(w.format, [&](auto format) { FloatPanel<decltype(format)::value>(w, panel, count, in, out); });
  }
  ForTiles(count, [&](int64_t first, auto rows) {
    constexpr int R = decltype(rows)::value;
#if defined(MKD_BF16_DOT)
    if (x.held() == Activations::Held::kBf16Pairs) return PairTile<R>(w, panel, in + first, out + first);
#endif
    IntegerTile<R>(w, panel, in + first, out + first);
  });
}

}  // namespace mkd
