// Writing a matrix into the panel layout as it loads, in one pass: as it is, or quantised from bfloat16.
//
// The quantisers give the same bits as `encode` in formats/weights.py, which defines them, several times faster than XLA.
// They transpose first, so that lanes are rows and a group's extreme needs no work across lanes.
#include <algorithm>

#include "rounding.h"

namespace mkd {
namespace {

using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

// A panel is taken kStripBytes of each row at a time. In bfloat16 that is the widest block of any format.
constexpr int64_t kBlock = 128, kStripBytes = 2 * kBlock, kStripWords = kStripBytes / 4;
using Strip = Words[kStripWords][2];

// Lanes of `first` count from 0, and then those of `second`.
template <typename Vector, int... kLane>
MKD_INLINE Vector Shuffle(Vector first, Vector second) {
#if defined(__clang__)
  return __builtin_shufflevector(first, second, kLane...);
#else
  return __builtin_shuffle(first, second, Vector{kLane...});
#endif
}

template <int kDistance, int... kLane>
MKD_INLINE void Transpose(Words (&rows)[kLanes], std::integer_sequence<int, kLane...> lanes) {
  MKD_UNROLL for (int row = 0; row < kLanes; ++row) {
    if (row & kDistance) continue;
    const Words upper = rows[row], lower = rows[row + kDistance];
    rows[row] = Shuffle<Words, (kLane & kDistance ? kLanes + kLane - kDistance : kLane)...>(upper, lower);
    rows[row + kDistance] = Shuffle<Words, (kLane & kDistance ? kLanes + kLane : kLane + kDistance)...>(upper, lower);
  }
  if constexpr (kDistance > 1) Transpose<kDistance / 2>(rows, lanes);
}

// `bytes` of each of a panel's rows, padded with zeros.
MKD_INLINE void LoadStrip(const uint8_t* from, int64_t stride, int64_t bytes, Strip& strip) {
  uint8_t padded[kPanel * kStripBytes];
  if (bytes < kStripBytes) {
    std::memset(padded, 0, sizeof padded);
    for (int row = 0; row < kPanel; ++row) std::memcpy(padded + row * kStripBytes, from + row * stride, bytes);
    from = padded, stride = kStripBytes;
  }
  for (int half = 0; half < 2; ++half) {
    for (int word = 0; word < kStripWords; word += kLanes) {
      Words tile[kLanes];
      MKD_UNROLL for (int i = 0; i < kLanes; ++i) tile[i] = Load<Words>(from + (half * kLanes + i) * stride + 4 * word);
      Transpose<kLanes / 2>(tile, std::make_integer_sequence<int, kLanes>{});
      MKD_UNROLL for (int i = 0; i < kLanes; ++i) strip[word + i][half] = tile[i];
    }
  }
}

// Calls use(strip, first byte, bytes) along one panel.
template <typename Use>
MKD_INLINE void ForEachStrip(const uint8_t* panel, int64_t row_bytes, const Use& use) {
  for (int64_t at = 0; at < row_bytes; at += kStripBytes) {
    const int64_t bytes = std::min(kStripBytes, row_bytes - at);
    Strip strip;
    LoadStrip(panel + at, row_bytes, bytes, strip);
    use(strip, at, bytes);
  }
}

// Four columns of a panel, from value(column, half), each of which fits a signed byte.
template <typename Value>
MKD_INLINE void StoreFourColumns(int8_t* to, const Value& value) {
  constexpr int kAtOnce = 32 / kLanes;
  MKD_UNROLL for (int first = 0; first < 8; first += kAtOnce) {
    Ints values[kAtOnce];
    MKD_UNROLL for (int i = 0; i < kAtOnce; ++i) values[i] = value((first + i) / 2, (first + i) % 2);
    StoreAsBytes(values, to + first * kLanes);
  }
}

// Turns a strip of words into one of items of `item_bytes`, in place.
template <int... kLane>
MKD_INLINE void SplitWords(Strip& strip, int64_t item_bytes, std::integer_sequence<int, kLane...>) {
  for (auto& word : strip) {
    const Words halves[2] = {word[0], word[1]};
    if (item_bytes == 2) {
      word[0] = Words(Shuffle<Halves, 2 * kLane...>(Halves(halves[0]), Halves(halves[1])));
      word[1] = Words(Shuffle<Halves, (2 * kLane + 1)...>(Halves(halves[0]), Halves(halves[1])));
    } else {
      StoreFourColumns(reinterpret_cast<int8_t*>(word),
                       [&](int column, int half) { return Ints(halves[half] << (24 - 8 * column)) >> 24; });
    }
  }
}

MKD_INLINE Floats Bf16Column(const Strip& strip, int64_t column, int half) {
  const Words pair = strip[column / 2][half];
  return Floats(column % 2 ? pair & 0xFFFF0000 : pair << 16);
}

// XLA flushes subnormals and has its own way with NaN, so a block whose largest size is not ordinary is left to it.
template <typename Bits>
MKD_INLINE auto IsUnusual(Bits size) {
  constexpr uint32_t kSmallest = (127 - 90) << 23, kInfinity = 0x7F800000;
  return (size != 0) & ((size < kSmallest) | (size >= kInfinity));
}

// Of `group` columns, the value of greatest size. The positive one wins a tie.
MKD_INLINE Floats Extreme(const Strip& strip, int64_t first, int64_t group, int half) {
  Halves best = {};
  for (int64_t word = first / 2; word < (first + group) / 2; ++word) {
    const Halves bits = Halves(strip[word][half]), rank = bits << 1 | ~bits >> 15;
    best = rank > best ? rank : best;
  }
  const Words low = Words(best) & 0xFFFF, high = Words(best) >> 16, rank = low > high ? low : high;
  return Floats(rank >> 1 << 16 | ~rank << 31);
}

MKD_INLINE Floats RoundToBf16(Floats values) {
  const Words bits = Words(values);
  return Floats((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

// As EncodeFp8, for values that do not overflow, and as a signed byte.
MKD_INLINE Ints Fp8Codes(Floats values) {
  const Floats size = Abs(values);
  const Ints bits = Ints(size), normal = (bits + (0x7FFFF - (120 << 23)) + (bits >> 20 & 1)) >> 20;
  const Ints code = size < 0x1p-6f ? Ints(size + 0x1p14f) & 15 : normal;
  return code | (Ints(values) >> 31 << 7);
}

// One group of half a panel, as codes of kBits that fill words. `words` is where the group's first goes.
template <int kBits>
MKD_INLINE void EncodeGroup(const Strip& strip, int64_t first, int64_t group, int half, Floats scales, Words (*words)[2]) {
  constexpr int kPerWord = 32 / kBits, kMiddle = 1 << (kBits - 1), kLowest = kBits == 4 ? -8 : -127;
  for (int64_t word = 0; word < group / kPerWord; ++word) {
    Words packed = {};
    MKD_UNROLL for (int i = 0; i < kPerWord; ++i) {
      const Floats steps = Bf16Column(strip, (first / kPerWord + word) * kPerWord + i, half) / scales;
      packed |= Words(RoundToInts(Max(Min(steps, Splat(kMiddle - 1)), Splat(kLowest))) + kMiddle) << (kBits * i);
    }
    words[word][half] = packed;
  }
}

template <int kBits>
bool EncodeIntegers(const uint8_t* from, int64_t rows, int64_t columns, int64_t group, uint8_t* codes, uint16_t* scales) {
  Ints unusual = {};
  for (int64_t row = 0; row < rows; row += kPanel) {
    ForEachStrip(from + 2 * row * columns, 2 * columns, [&](const Strip& strip, int64_t, int64_t bytes) {
      Words encoded[kBlock * kBits / 32][2];
      for (int64_t first = 0; first < bytes / 2; first += group) {
        for (int half = 0; half < 2; ++half, scales += kLanes) {
          const Floats extreme = Extreme(strip, first, group, half);
          unusual |= IsUnusual(Words(Abs(extreme)));
          const Floats step = kBits == 4 ? extreme * -0.125f : RoundToBf16(Abs(extreme) * float(1.0 / 127));
          const Floats scale = step == 0 ? Splat(1) : step;
          Store(scales, __builtin_convertvector(Words(scale) >> 16, NarrowShorts));
          EncodeGroup<kBits>(strip, first, group, half, scale, encoded + first * kBits / 32);
        }
      }
      const int64_t written = kPanel * (bytes / 2) * kBits / 8;
      std::memcpy(codes, encoded, written);
      codes += written;
    });
  }
  return SumLanes(unusual) == 0;
}

// The scales of one row of blocks.
bool FindFp8Scales(const uint8_t* from, int64_t rows, int64_t columns, float* scales) {
  for (int64_t first = 0; first < columns; first += kBlock) {
    const int64_t width = std::min(kBlock, columns - first);
    int16_t peaks[kBlock] = {};
    for (int64_t row = 0; row < rows; ++row) {
      const uint8_t* values = from + 2 * (row * columns + first);
      for (int64_t i = 0; i < width; ++i) peaks[i] = std::max<int16_t>(peaks[i], Load<int16_t>(values + 2 * i) & 0x7FFF);
    }
    const uint32_t peak = uint32_t(*std::max_element(peaks, peaks + kBlock)) << 16;
    if (IsUnusual(peak)) return false;
    *scales++ = peak ? Load<float>(&peak) * (1 / kFp8Max) : 1;
  }
  return true;
}

}  // namespace

// Each takes one matrix of whole panels. The quantisers return false, with the result unfinished, for unusual values.

extern "C" void mkd_lay_out(const uint8_t* from, int64_t rows, int64_t row_bytes, int64_t item_bytes, uint8_t* to) {
  for (int64_t row = 0; row < rows; row += kPanel) {
    ForEachStrip(from + row * row_bytes, row_bytes, [&](Strip& strip, int64_t at, int64_t bytes) {
      if (item_bytes < 4) SplitWords(strip, item_bytes, std::make_integer_sequence<int, kPanel>{});
      std::memcpy(to + row * row_bytes + at * kPanel, strip, bytes * kPanel);
    });
  }
}

extern "C" bool mkd_encode_integers(const uint8_t* from, int64_t rows, int64_t columns, int64_t bits, int64_t group,
                                    uint8_t* codes, uint16_t* scales) {
  return (bits == 4 ? EncodeIntegers<4> : EncodeIntegers<8>)(from, rows, columns, group, codes, scales);
}

extern "C" bool mkd_encode_fp8(const uint8_t* from, int64_t rows, int64_t columns, uint8_t* codes, float* scales) {
  for (int64_t row = 0; row < rows; row += kPanel) {
    const uint8_t* panel = from + 2 * row * columns;
    float* own = scales + row / kBlock * ((columns + kBlock - 1) / kBlock);
    if (row % kBlock == 0 && !FindFp8Scales(panel, std::min(kBlock, rows - row), columns, own)) return false;
    ForEachStrip(panel, 2 * columns, [&](const Strip& strip, int64_t at, int64_t bytes) {
      const Floats scale = Splat(own[at / kStripBytes]);
      int8_t encoded[kBlock * kPanel];
      for (int64_t fours = 0; fours < kBlock / 4; ++fours) {
        StoreFourColumns(encoded + 4 * fours * kPanel, [&](int column, int half) {
          return Fp8Codes(Bf16Column(strip, 4 * fours + column, half) / scale);
        });
      }
      std::memcpy(codes + row * columns + at / 2 * kPanel, encoded, bytes / 2 * kPanel);
    });
  }
  return true;
}

}  // namespace mkd
