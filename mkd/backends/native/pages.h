// One layer's pool of keys, values or latents: how a vector is written, and how a page is read.
#pragma once

#include <vector>

#include "rotated.h"

namespace mkd {

// Encodes a run before storing it, so that the encoding vectorises and the stores' cache misses overlap.
template <typename Code, typename Encode>
void Scatter(const float* from, int64_t count, Code* to, int64_t step, Encode encode) {
  constexpr int64_t kRun = 64;
  for (int64_t first = 0; first < count; first += kRun) {
    const int64_t length = std::min(kRun, count - first);
    Code codes[kRun];
    std::transform(from + first, from + first + length, codes, encode);
    for (int64_t i = 0; i < length; ++i) to[(first + i) * step] = codes[i];
  }
}

struct Pages {
  uint8_t* data;
  uint16_t* scales;  // of an integer format
  Format format;
  bool is_transposed;
  int64_t heads, page_size, width;

  struct Scratch {
    std::vector<float> decoded;
    std::vector<uint8_t> arranged;
  };

  bool is_rotated() const { return IsInteger(format); }
  // What `View` gives.
  Format view_format() const { return is_rotated() ? Format::kF32 : format; }
  int64_t vector_bytes() const { return IsFourBit(format) ? width / 2 : width * BytesPerValue(format); }
  int64_t vector_scales() const { return CeilDiv(width, kSpan) * ScalesPerSpan(format); }

  // Returns how many of the values were clipped.
  int Write(int64_t page, int64_t head, int64_t slot, const float* x, float scale) const {
    const int64_t first = (page * heads + head) * page_size, step = is_transposed ? page_size : 1;
    uint8_t* to = data + first * vector_bytes() + slot * (is_transposed ? BytesPerValue(format) : vector_bytes());
    if (is_rotated()) {
      uint16_t* span_scales = scales + first * vector_scales() + slot * (is_transposed ? 1 : vector_scales());
      for (int64_t begin = 0; begin < width; begin += kSpan, span_scales += ScalesPerSpan(format) * step) {
        const int64_t length = std::min(kSpan, width - begin);
        float rotated[kSpan];
        std::copy_n(x + begin, length, rotated);
        Hadamard(rotated, length, RotationBlock(width));
        EncodeSpan(format, rotated, length, to + (IsFourBit(format) ? begin / 2 : begin) * step, span_scales, step);
      }
    } else if (format == Format::kFp8) {
      Scatter(x, width, to, step, [=](float value) { return EncodeFp8(value / scale); });
      return std::count_if(x, x + width, [=](float value) { return std::abs(value) > kFp8Max * scale; });
    } else if (format == Format::kBf16) {
      Scatter(x, width, reinterpret_cast<uint16_t*>(to), step, [](float value) { return EncodeBf16(value); });
    } else {
      Scatter(x, width, reinterpret_cast<float*>(to), step, [](float value) { return value; });
    }
    return 0;
  }

  // The first `used` slots of one head of a page, as [width][slots] if `transposed`, else as [slots][width].
  // Integers, a pool that is stored the other way, and lines that end inside a panel go through `scratch`.
  Lines View(int64_t page, int64_t next_page, int64_t head, int64_t used, bool transposed, Scratch& scratch) const {
    const int64_t bytes = BytesPerValue(view_format()), first = (page * heads + head) * page_size;
    const uint8_t* stored = data + first * vector_bytes();
    int64_t ahead = (next_page - page) * heads * page_size * vector_bytes();
    if (is_rotated()) {
      for (int64_t at = 0; at < page_size * vector_bytes(); at += kCacheLine) Prefetch(stored + at, ahead);
      scratch.decoded.resize(page_size * width);
      const uint16_t* its_scales = scales + first * vector_scales();
      if (is_transposed) {
        DecodeTransposed(format, stored, its_scales, page_size, used, width, scratch.decoded.data());
      } else {
        DecodeRows(format, stored, its_scales, used, width, scratch.decoded.data());
      }
      stored = reinterpret_cast<const uint8_t*>(scratch.decoded.data()), ahead = 0;
    }
    const int64_t lines = transposed ? width : page_size, length = transposed ? page_size : width;
    if (transposed == is_transposed && length % kPanel == 0) return {stored, length * bytes, ahead};
    const int64_t padded = CeilDiv(length, kPanel) * kPanel;
    const int64_t line_step = transposed == is_transposed ? length : 1;
    const int64_t value_step = transposed == is_transposed ? 1 : lines;
    scratch.arranged.resize(lines * padded * bytes);
    WithFormat(view_format(), [&](auto known) {
      constexpr int64_t kBytes = BytesPerValue(decltype(known)::value);
      for (int64_t line = 0; line < lines; ++line) {
        uint8_t* to = scratch.arranged.data() + line * padded * kBytes;
        for (int64_t i = 0; i < length; ++i) {
          std::memcpy(to + i * kBytes, stored + (line * line_step + i * value_step) * kBytes, kBytes);
        }
      }
    });
    return {scratch.arranged.data(), padded * bytes, 0};
  }
};

}  // namespace mkd
