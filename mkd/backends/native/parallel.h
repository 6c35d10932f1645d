// A parallel loop on XLA's own thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace mkd {

// Below this many multiply-adds, waking another thread costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 17;

// Runs body(i) for i in [0, count). The caller works too and waits only for items that were claimed, so
// a busy pool delays nothing and cannot deadlock; a helper that starts late finds no work and leaves.
template <typename Body>
void ParallelFor(xla::ffi::ThreadPool& pool, int64_t count, int64_t work, const Body& body) {
  const int64_t threads = std::min({pool.num_threads(), count, work / kWorkPerThread});
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
  };
  auto progress = std::make_shared<Progress>();
  auto drain = [progress, count, threads, body = &body] {
    // Long runs first keep each thread on consecutive memory; short ones last even out the finish.
    for (int64_t first = progress->claimed.load(); first < count;) {
      const int64_t run = std::max<int64_t>(1, (count - first) / (2 * threads));
      if (!progress->claimed.compare_exchange_weak(first, first + run)) continue;
      for (int64_t i = first; i < first + run; ++i) (*body)(i);
      progress->finished += run;
      first = progress->claimed.load();
    }
  };
  for (int64_t helper = 1; helper < threads; ++helper) pool.Schedule(decltype(drain)(drain));
  drain();
  while (progress->finished.load() < count) std::this_thread::yield();
}

}  // namespace mkd
