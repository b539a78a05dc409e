// Moves the weights and the optimizer's state between a rank's arena and logical tensors.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/checkpoint/weight_source.h"
#include "runtime/exec/executor.h"

namespace mplan {

// The weights, then the name of each state that any of its buckets has. A shard is written in this order.
std::vector<std::string_view> RolesOf(const pb::Program& program);

// The part of a bucket's weights that this rank updates.
View ShareOfWeights(const Rank& rank, const Executor& executor, const pb::Bucket& bucket);

// The fp32 master weights, from as many bf16 weights and remainders in host memory.
void JoinMasters(const std::byte* weights, const std::byte* remainders, std::span<float> out);

// A rank's part of a checkpoint, in host memory. Ranks that hold the same state each take a share.
class Snapshot {
 public:
  Snapshot(const Rank& rank, Device& device, const Executor& executor);

  void EnqueueCopies() const;
  // Any thread may call it, once the copies are done.
  void Write(const std::filesystem::path& file) const;

 private:
  // On the device. With `weights`, the data are their remainders.
  struct Source {
    std::span<const std::byte> data;
    std::span<const std::byte> weights;
  };

  Device& device_;
  std::vector<TensorEntry> tensors_;
  std::vector<Source> sources_;  // Of each tensor.
  int64_t bytes_ = 0;
  std::byte* memory_ = nullptr;
};

using ReadBox = std::function<void(const std::string& parameter, const Box&, std::span<float> out)>;

// Replaces what the set-up block has written, through a small buffer on the host.
class StateLoader {
 public:
  StateLoader(const Rank& rank, Device& device, const Executor& executor);

  // Parameters that are not among `stored` stay as they were set up.
  void Load(std::string_view role, const Shapes& stored, const ReadBox& read) const;

 private:
  void Upload(std::span<const float> values, View flat, int64_t offset) const;

  const Rank& rank_;
  Device& device_;
  const Executor& executor_;
  mutable std::vector<float> values_;
  std::byte* narrowed_;
};

}  // namespace mplan
