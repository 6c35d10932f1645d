// With integer_dots.h, the only file that knows instruction sets: AVX-512, AVX2, or portable compiler vectors.
// Lanes are always different outputs, so one output's terms are summed in one order on any batch.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512BW__)
#define MKD_AVX512
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define MKD_AVX2
#endif
#if defined(MKD_AVX512) || defined(MKD_AVX2)
#include <immintrin.h>
#endif

#if defined(MKD_AVX512) && defined(__AVX512BF16__) && defined(__AVX512VBMI__)
#define MKD_BF16_DOT
#endif

#define MKD_INLINE inline __attribute__((always_inline))
#define MKD_UNROLL _Pragma("GCC unroll 16")

namespace mkd {

// kTileRows rows by two vectors of accumulators fit in the registers.
#if defined(MKD_AVX512)
constexpr int kLanes = 16, kTileRows = 8;
#if defined(__AVX512VNNI__)
constexpr char kInstructionSet[] = "AVX-512";
#else
constexpr char kInstructionSet[] = "AVX-512 but no VNNI";
#endif
#elif defined(MKD_AVX2)
constexpr int kLanes = 8, kTileRows = 6;
constexpr char kInstructionSet[] = "AVX2";
#else
constexpr int kLanes = 4, kTileRows = 4;
constexpr char kInstructionSet[] = "portable";
#endif
constexpr int kPanel = 2 * kLanes, kCacheLine = 64;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
using NarrowShorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using NarrowBytes = int8_t __attribute__((vector_size(kLanes)));

template <typename T>
MKD_INLINE T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
MKD_INLINE void Store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The processor's own prefetcher stops at the end of each 4 KiB page, and decode reads everything once.
// The address need not be valid.
constexpr int64_t kPrefetchDistance = 8192;
MKD_INLINE void Prefetch(const void* reading, int64_t ahead = kPrefetchDistance) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(reading) + ahead), 0, 2);
}

MKD_INLINE Floats Splat(float value) { return value - Floats{}; }
MKD_INLINE Floats ToFloats(Ints values) { return __builtin_convertvector(values, Floats); }
MKD_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }
MKD_INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }
MKD_INLINE Floats Abs(Floats a) { return Floats(Ints(a) & 0x7FFFFFFF); }

