// With the distributed optimizer this is ZeRO-1: gradients are reduce-scattered during the last backward
// pass, each rank updates its shard, and the weights are all-gathered during the next forward pass.

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "compiler/ops/ops.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/state/buckets.h"
#include "compiler/passes/state/checksums.h"
#include "compiler/passes/state/fsdp.h"
#include "compiler/passes/state/layer_squares.h"
#include "compiler/passes/state/owners.h"
#include "compiler/passes/state/qk_clip.h"
#include "schema/state.h"
#include "schema/workspace.h"

namespace mplan {
namespace {

// Buckets whose state is on its way in at once. They differ in size, and with fewer the link would pause.
constexpr size_t kStagedAhead = 3;

struct Staged {
  BucketShard shard;
  std::vector<std::pair<TensorId, TensorId>> copies;  // Each home on the host, and its copy.
};

// Writes all that one rank of the pipeline does with its state.
class UpdateWriter {
 public:
  UpdateWriter(Module& module, size_t index, const std::vector<ParameterGroup>& groups,
               std::optional<Metric> layer_squares)
      : module_(module),
        layer_squares_(layer_squares),
        tensors_(module.tensors),
        rank_(module.ranks[index]),
        has_head_(std::cmp_equal(index, module.spec.parallel.RankOf(module.spec.parallel.Stages() - 1))),
        contents_(FillBuckets(module, index, groups)),
        squares_(tensors_.Columns(module.totals, tensors_.TypeOf(module.totals).cols - 1, 1)),
        head_sums_(tensors_.Columns(module.totals, 0, tensors_.TypeOf(module.totals).cols - 1)) {}

  void Write() {
    for (const BucketContents& contents : contents_)
      rank_.buckets.push_back(MakeBucket(module_, contents, rank_.buckets.size()));
    const ChecksumWriter checksums(module_, rank_.buckets);
    // From the back, so that no insertion moves the place of the next.
    for (size_t bucket = contents_.size(); bucket-- > 0;) ReduceDuringBackward(bucket);
    for (size_t bucket = 0; bucket < contents_.size(); ++bucket) GatherDuringForward(bucket);
    ShardFully(module_, contents_, rank_.buckets, checksums);
    SetUp(checksums);
    Update(checksums);
    if (module_.Evaluates() && Members(pb::WORLD) > 1) {
      Builder b(module_, rank_.evaluation_total);
      SumOverWorld(b, head_sums_);
    }
  }

 private:
  int Members(pb::Axis axis) const { return GroupSize(module_.plan, axis); }

  TensorId Shard(size_t bucket, TensorId flat) {
    if (contents_[bucket].kind.fully_sharded) return flat;
    const pb::Axis axis = rank_.buckets[bucket].shard_axis();
    return tensors_.ColumnShare(flat, axis, Members(axis));
  }

  // Puts collectives before the instruction at `place`. They run beside the code, in one micro-batch.
  static void InsertBeside(Code& code, size_t place, Code collectives, pb::Op::When when) {
    for (Instruction& instruction : collectives) {
      instruction.op.set_when(when);
      instruction.op.set_stream(kDataStream);
    }
    code.insert(code.begin() + static_cast<std::ptrdiff_t>(place), collectives.begin(), collectives.end());
  }

  void ReduceDuringBackward(size_t index) {
    const Replicas replicas = ReplicasOf(contents_[index].kind);
    if (Members(replicas.all) == 1 || contents_[index].kind.fully_sharded || contents_[index].kind.frozen)
      return;
    const pb::Bucket& bucket = rank_.buckets[index];
    const TensorId shard = Shard(index, bucket.gradients());
    const OpPlace place = contents_[index].complete;
    Code& code = module_.stages[place.stage].training.code;
    Code reductions;
    Builder b(module_, reductions);
    b.Named(NameInBucket(index, "reduce")).Enter(code[place.op].layer, code[place.op].phase);
    if (bucket.shard_axis() == pb::AXIS_NONE) {
      CommunicateInto(b, pb::Collective::ALL_REDUCE, replicas.all, shard, shard);
    } else {
      CommunicateInto(b, pb::Collective::REDUCE_SCATTER, bucket.shard_axis(), bucket.gradients(), shard);
      if (Members(replicas.across_instances) > 1)
        CommunicateInto(b, pb::Collective::ALL_REDUCE, replicas.across_instances, shard, shard);
    }
    InsertBeside(code, place.op + 1, std::move(reductions), pb::Op::LAST_MICRO_BATCH);
  }

