// Rows of activations times a matrix in the panel layout.
#pragma once

#include <memory>

#include "activations.h"

namespace mkd {

constexpr int64_t kRowsPerPass = 64;  // few enough to stay in cache while the panels stream past

// The scales of half a panel's rows. In the usual blocks they are all one.
class Fp8Scales {
 public:
  Fp8Scales(const Matrix& w, int64_t first_row) : w_(w), first_row_(first_row), first_(RowOfScales(first_row)) {}

  Floats operator[](int64_t block) const {
    Floats scales = Splat(first_[block]);
    if (w_.block_rows == 1) {
      for (int lane = 1; lane < kLanes; ++lane) scales[lane] = first_[lane * w_.column_blocks + block];
    } else if (w_.block_rows & (kLanes - 1)) {
      for (int lane = 1; lane < kLanes; ++lane) scales[lane] = RowOfScales(first_row_ + lane)[block];
    }
    return scales;
  }

 private:
  const float* RowOfScales(int64_t row) const {
    return reinterpret_cast<const float*>(w_.scales) + row / w_.block_rows * w_.column_blocks;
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
void Widen(const uint8_t* codes, int64_t begin, int64_t end, const Ints (&zeros)[2], float* to) {
  for (int64_t k = begin; k < end; ++k, to += kPanel) {
    Floats values[2];
    if constexpr (IsInteger(F)) {
      constexpr int kBits = IsFourBit(F) ? 4 : 8, kPerWord = 32 / kBits;
      MKD_UNROLL for (int half = 0; half < 2; ++half) {
        const Words words = Load<Words>(codes + k / kPerWord * 4 * kPanel + half * sizeof(Words));
        values[half] = ToFloats(Ints(words >> int(k % kPerWord * kBits) & (1 << kBits) - 1) - zeros[half]);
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
  constexpr bool kIsScaled = F == Format::kFp8 || IsInteger(F);
  constexpr int64_t kLineBytes = kPanel * BytesPerValue(F);
  const uint8_t* codes = w.codes + panel * w.panel_bytes();
  const int64_t block_columns = kIsScaled ? w.block_columns : w.columns;
  const int64_t first_block = panel * w.column_blocks;
  const Fp8Scales fp8_scales[] = {{w, panel * kPanel}, {w, panel * kPanel + kLanes}};
  // Widening costs nearly as much as a tile's multiplies, so many tiles share it. The sums are the same.
  const bool widens = IsInteger(F) || (F == Format::kFp8 && count > 2 * kTileRows);
  const std::unique_ptr<Floats[]> storage(widens ? new Floats[2 * block_columns] : nullptr);
  const Lines wide = {reinterpret_cast<const uint8_t*>(storage.get()), kPanel * sizeof(float), 0};
  for (int64_t r = 0; r < count; ++r) std::fill_n(out[r], kPanel, 0.0f);
  for (int64_t block = 0, begin = 0; begin < w.columns; ++block, begin += block_columns) {
    const int64_t length = std::min(block_columns, w.columns - begin);
    Floats scales[2];
    Ints zeros[2];
    MKD_UNROLL for (int half = 0; half < 2; ++half) {
      zeros[half] = F == Format::kUint4 ? w.Zeros(first_block + block, half) : Ints{} + (IsFourBit(F) ? 8 : 128);
      scales[half] = IsInteger(F)        ? w.Scales<F>(first_block + block, half)
                     : F == Format::kFp8 ? fp8_scales[half][block] * kFp8Gain
                                         : Splat(1);
    }
    if (widens) Widen<F>(codes, begin, begin + length, zeros, reinterpret_cast<float*>(storage.get()));
    ForTiles(count, [&](int64_t first, auto rows) {
      constexpr int R = decltype(rows)::value;
      if (widens) return FloatTile<Format::kF32, R>(x + first, begin, length, wide, scales, out + first);
      if constexpr (!IsInteger(F)) {
        const Lines stored = {codes + begin * kLineBytes, kLineBytes, kPrefetchDistance};
        FloatTile<F, R>(x + first, begin, length, stored, scales, out + first);
      }
    });
  }
}

// Columns [begin, end) of a panel of e2m1 as floats, times their scales, which is exact.
template <Format F>
void WidenE2m1(const Matrix& w, int64_t panel, int64_t begin, int64_t end, float* to) {
  for (int64_t k = begin; k < end; k += 8, to += 8 * kPanel) {
    const uint8_t* codes = w.codes + panel * w.panel_bytes() + k / 2 * kPanel;
    Prefetch(codes);
    MKD_UNROLL for (int half = 0; half < 2; ++half) {
      const Floats scales = w.Scales<F>(panel * w.column_blocks + k / E2m1Block(F), half);
      MKD_UNROLL for (int column = 0; column < 8; ++column) {
        const Words weights = E2m1Dot::Weights(codes + half * sizeof(Words), column % 2);
        const Ints doubled = Ints(weights >> column / 2 * 8 & 0xFF) - kE2m1Offset;
        Store(to + column * kPanel + half * kLanes, ToFloats(doubled) * scales);
      }
    }
  }
}

// FloatPanel for e2m1, whose blocks are too short to be worth a tile each, so their scales go into the weights.
template <Format F>
void E2m1Panel(const Matrix& w, int64_t panel, int64_t count, const void* const* x, float* const* out) {
  constexpr int64_t kColumns = 64;
  alignas(Floats) float widened[kColumns * kPanel];
  const Lines wide = {reinterpret_cast<const uint8_t*>(widened), kPanel * sizeof(float), 0};
  const Floats ones[2] = {Splat(1), Splat(1)};
  for (int64_t r = 0; r < count; ++r) std::fill_n(out[r], kPanel, 0.0f);
  for (int64_t begin = 0; begin < w.columns; begin += kColumns) {
    const int64_t length = std::min(kColumns, w.columns - begin);
    WidenE2m1<F>(w, panel, begin, begin + length, widened);
    ForTiles(count, [&](int64_t first, auto rows) {
      FloatTile<Format::kF32, decltype(rows)::value>(x + first, begin, length, wide, ones, out + first);
    });
  }
  for (int64_t r = 0; r < count; ++r) {
    for (float* sums : {out[r], out[r] + kLanes}) Store(sums, w.WithGain<F>(Load<Floats>(sums)));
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

// What a tile fetches for later. A panel's tiles share that out, so that memory is as busy under the last as the first.
struct Fetch {
  int64_t panels_ahead;
  int64_t first_byte, bytes_per_line;  // of that panel, and for each cache line that the tile reads of its own
};

template <Format F, int R>
__attribute__((noinline)) void IntegerTile(const Matrix& w, int64_t panel, Fetch fetch, const void* const* x,
                                           float* const* out) {
  using Dot = std::conditional_t<IsFourBit(F), FourBitDot<IsE2m1(F)>, ByteDot>;
  constexpr int kDots = kInt8Group / Dot::kColumns;  // in a group
  constexpr bool kBlockForEachDot = F == Format::kNvfp4;
  constexpr int kEightColumns = 2 * Dot::kLineWords * sizeof(Words);  // bytes
  const uint8_t* codes = w.codes + panel * w.panel_bytes();
  const int64_t first_block = panel * w.column_blocks;
  const int groups_per_block_log2 = kBlockForEachDot ? 0 : __builtin_ctzll(w.block_columns / kInt8Group);
  const auto in = [x](int r, int64_t group) { return static_cast<const Group*>(x[r]) + group; };
  const int64_t zeros_ahead = fetch.panels_ahead * w.column_blocks * kPanel, scale_bytes = w.scale_bytes();
  const uint8_t* fetching = codes + fetch.panels_ahead * w.panel_bytes() + fetch.first_byte;
  Floats totals[R][2] = {};
  for (int64_t group = 0; group < w.columns / kInt8Group; ++group) {
    const int64_t block = first_block + (kBlockForEachDot ? group * kDots : group >> groups_per_block_log2);
    Prefetch(w.scales + (block * kPanel + zeros_ahead) * scale_bytes, 0);
    if (F == Format::kUint4) Prefetch(w.zeros + block * kPanel, zeros_ahead);
    MKD_UNROLL for (int dot = 0; dot < kDots; ++dot) {
      Dot dots[R][2];
      MKD_UNROLL for (int r = 0; r < R; ++r) {
        dots[r][0] = dots[r][1] = Dot(F == Format::kUint4 ? 0 : in(r, group)->starts[dot]);
      }
      MKD_UNROLL for (int column = 0; column < Dot::kColumns; column += 8, codes += kEightColumns) {
        for (int line = 0; line < kEightColumns; line += kCacheLine, fetching += fetch.bytes_per_line) {
          Prefetch(fetching, 0);
        }
        const int8_t* eight[R];
        MKD_UNROLL for (int r = 0; r < R; ++r) eight[r] = in(r, group)->codes + dot * Dot::kColumns + column;
        Dot::AddEight(codes, eight, dots);
      }
      MKD_UNROLL for (int half = 0; half < 2; ++half) {
        const Floats scales = w.Scales<F>(kBlockForEachDot ? block + dot : block, half);
        const Floats offsets = F == Format::kUint4 ? ToFloats(-w.Zeros(block, half)) : Floats{};
        MKD_UNROLL for (int r = 0; r < R; ++r) {
          Floats sums = ToFloats(dots[r][half].Total());
          if (F == Format::kUint4) sums = MulAdd(offsets, Splat(in(r, group)->sum), sums);  // exact
          totals[r][half] = MulAdd(sums, scales * in(r, group)->scale, totals[r][half]);
        }
      }
    }
  }
  MKD_UNROLL for (int r = 0; r < R; ++r) {
    MKD_UNROLL for (int half = 0; half < 2; ++half) Store(out[r] + half * kLanes, w.WithGain<F>(totals[r][half]));
  }
}

// For i in [0, count): the kPanel floats at output(i) = row input(i) of x times one panel of w.
// The count is at most kRowsPerPass. The panel that lies `ahead` of this one in the stack is fetched meanwhile.
template <typename Input, typename Output>
void MultiplyPanel(const Matrix& w, int64_t panel, int64_t ahead, const Activations& x, int64_t count, Input input,
                   Output output) {
  const void* in[kRowsPerPass];
  float* out[kRowsPerPass];
  for (int64_t i = 0; i < count; ++i) in[i] = x.row(input(i)), out[i] = output(i);
  if (x.held() == Activations::Held::kFloats) {
    const auto multiply = [&](auto format) {
      constexpr Format F = decltype(format)::value;
      if constexpr (IsE2m1(F)) {
        E2m1Panel<F>(w, panel, count, in, out);
      } else {
        FloatPanel<F>(w, panel, count, in, out);
      }
    };
    return IsInteger(w.format) ? WithIntegerFormat(w.format, multiply) : WithFormat(w.format, multiply);
  }
  Fetch fetch = {ahead, 0, count <= kTileRows ? kCacheLine : CeilDiv(kCacheLine, CeilDiv(count, kTileRows))};
  ForTiles(count, [&](int64_t first, auto rows) {
    constexpr int R = decltype(rows)::value;
#if defined(MKD_BF16_DOT)
    if (x.held() == Activations::Held::kBf16Pairs) return PairTile<R>(w, panel, in + first, out + first);
#endif
    WithIntegerFormat(w.format, [&](auto format) {
      IntegerTile<decltype(format)::value, R>(w, panel, fetch, in + first, out + first);
    });
    fetch.first_byte += w.panel_bytes() / kCacheLine * fetch.bytes_per_line;
  });
}

}  // namespace mkd