// Built with contraction off, so this is the only place where a multiply and an add fuse.
MKD_INLINE Floats MulAdd(Floats a, Floats b, Floats c) {
#if defined(MKD_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(MKD_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__FP_FAST_FMAF)
  for (int i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

template <typename Vector>
MKD_INLINE auto SumLanes(Vector values) {
  auto sum = values[0];
  for (int i = 1; i < kLanes; ++i) sum += values[i];
  return sum;
}

template <int kDistance, typename Vector, int... kLane>
MKD_INLINE Vector SwapLanes(Vector values, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(values, values, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(values, Ints{(kLane ^ kDistance)...});
#endif
}

// Each lane changes places with the one kDistance away, which is a power of two.
template <int kDistance, typename Vector>
MKD_INLINE Vector SwapLanes(Vector values) {
  return SwapLanes<kDistance>(values, std::make_integer_sequence<int, kLanes>{});
}

template <int kDistance = kLanes / 2, typename Vector, typename Combine>
MKD_INLINE auto FoldLanes(Vector values, Combine combine) {
  values = combine(values, SwapLanes<kDistance>(values));
  if constexpr (kDistance > 1) return FoldLanes<kDistance / 2>(values, combine);
  return values[0];
}

MKD_INLINE float MaxLane(Floats values) {
  return FoldLanes(values, [](Floats a, Floats b) { return Max(a, b); });
}

// Quicker than SumLanes, for sums that are exact.
template <typename Vector>
MKD_INLINE auto SumLanesInAnyOrder(Vector values) {
  return FoldLanes(values, [](Vector a, Vector b) { return a + b; });
}

// 32 numbers that each fit a signed byte.
MKD_INLINE void StoreAsBytes(const Ints (&values)[32 / kLanes], int8_t* to) {
#if defined(MKD_AVX2)
  const __m256i low = _mm256_packs_epi32(__m256i(values[0]), __m256i(values[1]));
  const __m256i high = _mm256_packs_epi32(__m256i(values[2]), __m256i(values[3]));
  Store(to, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
  for (int i = 0; i < 32 / kLanes; ++i) Store(to + i * kLanes, __builtin_convertvector(values[i], NarrowBytes));
#endif
}

// Adding this to a float below 2^22 leaves the nearest integer in its low bits, ties to even.
constexpr float kRounder = 12582912.0f;
MKD_INLINE Ints RoundToInts(Floats values) { return Ints(values + kRounder) - Ints(Splat(kRounder)); }

// Within two units in the last place. Exactly 1 at 0 and exactly 0 below -87; NaN stays NaN.
MKD_INLINE Floats Exp(Floats x) {
  const Floats bounded = x > 88.0f ? Splat(88.0f) : x < -87.0f ? Splat(-87.0f) : x;
  const Ints power = RoundToInts(bounded * 1.44269504f);
  Floats rest = MulAdd(ToFloats(power), Splat(-0.693359375f), bounded);
  rest = MulAdd(ToFloats(power), Splat(2.12194440e-4f), rest);
  Floats series = Splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = MulAdd(series, rest, Splat(term));
  }
  return x < -87.0f ? Floats{} : series * Floats(Words(power + 127) << 23);
}

MKD_INLINE Floats LoadF16(const void* from) {
#if defined(MKD_AVX512)
  return _mm512_cvtph_ps(Load<__m256i>(from));
#elif defined(MKD_AVX2)
  return _mm256_cvtph_ps(Load<__m128i>(from));
#else
  const Ints bits = Ints(__builtin_convertvector(Load<NarrowShorts>(from), Words)), magnitude = bits & 0x7FFF;
  Floats value = magnitude < 0x400 ? ToFloats(magnitude) * 0x1p-24f : Floats((magnitude + (112 << 10)) << 13);
  value = magnitude >= 0x7C00 ? Splat(NAN) : value;
  return (bits & 0x8000) != 0 ? -value : value;
#endif
}

MKD_INLINE Floats LoadBf16(const void* from) {
#if defined(MKD_AVX512)
  return Floats(Words(_mm512_cvtepu16_epi32(Load<__m256i>(from))) << 16);
#elif defined(MKD_AVX2)
  return Floats(Words(_mm256_cvtepu16_epi32(Load<__m128i>(from))) << 16);
#else
  return Floats(__builtin_convertvector(Load<NarrowShorts>(from), Words) << 16);
#endif
}

MKD_INLINE Ints LoadSignedBytes(const void* from) {
#if defined(MKD_AVX512)
  return Ints(_mm512_cvtepi8_epi32(Load<__m128i>(from)));
#elif defined(MKD_AVX2)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
#else
  return __builtin_convertvector(Load<NarrowBytes>(from), Ints);
#endif
}

// LoadFp8 gives values divided by this, which callers fold into their scales.
constexpr float kFp8Gain = 256.0f;

// Sign-extended e4m3 bytes as float16 bits. Going through float16 keeps subnormals, which XLA's threads
// flush in float32. Adding 0x80 carries into the top exponent bit only for the NaN code.
MKD_INLINE Shorts Fp8AsHalves(Shorts bytes) {
  const Shorts shifted = bytes << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

MKD_INLINE void LoadFp8(const uint8_t* from, Floats (&out)[2]) {
#if defined(MKD_AVX512)
  const __m512i halves = __m512i(Fp8AsHalves(Shorts(_mm512_cvtepi8_epi16(Load<__m256i>(from)))));
  out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
  out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
#elif defined(MKD_AVX2)
  const __m256i halves = __m256i(Fp8AsHalves(Shorts(_mm256_cvtepi8_epi16(Load<__m128i>(from)))));
  out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
#else
  for (int half = 0; half < 2; ++half) {
    const Ints bytes = __builtin_convertvector(Load<NarrowBytes>(from + half * kLanes), Ints);
    const Ints magnitude = bytes & 0x7F;
    Floats value = magnitude < 8 ? ToFloats(magnitude) * 0x1p-17f : Floats((magnitude + (112 << 3)) << 20);
    value = magnitude == 0x7F ? Splat(NAN) : value;
    out[half] = bytes < 0 ? -value : value;
  }
#endif
}

constexpr int kE2m1Offset = 12;

// For bytes that each hold an e2m1 code: twice its value plus kE2m1Offset, which is from 0 to 24.
MKD_INLINE Words E2m1AsUnsigned(Words codes) {
#if defined(MKD_AVX512) || defined(MKD_AVX2)
  const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
#endif
#if defined(MKD_AVX512)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), __m512i(codes)));
#elif defined(MKD_AVX2)
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), __m256i(codes)));
#else
  const Bytes size = Bytes(codes) & 7;
  const Bytes doubled = size + ((size > 4) & (size - 4)) + ((size == 7) & 2);
  return Words(kE2m1Offset + (Bytes(codes) > 7 ? -doubled : doubled));
#endif
}

#if defined(MKD_BF16_DOT)
constexpr bool kHasBf16Dot = true;

// Turns two lines of a panel of e4m3 into a pair of bfloat16 for each lane, exactly, by table lookup.
class Fp8PairDecoder {
 public:
  Fp8PairDecoder() {
    uint8_t order[64], low[128], high[128];
    for (int i = 0; i < 64; ++i) order[i] = i % 2 * 32 + i / 8 % 2 * 16 + i / 16 * 4 + i % 8 / 2;
    for (int code = 0; code < 128; ++code) {
      const float small = code * 0x1p-9f;
      const int bits = code == 0x7F ? 0x7FC0 : code < 8 ? Load<uint32_t>(&small) >> 16 : (code + (120 << 3)) << 4;
      low[code] = bits & 0xFF, high[code] = bits >> 8;
    }
    order_ = Load<__m512i>(order);
    for (int i = 0; i < 2; ++i) low_[i] = Load<__m512i>(low + 64 * i), high_[i] = Load<__m512i>(high + 64 * i);
  }

  MKD_INLINE void operator()(const uint8_t* from, Words (&out)[2]) const {
    const __m512i codes = _mm512_permutexvar_epi8(order_, Load<__m512i>(from));
    const __m512i low = _mm512_permutex2var_epi8(low_[0], codes, low_[1]);
    const __m512i high = _mm512_permutex2var_epi8(high_[0], codes, high_[1]) | (codes & _mm512_set1_epi8(-128));
    out[0] = Words(_mm512_unpacklo_epi8(low, high));
    out[1] = Words(_mm512_unpackhi_epi8(low, high));
  }

 private:
  __m512i order_, low_[2], high_[2];
};

// For each lane, `sum` plus its pair of bfloat16 times the pair `x`. Twice the rate of MulAdd on AMD.
MKD_INLINE Floats DotPairs(Words pairs, uint32_t x, Floats sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(pairs), __m512bh(Words{} + x));
}
#else
constexpr bool kHasBf16Dot = false;
#endif

}  // namespace mkd
