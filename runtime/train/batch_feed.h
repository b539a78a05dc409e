#pragma once

#include <cstdint>
#include <future>
#include <utility>
#include <vector>

#include "runtime/data/samples/samples.h"
#include "runtime/exec/executor.h"

namespace mplan {

// Reads a replica's share of each batch of a split, one batch ahead, on another thread.
class BatchFeed {
 public:
  BatchFeed(const Rank& rank, Device& device, const Samples& samples, int64_t largest_batch);

  const Samples& samples() const { return samples_; }

  // In the split. One that is too short, as after a resume with other settings, starts over.
  int64_t position() const { return consumed_; }
  void SkipTo(int64_t position) { consumed_ = position; }

  // Starts to read the next `count` samples of the split, counted over all replicas.
  void Prefetch(int64_t count);
  // The prefetched batch. Its memory is reused by the third Prefetch after its own.
  HostBatch Take() { return pending_.get(); }
  // In place of Take. What is wrong with that batch is then no error.
  void Drop() { std::exchange(pending_, {}).wait(); }

 private:
  // One is being read, one enqueued, and the device may still be copying from the one before.
  static constexpr size_t kBuffers = 3;

  void Read(int64_t first_sample, const HostBatch& batch) const;

  const Rank& rank_;
  const Samples& samples_;
  std::vector<HostBatch> buffers_;
  size_t batches_ = 0;
  int64_t consumed_ = 0;
  std::future<HostBatch> pending_;
};

}  // namespace mplan
