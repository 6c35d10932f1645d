// A matmul's input, rounded.
#pragma once

#include <memory>

#include "integer_dots.h"
#include "matrix.h"
#include "rounding.h"

namespace mkd {

constexpr int kInt8Group = 32, kFp8ActivationGroup = 128;

// INT8 activations that share a scale, in the order in which a Dot takes them.
struct Group {
  int8_t codes[kInt8Group];
  float scale;
  float sum;          // of the codes
  int32_t starts[2];  // of each Dot; most take a whole group
};

// Rows rounded to the activation format. They stay narrow where an instruction takes them so, and are
// otherwise held as floats.
class Activations {
 public:
  enum class Held { kFloats, kBf16Pairs, kForNibbles, kForE2m1, kForBytes };

  Activations(int64_t rows, Format format, const Matrix& w)
      : columns_(w.columns),
        format_(format),
        held_(HowToHold(format, w)),
        stride_(RowBytes(held_, columns_)),
        storage_(new uint8_t[rows * stride_]) {}

  Held held() const { return held_; }
  bool Suit(Format format, const Matrix& w) const { return format == format_ && HowToHold(format, w) == held_; }
  const void* row(int64_t index) const { return storage_.get() + index * stride_; }

  void Set(int64_t index, const float* x) {
    void* to = storage_.get() + index * stride_;
    if (held_ == Held::kForNibbles) return Quantise<NibbleDot>(x, static_cast<Group*>(to));
    if (held_ == Held::kForE2m1) return Quantise<E2m1Dot>(x, static_cast<Group*>(to));
    if (held_ == Held::kForBytes) return Quantise<ByteDot>(x, static_cast<Group*>(to));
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
    const bool is_int8 = (format == Format::kInt8 || format == Format::kBoundedInt8) && w.columns % kInt8Group == 0;
    if (is_int8 && IsE2m1(w.format)) return Held::kForE2m1;
    if (is_int8 && w.block_columns % kInt8Group == 0) {
      if (IsFourBit(w.format)) return Held::kForNibbles;
      if (w.format == Format::kInt8 && (format == Format::kBoundedInt8 || !kBytesNeedBounds)) return Held::kForBytes;
    }
    const bool pairs_up = w.format == Format::kFp8 && w.columns % 2 == 0 && w.block_columns % 2 == 0;
    return kHasBf16Dot && format == Format::kBf16 && pairs_up ? Held::kBf16Pairs : Held::kFloats;
  }

  static int64_t RowBytes(Held held, int64_t columns) {
    if (held != Held::kFloats && held != Held::kBf16Pairs) return columns / kInt8Group * sizeof(Group);
    return columns * (held == Held::kFloats ? 4 : 2) + kCacheLine;  // the line keeps rows from sharing cache sets
  }

  // Four values that each round up by a half must stay within 128.
  float int8_limit() const { return format_ == Format::kBoundedInt8 ? 126.0f : 127.0f; }

  // Of a group: the largest sum of the positive, or the negative, values among four that share a 16-bit sum.
  // They are columns 0, 1, 4 and 5 of each eight, or the others.
  static float LargestSum(const float* x) {
    using Four = float __attribute__((vector_size(16)));
    Four peaks = {};
    for (int k = 0; k < kInt8Group; k += 8) {
      for (float sign : {1.0f, -1.0f}) {
        const Four low = Load<Four>(x + k) * sign, high = Load<Four>(x + k + 4) * sign;
        const Four sums = (low > 0 ? low : 0) + (high > 0 ? high : 0);
        const Four fours = sums + Four{sums[1], sums[0], sums[3], sums[2]};
        peaks = fours > peaks ? fours : peaks;
      }
    }
    return std::max(peaks[0], peaks[2]);
  }

  void RoundScaled(const float* x, float* out) const {
    const bool is_fp8 = format_ == Format::kFp8;
    const int64_t width = is_fp8 ? kFp8ActivationGroup : kInt8Group;
    for (int64_t begin = 0; begin < columns_; begin += width) {
      const int64_t end = std::min(begin + width, columns_);
      float peak = 0;
      for (int64_t k = begin; k < end; ++k) peak = std::max(peak, std::abs(x[k]));
      if (format_ == Format::kBoundedInt8) {
        float padded[kInt8Group] = {};
        std::copy(x + begin, x + end, padded);
        peak = LargestSum(padded);
      }
      float scale = peak / (is_fp8 ? kFp8Max : int8_limit());
      if (scale == 0) scale = 1;
      for (int64_t k = begin; k < end; ++k) {
        out[k] = scale * (is_fp8 ? RoundToFp8(x[k] / scale) : std::nearbyint(x[k] / scale));
      }
    }
  }

  template <typename Dot>
  void Quantise(const float* x, Group* out) const {
    constexpr int kVectors = kInt8Group / kLanes, kDots = kInt8Group / Dot::kColumns;
    for (const float* end = x + columns_; x < end; x += kInt8Group, ++out) {
      Floats peaks = {}, poison = {};
      for (int k = 0; k < kInt8Group; k += kLanes) {
        const Floats some = Load<Floats>(x + k);
        peaks = Max(peaks, Abs(some));
        poison += some * 0.0f;  // integers cannot carry a NaN, so the scale does
      }
      const float scale = (format_ == Format::kBoundedInt8 ? LargestSum(x) : MaxLane(peaks)) / int8_limit();
      Ints steps[kVectors];
      Words sums[kDots] = {};
      for (int i = 0; i < kVectors; ++i) {
        steps[i] = RoundToInts(Load<Floats>(x + i * kLanes) / (scale == 0 ? 1.0f : scale));
        sums[i * kLanes / Dot::kColumns] += Words(steps[i]);
      }
      int8_t codes[kInt8Group];
      StoreAsBytes(steps, codes);
      _Pragma("GCC unroll 32") for (int k = 0; k < kInt8Group; ++k) out->codes[Dot::Place(k)] = codes[k];
      int32_t total = 0;
      for (int dot = 0; dot < kDots; ++dot) {
        const int32_t sum = SumLanesInAnyOrder(sums[dot]);
        out->starts[dot] = Dot::Start(sum);
        total += sum;
      }
      out->scale = scale + SumLanesInAnyOrder(poison);
      out->sum = total;
    }
  }

  int64_t columns_;
  Format format_;
  Held held_;
  int64_t stride_;
  std::unique_ptr<uint8_t[]> storage_;
};

}  // namespace mkd
