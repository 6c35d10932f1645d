// A parallel loop on XLA's own thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace mkd {

// Below this many multiply-adds, waking another thread costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 17;

// Each thread takes its own run of items in order, so that what one item prefetches is what that thread reads next.
// A thread that runs out takes over the later half of another's.
class Tasks {
 public:
  Tasks(int64_t threads, int64_t count) : runs_(threads) {
    for (int64_t i = 0; i < threads; ++i) runs_[i].left = Run{uint32_t(count * i / threads), uint32_t(count * (i + 1) / threads)};
  }

  int64_t finished() const { return finished_; }

  // `body` is followed only for an item that was claimed, since it dies with the loop.
  template <typename Body>
  void Work(int64_t thread, const Body* body) {
    std::atomic<Run>& own = runs_[thread].left;
    do {
      int64_t done = 0;
      for (Run run = own; run.begin < run.end;) {
        if (!own.compare_exchange_weak(run, {run.begin + 1, run.end})) continue;
        (*body)(run.begin);
        ++done, run = own;
      }
      if (done) finished_ += done;
    } while (TakeOver(thread));
  }

 private:
  struct alignas(8) Run {
    uint32_t begin, end;
  };
  struct alignas(64) Apart {
    std::atomic<Run> left;
  };

  bool TakeOver(int64_t thread) {
    for (size_t offset = 1; offset < runs_.size(); ++offset) {
      std::atomic<Run>& other = runs_[(thread + offset) % runs_.size()].left;
      for (Run run = other; run.begin < run.end;) {
        const uint32_t middle = run.begin + (run.end - run.begin) / 2;
        if (!other.compare_exchange_weak(run, {run.begin, middle})) continue;
        runs_[thread].left = Run{middle, run.end};
        return true;
      }
    }
    return false;
  }

  std::vector<Apart> runs_;
  std::atomic<int64_t> finished_{0};
};

// Runs body(i) for i in [0, count). The caller works too and waits only for items that were claimed, so
// a busy pool delays nothing and cannot deadlock; a helper that starts late finds no work and leaves.
template <typename Body>
void ParallelFor(xla::ffi::ThreadPool& pool, int64_t count, int64_t work, const Body& body) {
  const int64_t threads = std::min({pool.num_threads(), count, work / kWorkPerThread});
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
  auto tasks = std::make_shared<Tasks>(threads, count);
  for (int64_t helper = 1; helper < threads; ++helper) {
    pool.Schedule([tasks, helper, body = &body] { tasks->Work(helper, body); });
  }
  tasks->Work(0, &body);
  while (tasks->finished() < count) std::this_thread::yield();
}

}  // namespace mkd
