#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/data/mdata/documents.h"
#include "runtime/data/mdata/tokenizer_files.h"

namespace mplan {

struct EncodedBatch {
  struct Sequence {
    size_t end;  // In `ids`.
    bool ends_document;
  };
  std::vector<int32_t> ids;
  std::vector<Sequence> sequences;  // Any ids after the last belong to the next batch's first.
  int64_t file_bytes = 0;
};

// The cores that this process may use, which under Slurm are the job's.
int UsableCores();

// Encodes batches on several threads. Results and errors reach the calling thread in the order of the input.
class EncoderPool {
 public:
  EncoderPool(const OpenedTokenizer& tokenizer, const DocumentOptions& options, int workers,
              std::function<void(const EncodedBatch&)> deliver);

  // Waits while a few batches for each worker are under way, which bounds the memory.
  void Submit(DocumentBatch batch);
  // Delivers all that is under way. After an error, nothing is.
  void Drain();

 private:
  using Task = std::packaged_task<EncodedBatch(Encoder&)>;

  EncodedBatch Encode(const DocumentBatch& batch, Encoder& encoder) const;
  void Work(const std::stop_token& stop, Encoder& encoder);
  void DeliverOldest();

  const OpenedTokenizer& tokenizer_;
  const DocumentOptions& options_;
  size_t most_workers_;
  std::function<void(const EncodedBatch&)> deliver_;
  std::deque<std::future<EncodedBatch>> results_;

  std::mutex mutex_;
  std::condition_variable_any has_task_;
  std::deque<Task> tasks_;
  std::vector<std::jthread> workers_;  // Last, so that they stop before the rest is destroyed.
};

}  // namespace mplan
