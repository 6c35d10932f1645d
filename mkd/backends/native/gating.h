// What an expert makes of its gate and up products, as mkd.activation.Activation defines it.
#pragma once

#include "simd.h"

namespace mkd {

// Near 0 the exponentials would cancel, so a series takes over.
MKD_INLINE Floats Tanh(Floats x) {
  const Floats decay = Exp(-2.0f * x), square = x * x;
  Floats series = Splat(62.0f / 2835);
  for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = MulAdd(series, square, Splat(term));
  return Abs(x) < 0.3f ? series * x : (1.0f - decay) / (1.0f + decay);
}

// A bound of 0 is absent. NaN passes through every bound.
struct Gating {
  float clamp, gate_cap, up_cap;

  MKD_INLINE Floats operator()(Floats gate, Floats up) const {
    if (clamp != 0) {
      gate = Min(Splat(clamp), gate);
      up = Max(Splat(-clamp), Min(Splat(clamp), up));
    }
    return Capped(gate, gate_cap) / (1.0f + Exp(-gate)) * Capped(up, up_cap);
  }

  MKD_INLINE static Floats Capped(Floats x, float cap) { return cap == 0 ? x : cap * Tanh(x / cap); }
};

}  // namespace mkd
