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

  bool is_rotated() const { return IsInteger(format); }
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

  // One head of a page, as [width][slots] if `transposed`, else as [slots][width], with INT4's columns in pairs.
  // A pool that is stored the other way, and lines that end inside a panel, go through `scratch`.
  Lines View(int64_t page, int64_t next_page, int64_t head, bool transposed, std::vector<uint8_t>& scratch) const {
    const uint8_t* stored = data + (page * heads + head) * page_size * vector_bytes();
    const int64_t bytes = BytesPerValue(format), columns = vector_bytes() / bytes;
    const int64_t lines = transposed ? columns : page_size, length = transposed ? page_size : columns;
    const int64_t padded = RoundUp(length, IsFourBit(format) && !transposed ? kPanel / 2 : kPanel);
    if (transposed == is_transposed && length == padded) {
      return {stored, length * bytes, (next_page - page) * heads * page_size * vector_bytes()};
    }
    const int64_t line_step = transposed == is_transposed ? length : 1;
    const int64_t value_step = transposed == is_transposed ? 1 : lines;
    scratch.resize(lines * padded * bytes);
    WithFormat(is_rotated() ? Format::kFp8 : format, [&](auto same_size) {
      constexpr int64_t kBytes = BytesPerValue(decltype(same_size)::value);
      for (int64_t line = 0; line < lines; ++line) {
        uint8_t* to = scratch.data() + line * padded * kBytes;
        for (int64_t i = 0; i < length; ++i) {
          std::memcpy(to + i * kBytes, stored + (line * line_step + i * value_step) * kBytes, kBytes);
        }
      }
    });
    return {scratch.data(), padded * bytes, 0};
  }

  // The scales of one head of a page, as [vector_scales()][stride]. They are zero outside the slots from `begin` up
  // to `end`, since those may hold NaN.
  void ReadScales(int64_t page, int64_t next_page, int64_t head, int64_t begin, int64_t end, int64_t stride,
                  float* to) const {
    const int64_t count = vector_scales(), size = page_size * count;
    const uint16_t* from = scales + (page * heads + head) * size;
    for (int64_t at = 0; at < size; at += kCacheLine / 2) Prefetch(from + at, (next_page - page) * heads * size * 2);
    for (int64_t i = 0; i < count; ++i, to += stride) {
      int64_t slot = 0;
      if (is_transposed || count == 1) {
        for (; slot + kLanes <= end; slot += kLanes) Store(to + slot, LoadBf16(from + i * page_size + slot));
      } else if (count == 2) {
        for (; slot + kLanes <= end; slot += kLanes) Store(to + slot, Load<Words>(from + 2 * slot) >> 16 * i << 16);
      }
      for (; slot < end; ++slot) to[slot] = DecodeBf16(from[is_transposed ? i * page_size + slot : slot * count + i]);
      std::fill(to, to + begin, 0.0f);
      std::fill(to + end, to + stride, 0.0f);
    }
  }
};

}  // namespace mkd