  // The gradient that is complete last belongs to the weights that are needed first.
  void GatherDuringForward(size_t index) {
    const pb::Bucket& bucket = rank_.buckets[index];
    if (bucket.shard_axis() == pb::AXIS_NONE || contents_[index].kind.fully_sharded) return;
    Code gather;
    Builder b(module_, gather);
    CommunicateInto(b.Named(NameInBucket(index, "gather")), pb::Collective::ALL_GATHER, bucket.shard_axis(),
                    Shard(index, bucket.weights()), bucket.weights());
    Stage& stage = module_.stages[contents_[index].kind.stage];
    for (Code* code : {&stage.training.code, &stage.evaluation.code}) {
      // A fetch cannot be part of a CUDA graph, and would cut the gathers off from the work they overlap.
      if (!code->empty())
        InsertBeside(*code, code->front().op.has_fetch_batch() ? 1 : 0, gather, pb::Op::FIRST_MICRO_BATCH);
    }
  }

  void SetUp(const ChecksumWriter& checksums) {
    rank_.setup = module_.setup;
    Builder b(module_, rank_.setup);
    for (const Metric& metric : module_.metrics) Clear(b, metric.sums);
    if (layer_squares_) Clear(b, layer_squares_->sums);
    if (module_.largest_scores != kNoTensor) Clear(b, module_.largest_scores);
    checksums.Clear(b);
    for (size_t index = 0; index < rank_.buckets.size(); ++index) {
      const pb::Bucket& bucket = rank_.buckets[index];
      const auto initialize = [&](TensorId out, bool shard_only) {
        pb::Initialize& op = *b.Named(NameInBucket(index, "initialize")).Emit().mutable_initialize();
        op.set_out(out);
        op.set_bucket(index);
        op.set_shard_only(shard_only);
      };
      initialize(bucket.weights(), false);
      if (contents_[index].kind.frozen) continue;
      if (HasMasterCopy(module_.spec, contents_[index].kind)) initialize(bucket.master(), true);
      // Nothing else writes the gradients' padding, which the norm and the update read.
      Zero(b.Named(NameInBucket(index, "zero")), bucket.gradients());
      for (const pb::State& state : bucket.state()) Zero(b, state.tensor());
    }
  }

  void Clear(Builder& b, TensorId sums) const {
    Zero(b.Named("clear " + tensors_.buffer(sums).name()), sums);
  }

  // A rank adds only to its own layers' part, so the rest stays zero.
  void Total(Builder& b, const Metric& metric) const {
    b.Named(tensors_.buffer(metric.totals).name());
    if (Members(pb::WORLD) > 1) {
      CommunicateInto(b, pb::Collective::ALL_REDUCE, pb::WORLD, metric.sums, metric.totals);
    } else {
      CopyInto(b, metric.sums, metric.totals);
    }
    Clear(b, metric.sums);
  }

  void SumOverWorld(Builder& b, TensorId totals) const {
    if (!has_head_) Zero(b.Named("no loss"), head_sums_);
    if (Members(pb::WORLD) > 1)
      CommunicateInto(b.Named("totals"), pb::Collective::ALL_REDUCE, pb::WORLD, totals, totals);
  }

  // Finishes the bucket's sum, and adds its part of the squared norm.
  void Measure(Builder& b, size_t index) {
    const pb::Bucket& bucket = rank_.buckets[index];
    const TensorId gradients = Shard(index, bucket.gradients());
    const BucketClass& kind = contents_[index].kind;
    for (const int number : bucket.summed_over()) {
      const auto axis = static_cast<pb::Axis>(number);
      if (axis == ReplicasOf(kind).all) continue;
      CommunicateInto(b.Named(fmt::format("sum over {}", AxisName(axis))), pb::Collective::ALL_REDUCE, axis,
                      gradients, gradients);
    }
    if (kind.gradient_free) return;
    pb::Op& op = b.Named(NameInBucket(index, "norm")).Emit();
    op.set_accumulation(std::exchange(has_squares_, true) ? pb::Op::ADD : pb::Op::OVERWRITE);
    pb::SumSquares& sum = *op.mutable_sum_squares();
    sum.set_x(gradients);
    sum.set_out(squares_);
    sum.set_workspace(b.Workspace(kSumSquaresWorkspaceBytes));
    sum.set_weight(ShareOfCopies(module_, kind));
  }

  // The update itself checks weights that are their own master copy, or a part of it.
  void CheckWeights(Builder& b, size_t index, const ChecksumWriter& checksums) {
    const pb::Bucket& bucket = rank_.buckets[index];
    const bool is_sharded = bucket.shard_axis() != pb::AXIS_NONE;
    const BucketClass& kind = contents_[index].kind;
    if (kind.frozen || (HasMasterCopy(module_.spec, kind) && kind.weight_type != pb::BF16))
      checksums.AddOwn(b, index, Shard(index, bucket.weights()));
    if (is_sharded && !kind.fully_sharded) checksums.AddWhole(b, index, bucket.weights());
  }

