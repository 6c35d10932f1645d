// For each lane, a sum of kColumns products of integer weights with INT8 activations.
//
// Weights are unsigned, so Start, from the sum of the activations, takes their offset off. AddEight takes
// eight columns of a panel, which are kLineWords words for each lane. Column k's activation is held at Place(k).
#pragma once

#include "simd.h"

namespace mkd {

// Stops GCC from loading a value again for each use, or putting off every add to the end and spilling the products.
template <typename Vector>
MKD_INLINE void KeepInRegister(Vector& value) {
#if defined(MKD_AVX512) || defined(MKD_AVX2)
  asm("" : "+v"(value));
#endif
}

#if defined(MKD_AVX512) && defined(__AVX512VNNI__)

constexpr bool kBytesNeedBounds = false;

// Four products in one instruction.
template <int kOffset>
class QuadSum {
 public:
  QuadSum() = default;
  static int32_t Start(int32_t sum) { return -kOffset * sum; }
  MKD_INLINE explicit QuadSum(int32_t start) : sum_(_mm512_set1_epi32(start)) {}
  MKD_INLINE void Add(Words weights, Words x) { sum_ = _mm512_dpbusd_epi32(sum_, __m512i(weights), __m512i(x)); }
  MKD_INLINE void Add(Words first, Words x, Words second, Words y) { Add(first, x), Add(second, y); }
  MKD_INLINE Ints Total() const { return Ints(sum_); }

 private:
  __m512i sum_;
};

template <int kOffset>
using NibbleSum = QuadSum<kOffset>;
using ByteSum = QuadSum<128>;

#else

// Four products of whole bytes fit 16 bits only if the activations of each sign add up to at most 128 in size.
constexpr bool kBytesNeedBounds = true;

// Unsigned bytes times signed ones, with neighbours added.
MKD_INLINE Shorts MultiplyPairs(Words weights, Words x) {
#if defined(MKD_AVX512)
  return Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(x)));
#elif defined(MKD_AVX2)
  return Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)));
#else
  return (Shorts(weights) & 0xFF) * (Shorts(x << 8) >> 8) + (Shorts(weights) >> 8 & 0xFF) * (Shorts(x) >> 8);
#endif
}

MKD_INLINE Ints AddHalves(Shorts halves) {
#if defined(MKD_AVX512)
  return Ints(_mm512_madd_epi16(__m512i(halves), _mm512_set1_epi16(1)));
#elif defined(MKD_AVX2)
  return Ints(_mm256_madd_epi16(__m256i(halves), _mm256_set1_epi16(1)));
#else
  return (Ints(Words(halves) << 16) >> 16) + (Ints(halves) >> 16);
#endif
}

// In two 16-bit halves, each within 16 * 15 * 127, or 8 * 24 * 127 for e2m1.
template <int kOffset>
class NibbleSum {
 public:
  NibbleSum() = default;
  static int32_t Start(int32_t sum) { return uint16_t(-kOffset / 2 * sum) * 0x10001u; }
  MKD_INLINE explicit NibbleSum(int32_t start) : sum_(Shorts(Ints{} + start)) {}
  MKD_INLINE void Add(Words nibbles, Words x) { KeepInRegister(sum_ += MultiplyPairs(nibbles, x)); }
  MKD_INLINE Ints Total() const { return AddHalves(sum_); }

 private:
  Shorts sum_;
};

class ByteSum {
 public:
  ByteSum() = default;
  static int32_t Start(int32_t sum) { return -128 * sum; }
  MKD_INLINE explicit ByteSum(int32_t start) : sum_(Ints{} + start) {}
  MKD_INLINE void Add(Words first, Words x, Words second, Words y) {
    KeepInRegister(sum_ += AddHalves(MultiplyPairs(first, x) + MultiplyPairs(second, y)));
  }
  MKD_INLINE Ints Total() const { return sum_; }

 private:
  Ints sum_;
};

#endif

// Four activations, in every lane.
MKD_INLINE Words Four(const int8_t* x) { return Words{} + Load<uint32_t>(x); }

// In each eight, the even columns come first and then the odd.
template <bool kIsE2m1, typename Sum = NibbleSum<kIsE2m1 ? kE2m1Offset : 8>>
struct FourBitDot : Sum {
  using Sum::Sum;
  static constexpr int kColumns = kIsE2m1 ? 16 : 32, kLineWords = 1;
  static constexpr int Place(int k) { return k / 8 * 8 + k % 8 / 2 + k % 2 * 4; }

  // Of the even or the odd columns, one to a byte.
  MKD_INLINE static Words Weights(const uint8_t* codes, int is_odd) {
    const Words nibbles = Load<Words>(codes) >> 4 * is_odd & 0x0F0F0F0F;
    return kIsE2m1 ? E2m1AsUnsigned(nibbles) : nibbles;
  }

  template <int R>
  MKD_INLINE static void AddEight(const uint8_t* codes, const int8_t* const (&x)[R], FourBitDot (&dots)[R][2]) {
    MKD_UNROLL for (int is_odd = 0; is_odd < 2; ++is_odd) {
      const Words left = Weights(codes, is_odd), right = Weights(codes + sizeof(Words), is_odd);
      MKD_UNROLL for (int r = 0; r < R; ++r) {
        dots[r][0].Add(left, Four(x[r] + 4 * is_odd));
        dots[r][1].Add(right, Four(x[r] + 4 * is_odd));
      }
    }
  }
};

using NibbleDot = FourBitDot<false>;
using E2m1Dot = FourBitDot<true>;

struct ByteDot : ByteSum {
  using ByteSum::ByteSum;
  static constexpr int kColumns = 32, kLineWords = 2;
  static constexpr int Place(int k) { return k; }

  template <int R>
  MKD_INLINE static void AddEight(const uint8_t* codes, const int8_t* const (&x)[R], ByteDot (&dots)[R][2]) {
    Words weights[4];
    MKD_UNROLL for (int i = 0; i < 4; ++i) KeepInRegister(weights[i] = Load<Words>(codes + i * sizeof(Words)));
    MKD_UNROLL for (int r = 0; r < R; ++r) {
      MKD_UNROLL for (int half = 0; half < 2; ++half) {
        dots[r][half].Add(weights[half], Four(x[r]), weights[2 + half], Four(x[r] + 4));
      }
    }
  }
};

}  // namespace mkd
