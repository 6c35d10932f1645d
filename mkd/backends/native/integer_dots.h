// For each lane, a sum of 32 products of integer weights with INT8 activations.
//
// A word of weights is taken in kParts parts. Each part meets one word of activations, so column k of a group
// is held at Place(k). Start, for the sum of the activations, takes off any offset that the parts have.
#pragma once

#include "simd.h"

namespace mkd {

#if defined(MKD_AVX512) && defined(__AVX512VNNI__)

// Four unsigned bytes times four signed ones, in one instruction.
template <int kOffset>
class QuadDot {
 public:
  QuadDot() = default;
  static int32_t Start(int32_t sum) { return -kOffset * sum; }
  MKD_INLINE explicit QuadDot(int32_t start) : sum_(_mm512_set1_epi32(start)) {}
  MKD_INLINE void Add(Words weights, Words x) { sum_ = _mm512_dpbusd_epi32(sum_, __m512i(weights), __m512i(x)); }
  MKD_INLINE Ints Total() const { return Ints(sum_); }

 private:
  __m512i sum_;
};

using NibbleSum = QuadDot<8>;

struct ByteDot : QuadDot<128> {
  using QuadDot::QuadDot;
  using Code = int8_t;
  static constexpr int kParts = 1, kColumnsPerWord = 4;
  static constexpr float kGain = 1;
  static constexpr int Place(int k) { return k; }
  MKD_INLINE static Words Part(Words weights, int) { return weights ^ 0x80808080; }
};

#else

// For each lane, the sum of its two products of 16-bit numbers.
MKD_INLINE Ints AddProductPairs(Shorts a, Shorts b) {
#if defined(MKD_AVX512)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(MKD_AVX2)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

// Stops GCC from putting off every add to the end, and spilling the products.
template <typename Vector>
MKD_INLINE void KeepInRegister(Vector& sum) {
#if defined(MKD_AVX512) || defined(MKD_AVX2)
  asm("" : "+v"(sum));
#endif
}

// In two 16-bit halves, each within 16 * 15 * 127.
class NibbleSum {
 public:
  NibbleSum() = default;
  static int32_t Start(int32_t sum) { return uint16_t(-4 * sum) * 0x10001u; }
  MKD_INLINE explicit NibbleSum(int32_t start) : sum_(Shorts(Ints{} + start)) {}
  MKD_INLINE void Add(Words nibbles, Words x) {
#if defined(MKD_AVX512)
    sum_ += Shorts(_mm512_maddubs_epi16(__m512i(nibbles), __m512i(x)));
#elif defined(MKD_AVX2)
    sum_ += Shorts(_mm256_maddubs_epi16(__m256i(nibbles), __m256i(x)));
#else
    sum_ += (Shorts(nibbles) & 0xFF) * (Shorts(x << 8) >> 8) + (Shorts(nibbles) >> 8) * (Shorts(x) >> 8);
#endif
    KeepInRegister(sum_);
  }
  MKD_INLINE Ints Total() const { return AddProductPairs(sum_, Shorts{} + 1); }

 private:
  Shorts sum_;
};

// The instruction for bytes would saturate, so both sides are 16 bits wide. A weight gets there in one step by
// standing in the high byte, which makes the sum 256 times too large.
class ByteDot {
 public:
  using Code = int16_t;
  static constexpr int kParts = 2, kColumnsPerWord = 4;
  static constexpr float kGain = 1.0f / 256;
  static constexpr int Place(int k) { return k / 4 * 4 + k % 4 / 2 + k % 2 * 2; }
  MKD_INLINE static Words Part(Words weights, int is_odd) {
    return is_odd ? weights & 0xFF00FF00 : Words(Shorts(weights) << 8);
  }

  ByteDot() = default;
  static int32_t Start(int32_t) { return 0; }
  MKD_INLINE explicit ByteDot(int32_t) : sum_{} {}
  MKD_INLINE void Add(Words weights, Words x) {
    sum_ += AddProductPairs(Shorts(weights), Shorts(x));
    KeepInRegister(sum_);
  }
  MKD_INLINE Ints Total() const { return sum_; }

 private:
  Ints sum_;
};

#endif

// Of nibbles less 8. In each eight, the even columns come first and then the odd.
struct NibbleDot : NibbleSum {
  using NibbleSum::NibbleSum;
  using Code = int8_t;
  static constexpr int kParts = 2, kColumnsPerWord = 8;
  static constexpr float kGain = 1;
  static constexpr int Place(int k) { return k / 8 * 8 + k % 8 / 2 + k % 2 * 4; }
  MKD_INLINE static Words Part(Words weights, int is_odd) { return weights >> 4 * is_odd & 0x0F0F0F0F; }
};

}  // namespace mkd