  void Update(const ChecksumWriter& checksums) {
    Builder b(module_, rank_.update);
    checksums.AddKnownProduct(b);
    for (size_t index = 0; index < rank_.buckets.size(); ++index) CheckWeights(b, index, checksums);
    for (size_t index = 0; index < rank_.buckets.size(); ++index) {
      if (!contents_[index].kind.frozen) Measure(b, index);
    }
    if (!has_squares_) Zero(b.Named("no gradient"), squares_);
    SumOverWorld(b, module_.totals);
    for (const Metric& metric : module_.metrics) Total(b, metric);
    std::ranges::copy(module_.end_of_step, std::back_inserter(rank_.update));
    ShareLargestScores(b);
    pb::PrepareUpdate& prepare = *b.Named("prepare update").Emit().mutable_prepare_update();
    prepare.set_squares(squares_);
    prepare.set_state(module_.State(kStepState));
    prepare.set_ignored(module_.State(kIgnoredTotal));
    const std::vector<Round> rounds = UpdateRounds(module_, contents_, rank_.buckets);
    std::vector<size_t> order;
    for (const Round& round : rounds) order.insert(order.end(), round.begin(), round.end());
    std::vector<Staged> staged(rank_.buckets.size());
    size_t next = 0;
    size_t done = 0;
    for (const Round& round : rounds) {
      for (; next < std::min(done + std::max(kStagedAhead, round.size()), order.size()); ++next) {
        staged[order[next]] = BringIn(b, order[next]);
        staged[order[next]].shard.checksums = checksums.OfUpdate(order[next]);
      }
      UpdateRound(b, round, staged);
      done += round.size();
    }
    if (layer_squares_) Total(b, *layer_squares_);
    if (module_.largest_scores != kNoTensor) Clear(b, module_.largest_scores);
    rank_.checksums = checksums.Publish(b);
  }

  void UpdateRound(Builder& b, const Round& round, std::vector<Staged>& staged) {
    const auto optimizer = [this](size_t index) -> const Optimizer& {
      return contents_[index].kind.group->optimizer;
    };
    if (NeedsWholeMatrices(contents_[round.front()].kind)) {
      std::vector<TensorId> directions;
      for (const size_t index : round)
        directions.push_back(
            optimizer(index).direction(b.Named(NameInBucket(index, "direction")), staged[index].shard));
      directions = OrthogonalizeOnOwners(b, round, contents_, rank_.buckets, directions);
      for (size_t i = 0; i < round.size(); ++i) staged[round[i]].shard.direction = directions[i];
    }
    for (const size_t index : round) {
      if (layer_squares_) {
        MeasureUpdate(b.Named(NameInBucket(index, "measure")), contents_[index], rank_.buckets[index],
                      staged[index].shard, layer_squares_->sums);
      }
      optimizer(index).update(b.Named(NameInBucket(index, "update")), staged[index].shard);
      ClipHeads(b, rank_.buckets[index], staged[index].shard);
      for (const auto& [home, copy] : staged[index].copies)
        CopyBeside(b.Named(NameInBucket(index, "offload")), copy, home);
    }
  }

  // What the update works on. Offloaded state comes in as a copy, and goes back after it.
  Staged BringIn(Builder& b, size_t index) {
    const pb::Bucket& bucket = rank_.buckets[index];
    Staged staged = {.shard = {.gradients = Shard(index, bucket.gradients())}};
    const auto on_device = [&](TensorId home) {
      if (!module_.spec.optimizer.offload || !IsOnHost(tensors_.table(), home)) return home;
      const TensorId copy = tensors_.New(tensors_.buffer(home).name() + ".staged", tensors_.TypeOf(home),
                                         pb::Buffer::WORKSPACE);
      CopyBeside(b.Named(NameInBucket(index, "reload")), home, copy);
      return staged.copies.emplace_back(home, copy).second;
    };
    staged.shard.master = on_device(bucket.master());
    if (HasMasterCopy(module_.spec, contents_[index].kind))
      staged.shard.weights = Shard(index, bucket.weights());
    for (const pb::State& state : bucket.state()) staged.shard.state.push_back(on_device(state.tensor()));
    return staged;
  }

  Module& module_;
  std::optional<Metric> layer_squares_;
  Tensors& tensors_;
  PipelineRank& rank_;
  bool has_head_;
  std::vector<BucketContents> contents_;  // One for each bucket.
  TensorId squares_;
  bool has_squares_ = false;
  TensorId head_sums_;  // The totals before the squares.
};

}  // namespace

void AddOptimizer(Module& module, const std::vector<ParameterGroup>& groups) {
  module.ranks.resize(module.spec.parallel.pipeline);
  const std::optional<Metric> layer_squares = DeclareLayerSquares(module);
  for (size_t rank = 0; rank < module.ranks.size(); ++rank)
    UpdateWriter(module, rank, groups, layer_squares).Write();
}

}  // namespace mplan
