#pragma once

#include <compare>
#include <vector>

#include "compiler/optim/optimizer.h"

namespace mplan {

struct OpPlace {
  size_t stage = 0;
  size_t op = 0;  // In its training code.
  auto operator<=>(const OpPlace&) const = default;
};

// What weights must have in common to be reduced and updated as one.
struct BucketClass {
  size_t stage = 0;
  const ParameterGroup* group = nullptr;
  bool of_experts = false;
  bool on_every_tensor_rank = false;
  bool summed_over_tensor_ranks = false;
  bool on_two_stages = false;
  bool gradient_free = false;
  bool frozen = false;
  bool fully_sharded = false;  // FSDP
  pb::DType weight_type = pb::F32;
  pb::DType gradient_type = pb::F32;
  auto operator<=>(const BucketClass&) const = default;
};

// The ranks that hold the same weights: all of them, those of one optimizer instance, and one of each
// instance.
struct Replicas {
  pb::Axis all;
  pb::Axis in_instance;
  pb::Axis across_instances;
};

constexpr Replicas ReplicasOf(const BucketClass& kind) {
  return kind.of_experts ? Replicas{pb::EXPERT_DATA, pb::EXPERT_OPTIMIZER_SHARD, pb::EXPERT_OPTIMIZER_REPLICA}
                         : Replicas{pb::DATA_CONTEXT, pb::OPTIMIZER_SHARD, pb::OPTIMIZER_REPLICA};
}

constexpr pb::Axis TensorAxisOf(const BucketClass& kind) {
  return kind.of_experts ? pb::EXPERT_TENSOR : pb::TENSOR;
}

inline bool HasMasterCopy(const Spec& spec, const BucketClass& kind) {
  return kind.weight_type != pb::F32 && spec.optimizer.master_weights && !kind.frozen;
}

inline bool NeedsWholeMatrices(const BucketClass& kind) { return kind.group->optimizer.direction != nullptr; }

// The axes along which ranks hold the same optimizer state.
std::vector<pb::Axis> CopyAxes(const Module& module, const BucketClass& kind);

// Every holder of a copy counts this fraction of a sum, so that all ranks can run one program.
float ShareOfCopies(const Module& module, const BucketClass& kind);

struct BucketContents {
  BucketClass kind;
  std::vector<const Weight*> weights;
  OpPlace complete;  // The last op that adds to one of their gradients.
};

// A pipeline rank's weights in buckets, in the order in which their gradients become complete.
std::vector<BucketContents> FillBuckets(const Module& module, size_t rank,
                                        const std::vector<ParameterGroup>& groups);

// For its tensors and its ops.
std::string NameInBucket(size_t bucket, std::string_view name);

// Where each of a bucket's weights starts in it, in elements.
std::vector<int64_t> WeightStarts(const BucketContents& contents, const pb::Bucket& bucket);

// Allocates a bucket's flat tensors. Unless it is fully sharded, its weights and gradients become views of
// them.
pb::Bucket MakeBucket(Module& module, const BucketContents& contents, size_t number);

}  // namespace mplan
