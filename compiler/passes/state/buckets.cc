#include "compiler/passes/state/buckets.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <unordered_map>

#include "schema/operands.h"
#include "schema/phases.h"
#include "schema/rank.h"
#include "support/units.h"

namespace mplan {
namespace {

// Keeps every weight and every shard at the buffer alignment, in 16-bit types too.
constexpr int64_t kAlignedElements = kBufferAlignment / 2;

std::vector<std::pair<OpPlace, const Weight*>> Completions(const Module& module, size_t rank) {
  std::unordered_map<TensorId, OpPlace> last_sums;
  std::unordered_map<TensorId, TensorId> frozen;
  for (const Weight& weight : module.weights) {
    if (weight.IsFrozen()) frozen[weight.value] = weight.gradient;
  }
  // In the order of the backward pass, for a weight that two of the rank's stages share.
  for (int64_t chunk = module.spec.parallel.virtual_stages; chunk-- > 0;) {
    const size_t stage = module.spec.parallel.StageOf(static_cast<int64_t>(rank), chunk);
    const Code& code = module.stages[stage].training.code;
    // A frozen weight has no gradient, and takes the place that mirrors its first use.
    for (size_t op = code.size(); !frozen.empty() && op-- > 0;) {
      for (const Operand& operand : Operands(code[op].op)) {
        if (const auto found = frozen.find(operand.tensor); found != frozen.end())
          last_sums[found->second] = {stage, code.size() - 1 - op};
      }
    }
    for (size_t op = 0; op < code.size(); ++op) {
      if (code[op].op.accumulation() == pb::Op::OVERWRITE) continue;
      for (const Operand& operand : Operands(code[op].op)) {
        if (operand.field->use == pb::SUM) last_sums[operand.tensor] = {stage, op};
      }
    }
  }
  std::vector<std::pair<OpPlace, const Weight*>> completions;
  for (const Weight& weight : module.weights) {
    if (const auto found = last_sums.find(weight.gradient); found != last_sums.end())
      completions.emplace_back(found->second, &weight);
  }
  std::ranges::sort(completions);
  return completions;
}

// Balancing biases are too small to shard, and their gather would hold up the first router. Frozen
// weights have no state to shard.
pb::Axis ShardAxis(const Module& module, const BucketClass& kind) {
  const ParallelSpec& parallel = module.spec.parallel;
  const pb::Axis axis =
      parallel.optimizer_instances > 1 ? ReplicasOf(kind).in_instance : ReplicasOf(kind).all;
  const bool shards = parallel.distributed_optimizer && !kind.gradient_free &&
                      (!kind.frozen || parallel.fsdp) && GroupSize(module.plan, axis) > 1;
  return shards ? axis : pb::AXIS_NONE;
}

}  // namespace

std::vector<pb::Axis> CopyAxes(const Module& module, const BucketClass& kind) {
  const Replicas replicas = ReplicasOf(kind);
  const pb::Axis shard_axis = ShardAxis(module, kind);
  std::vector<pb::Axis> axes;
  if (shard_axis != replicas.all)
    axes.push_back(shard_axis == pb::AXIS_NONE ? replicas.all : replicas.across_instances);
  if (kind.on_every_tensor_rank) axes.push_back(pb::TENSOR);
  if (kind.on_two_stages) axes.push_back(pb::EMBEDDING);
  std::erase_if(axes, [&module](pb::Axis axis) { return GroupSize(module.plan, axis) == 1; });
  return axes;
}

float ShareOfCopies(const Module& module, const BucketClass& kind) {
  int copies = 1;
  for (const pb::Axis axis : CopyAxes(module, kind)) copies *= GroupSize(module.plan, axis);
  return 1 / static_cast<float>(copies);
}

std::vector<BucketContents> FillBuckets(const Module& module, size_t rank,
                                        const std::vector<ParameterGroup>& groups) {
  const ParallelSpec& parallel = module.spec.parallel;

  struct OpenBucket {
    size_t index = 0;
    int64_t elements = 0;
  };
  std::map<BucketClass, OpenBucket> open;
  std::vector<BucketContents> buckets;
  for (const auto& [place, weight] : Completions(module, rank)) {
    const auto takes_it = [taken = weight](const ParameterGroup& group) { return group.takes(*taken); };
    const auto group = std::ranges::find_if(groups, takes_it);
    if (group == groups.end())
      throw std::logic_error("no parameter group takes " + module.tensors.buffer(weight->value).name());
    const Type gradient = module.tensors.TypeOf(weight->gradient);
    BucketClass kind = {
        .stage = place.stage,
        .group = &*group,
        .of_experts = weight->experts > 0,
        .on_every_tensor_rank = weight->experts == 0 && parallel.tensor > 1 &&
                                module.tensors.ShardingOf(weight->value).kind == Sharding::kReplicated,
        .summed_over_tensor_ranks = gradient.sharding == Sharding::Partial(pb::TENSOR),
        .on_two_stages = weight->on_two_stages,
        .gradient_free = weight->gradient_free,
        .frozen = weight->IsFrozen(),
        .weight_type = module.tensors.tensor(weight->value).dtype(),
        .gradient_type = gradient.dtype};
    kind.fully_sharded = parallel.fsdp && ShardAxis(module, kind) != pb::AXIS_NONE;
    const auto [entry, is_new] = open.try_emplace(kind, OpenBucket{.index = buckets.size()});
    if (is_new) buckets.push_back({.kind = kind});
    buckets[entry->second.index].weights.push_back(weight);
    buckets[entry->second.index].complete = place;
    // An owner of whole matrices gets the bucket of every tensor rank.
    const int64_t parts = NeedsWholeMatrices(kind) ? GroupSize(module.plan, TensorAxisOf(kind)) : 1;
    entry->second.elements += parts * Elements(module.tensors.tensor(weight->value));
    // Small buckets only serve to start reductions early, to bring offloaded state in by parts, and to bound
    // Muon's scratch memory.
    const bool in_parts = GroupSize(module.plan, ReplicasOf(kind).all) > 1 || module.spec.optimizer.offload ||
                          NeedsWholeMatrices(kind);
    if (in_parts && entry->second.elements >= parallel.bucket_elements) open.erase(entry);
  }
  std::ranges::stable_sort(buckets, {}, &BucketContents::complete);
  return buckets;
}

std::string NameInBucket(size_t bucket, std::string_view name) {
  return fmt::format("bucket.{}.{}", bucket, name);
}

std::vector<int64_t> WeightStarts(const BucketContents& contents, const pb::Bucket& bucket) {
  std::vector<int64_t> starts;
  int piece = 0;
  for (const Weight* weight : contents.weights) {
    starts.push_back(static_cast<int64_t>(bucket.pieces(piece).offset()));
    piece += static_cast<int>(weight->pieces.size());
  }
  return starts;
}

pb::Bucket MakeBucket(Module& module, const BucketContents& contents, size_t number) {
  Tensors& tensors = module.tensors;
  pb::Bucket bucket;
  bucket.set_group(contents.kind.group->name);
  const Replicas replicas = ReplicasOf(contents.kind);
  bucket.set_shard_axis(ShardAxis(module, contents.kind));
  if (!contents.kind.frozen) {
    if (GroupSize(module.plan, replicas.all) > 1) bucket.add_summed_over(replicas.all);
    if (contents.kind.summed_over_tensor_ranks) bucket.add_summed_over(pb::TENSOR);
    if (contents.kind.on_two_stages) bucket.add_summed_over(pb::EMBEDDING);
  }
  if (WritesCheckpoints(module.plan)) {
    for (const pb::Axis axis : CopyAxes(module, contents.kind)) bucket.add_copied_over(axis);
  }

  int64_t length = 0;
  for (const Weight* weight : contents.weights) {
    length = RoundUp(length, kAlignedElements);
    for (const pb::Piece& piece : weight->pieces) {
      pb::Piece& placed = *bucket.add_pieces() = piece;
      placed.set_offset(length);
      length += static_cast<int64_t>(piece.rows() * piece.cols());
    }
  }
  const int64_t shards = GroupSize(module.plan, bucket.shard_axis());
  // Each replica sends an equal part to the matrices' owners.
  length = RoundUp(
      length,
      kAlignedElements * (NeedsWholeMatrices(contents.kind) ? GroupSize(module.plan, replicas.all) : shards));

  const auto flat = [&](std::string_view role, pb::DType dtype, int64_t elements, pb::Buffer::Kind kind,
                        pb::Buffer::Space space = pb::Buffer::DEVICE) {
    return tensors.New(NameInBucket(number, role), {dtype, 1, elements}, kind, space);
  };
  const bool offloads = module.spec.optimizer.offload;
  const int64_t held_shards = contents.kind.fully_sharded ? 1 : shards;
  const int64_t held = length / shards * held_shards;
  bucket.set_weights(flat("weights", contents.kind.weight_type, held, pb::Buffer::WEIGHT));
  if (!contents.kind.frozen)
    bucket.set_gradients(flat("gradients", contents.kind.gradient_type, held, pb::Buffer::GRADIENT));
  bucket.set_master(!HasMasterCopy(module.spec, contents.kind)
                        ? tensors.ColumnShare(bucket.weights(), bucket.shard_axis(), held_shards)
                        : flat("master", contents.kind.weight_type == pb::BF16 ? pb::I16 : pb::F32,
                               length / shards, pb::Buffer::OPTIMIZER,
                               offloads ? pb::Buffer::HOST : pb::Buffer::DEVICE));
  for (const StateSpec& spec : contents.kind.group->optimizer.state) {
    pb::State& state = *bucket.add_state();
    state.set_name(spec.name);
    state.set_tensor(flat(spec.name, spec.dtype, length / shards, pb::Buffer::OPTIMIZER,
                          offloads ? pb::Buffer::HOST : spec.space));
  }
  if (contents.kind.fully_sharded) return bucket;
  const std::vector<int64_t> starts = WeightStarts(contents, bucket);
  for (size_t i = 0; i < starts.size(); ++i) {
    tensors.MoveInto(contents.weights[i]->value, bucket.weights(), starts[i]);
    if (!contents.kind.frozen) tensors.MoveInto(contents.weights[i]->gradient, bucket.gradients(), starts[i]);
  }
  return bucket;
}

}  // namespace mplan
