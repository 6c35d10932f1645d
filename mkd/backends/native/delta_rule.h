// The gated delta rule for one head of one row, a token at a time, so that chunking changes no bit.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"

namespace mkd {

// One head's operands, each at the row's first token. A token's successor lies `heads` vectors further on.
struct DeltaTokens {
  const float *q, *k, *v, *log_decay, *beta;
  float* outputs;
  int64_t count, heads, key_dim, value_dim, decay_dim;
};

// Columns of the state do not mix, so a strip of them goes through all the tokens while it stays in the first cache.
constexpr int kStripVectors = 4, kStripColumns = kStripVectors * kLanes;

struct Strip {
  Floats vectors[kStripVectors] = {};

  void Read(const float* from, int64_t columns) { Copy(vectors, from, columns); }
  void Write(float* to, int64_t columns) const { Copy(to, vectors, columns); }

 private:
  // A copy of a constant size is a few instructions, and not a call.
  static MKD_INLINE void Copy(void* to, const void* from, int64_t columns) {
    if (columns == kStripColumns) {
      std::memcpy(to, from, sizeof vectors);
    } else {
      std::memcpy(to, from, columns * sizeof(float));
    }
  }
};

// [count, key_dim], whether they are given by channel or by head.
inline std::vector<float> Decays(const DeltaTokens& in) {
  std::vector<float> decays(in.count * in.key_dim + kLanes);
  for (int64_t token = 0; token < in.count; ++token) {
    const float* from = in.log_decay + token * in.heads * in.decay_dim;
    float* to = &decays[token * in.key_dim];
    if (in.decay_dim == 1) {
      std::fill_n(to, in.key_dim, *from);
    } else {
      std::copy_n(from, in.key_dim, to);
    }
  }
  for (int64_t i = 0; i < in.count * in.key_dim; i += kLanes) Store(&decays[i], Exp(Load<Floats>(&decays[i])));
  return decays;
}

// Updates `key_dim` rows of state, and returns the token's output.
inline Strip TakeToken(Strip* state, int64_t key_dim, const float* q, const float* k, const Strip& v,
                       const float* decay, float beta) {
  Strip recalled, error, output;
  for (int64_t row = 0; row < key_dim; ++row) {
    const Floats decayed_key = Splat(k[row] * decay[row]);
    MKD_UNROLL
    for (int i = 0; i < kStripVectors; ++i) {
      recalled.vectors[i] = MulAdd(decayed_key, state[row].vectors[i], recalled.vectors[i]);
    }
  }
  for (int i = 0; i < kStripVectors; ++i) error.vectors[i] = beta * (v.vectors[i] - recalled.vectors[i]);
  for (int64_t row = 0; row < key_dim; ++row) {
    const Floats key = Splat(k[row]), query = Splat(q[row]), kept = Splat(decay[row]);
    MKD_UNROLL
    for (int i = 0; i < kStripVectors; ++i) {
      const Floats updated = MulAdd(key, error.vectors[i], state[row].vectors[i] * kept);
      state[row].vectors[i] = updated;
      output.vectors[i] = MulAdd(query, updated, output.vectors[i]);
    }
  }
  return output;
}

// `source` is null for a state of zeros, and `target` if the state is not to be kept. They may be the same.
inline void DeltaRuleOfHead(const DeltaTokens& in, const float* source, float* target) {
  const std::vector<float> decays = Decays(in);
  std::vector<Strip> state(in.key_dim);
  for (int64_t first = 0; first < in.value_dim; first += kStripColumns) {
    const int64_t columns = std::min<int64_t>(kStripColumns, in.value_dim - first);
    for (int64_t row = 0; row < in.key_dim; ++row) {
      state[row] = {};
      if (source) state[row].Read(source + row * in.value_dim + first, columns);
    }
    for (int64_t token = 0; token < in.count; ++token) {
      const int64_t at = token * in.heads;
      Strip v;
      v.Read(in.v + at * in.value_dim + first, columns);
      TakeToken(state.data(), in.key_dim, in.q + at * in.key_dim, in.k + at * in.key_dim, v,
                &decays[token * in.key_dim], in.beta[at])
          .Write(in.outputs + at * in.value_dim + first, columns);
    }
    if (!target) continue;
    for (int64_t row = 0; row < in.key_dim; ++row) state[row].Write(target + row * in.value_dim + first, columns);
  }
}

}  // namespace mkd
