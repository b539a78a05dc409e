#include "compiler/verify/reductions.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "schema/state.h"
#include "support/error.h"

namespace mplan {
namespace {

std::string Names(const Axes& axes) {
  std::vector<std::string_view> names(axes.size());
  std::ranges::transform(axes, names.begin(), AxisName);
  return names.empty() ? "nothing" : fmt::format("{}", fmt::join(names, " and "));
}

// For each parameter, the ranks of this rank's pipeline that hold it.
std::vector<std::vector<int>> StagesOfParameters(const Rank& rank) {
  const pb::Plan& plan = rank.plan();
  std::vector<std::vector<int>> stages(plan.parameters_size());
  for (const int member : rank.Group(pb::PIPELINE)) {
    for (const pb::Bucket& bucket :
         plan.programs(static_cast<int>(plan.placement().programs(member))).buckets()) {
      for (const pb::Piece& piece : bucket.pieces()) stages[piece.parameter()].push_back(member);
    }
  }
  return stages;
}

}  // namespace

Reductions::Reductions(const Rank& rank, Groups& groups)
    : rank_(rank), groups_(groups), bucket_of_buffer_(rank.program().buffers_size(), -1) {
  const std::vector<std::vector<int>> stages = StagesOfParameters(rank);
  for (const pb::Bucket& stored : rank.program().buckets()) {
    if (stored.gradients() == kNoTensor) {
      buckets_.push_back({.index = static_cast<int>(buckets_.size())});
      continue;
    }
    const pb::Tensor& flat = rank.program().tensors(static_cast<int>(stored.gradients()));
    const int index = bucket_of_buffer_[flat.buffer()] = static_cast<int>(buckets_.size());
    Bucket& bucket = buckets_.emplace_back(Bucket{.index = index, .whole = ViewOf(rank, stored.gradients())});
    if (IsFullySharded(rank.program(), stored)) bucket.scattered_over = stored.shard_axis();
    const auto byte_of = [&](uint64_t element) {
      return bucket.whole.first.begin + static_cast<int64_t>(element) * ElementBytes(flat.dtype());
    };
    for (const pb::Piece& piece : stored.pieces()) {
      const pb::Parameter& parameter = rank.plan().parameters(static_cast<int>(piece.parameter()));
      const std::string& name = parameter.name();
      const bool tied = stages[piece.parameter()].size() > 1;
      if (tied && !std::ranges::equal(stages[piece.parameter()], rank.Group(pb::EMBEDDING)))
        throw Error("`{}` has several copies, but no embedding group joins their stages", name);
      const auto along = [&piece](pb::Axis axis) {
        return piece.row_axis() == axis || piece.col_axis() == axis;
      };
      bucket.gradients.push_back(
          {.bytes = {byte_of(piece.offset()), byte_of(piece.offset() + piece.rows() * piece.cols())},
           .name = &name,
           .sharding = {.sliced = along(pb::TENSOR),
                        .tied = tied,
                        .of_experts = piece.expert_stride() > 0 || along(pb::EXPERT_TENSOR),
                        .gradient_free = parameter.gradient_free()}});
    }
  }
  FindCopies();
}

// A copy is known by the op that adds its share to a shard.
void Reductions::FindCopies() {
  const pb::Program& program = rank_.program();
  const auto buffer_of = [&program](TensorId id) { return program.tensors(static_cast<int>(id)).buffer(); };
  for (const pb::Block& block : program.blocks()) {
    for (const pb::Op& op : block.ops()) {
      const int home = op.has_add() ? bucket_of_buffer_[buffer_of(op.add().out())] : -1;
      if (home < 0 || buckets_[home].scattered_over == pb::AXIS_NONE) continue;
      const uint32_t buffer = buffer_of(op.add().residual());
      if (op.add().residual() == kNoTensor || bucket_of_buffer_[buffer] >= 0) continue;
      const ByteRange bytes = BytesOf(program.buffers(static_cast<int>(buffer)));
      Bucket copy = {.index = home,
                     .whole = {.first = bytes, .reach = bytes},
                     .gradients = buckets_[home].gradients,
                     .is_copy = true};
      const int64_t moved = bytes.begin - buckets_[home].whole.first.begin;
      for (Gradient& gradient : copy.gradients)
        gradient.bytes = {gradient.bytes.begin + moved, gradient.bytes.end + moved};
      bucket_of_buffer_[buffer] = static_cast<int>(buckets_.size());
      buckets_.push_back(std::move(copy));
    }
  }
}

bool Reductions::Concerns(const ResolvedOp& op) const {
  return std::ranges::any_of(
      op.accesses, [this](const Access& access) { return bucket_of_buffer_[access.tensor->buffer()] >= 0; });
}

void Reductions::Bucket::Restart() {
  for (Gradient& gradient : gradients) gradient.micro_batches_summed = 0;
  valid = whole;
  reduced_over.clear();
  if (scattered_over != pb::AXIS_NONE) reduced_over.push_back(scattered_over);
  measured = updated = 0;
  cleared = false;
}

void Reductions::BeginSchedule(int micro_batches) {
  micro_batches_ = micro_batches;
  for (Bucket& bucket : buckets_) bucket.Restart();
}

void Reductions::Run(const ResolvedOp& op, Distribution inputs, int micro_batch) {
  for (const Access& access : op.accesses) {
    const int index = bucket_of_buffer_[access.tensor->buffer()];
    if (index < 0) continue;
    Bucket& bucket = buckets_[index];
    if (!access.writes) {
      Consume(op, access, bucket);
    } else if (op.comm) {
      Reduce(op, bucket);
    } else if (bucket.scattered_over != pb::AXIS_NONE) {
      WriteShard(op, access, micro_batch, bucket);
    } else if (bucket.is_copy && op.op->has_zero()) {
      Pad(access, bucket);
    } else {
      Sum(op, access, inputs, bucket.is_copy ? 0 : micro_batch, bucket);
    }
  }
}

void Reductions::Pad(const Access& access, const Bucket& copy) {
  for (const Gradient& gradient : copy.gradients) {
    if (gradient.micro_batches_summed > 0 && gradient.bytes.Overlaps(access.view.reach))
      throw Error("clears the gradient of `{}` after it was summed", *gradient.name);
  }
}

// A step clears the shard once, and then adds only reduced copies to it.
void Reductions::WriteShard(const ResolvedOp& op, const Access& access, int micro_batch, Bucket& bucket) {
  if (access.view != bucket.whole)
    throw Error("writes to only a part of the shard of bucket {}", bucket.index);
  if (op.op->has_zero()) {
    if (std::exchange(bucket.cleared, true))
      throw Error("clears the gradients of bucket {} again", bucket.index);
    return;
  }
  // The operands are the shard, the copy's share, and the shard again.
  const bool adds = op.op->has_add() && op.accesses.size() == 3 && op.op->add().residual() != kNoTensor &&
                    op.accesses[0].view == bucket.whole && op.op->when() == pb::Op::ALWAYS;
  const int index = adds ? bucket_of_buffer_[op.accesses[1].tensor->buffer()] : -1;
  if (index < 0 || !buckets_[index].is_copy || buckets_[index].index != bucket.index)
    throw Error("does not add each micro-batch's gradients to the shard of bucket {}", bucket.index);
  Bucket& copy = buckets_[index];
  if (copy.reduced_over != Axes{bucket.scattered_over} || op.accesses[1].view != copy.valid)
    throw Error("adds to bucket {} what was not reduced over its shards", bucket.index);
  if (!bucket.cleared) throw Error("adds to bucket {} on top of the last step's gradients", bucket.index);
  if (bucket.reduced_over.size() > 1 || bucket.measured + bucket.updated > 0)
    throw Error("adds to bucket {} after it has been reduced", bucket.index);
  for (size_t i = 0; i < copy.gradients.size(); ++i) {
    if (copy.gradients[i].micro_batches_summed == 0) continue;
    Gradient& gradient = bucket.gradients[i];
    if (gradient.micro_batches_summed > 0 && gradient.sharding != copy.gradients[i].sharding)
      throw Error("adds to the gradient of `{}` from other tokens than the op before it", *gradient.name);
    gradient.sharding = copy.gradients[i].sharding;
    gradient.micro_batches_summed = std::max(gradient.micro_batches_summed, micro_batch + 1);
  }
  copy.Restart();
}

void Reductions::Sum(const ResolvedOp& op, const Access& access, Distribution inputs, int micro_batch,
                     Bucket& bucket) const {
  const ByteRange bytes = access.view.reach;
  auto gradient = std::ranges::lower_bound(bucket.gradients, bytes.begin, {},
                                           [](const Gradient& some) { return some.bytes.begin; });
  for (int64_t next = bytes.begin; next != bytes.end; next = gradient++->bytes.end) {
    if (gradient == bucket.gradients.end() || gradient->bytes.begin != next || access.view.shift != 0 ||
        access.field->use != pb::SUM || op.role != WeightRole::kSumsGradient) {
      throw Error("writes to bucket {} what is not a sum of whole gradients", bucket.index);
    }
    const bool started = gradient->micro_batches_summed > 0;
    const bool partial =
        inputs == Distribution::kDiffers && !gradient->sharding.sliced && rank_.GroupSize(pb::TENSOR) > 1;
    const char* fault = nullptr;
    if (!bucket.reduced_over.empty() || bucket.measured + bucket.updated > 0) {
      fault = "after it has been reduced";
    } else if (access.reads != started) {
      fault = started ? "and discards what was summed before" : "on top of the last step's";
    } else if (op.op->when() != pb::Op::ALWAYS || (!started && micro_batch > 0)) {
      fault = "in only some micro-batches";
    } else if ((inputs == Distribution::kRouted) != gradient->sharding.of_experts) {
      fault = gradient->sharding.of_experts ? "from rows that were not dispatched to its expert"
                                            : "from the rows of this rank's experts";
    } else if (started && gradient->sharding.partial != partial) {
      fault = "from other tokens than the op before it";
    }
    if (fault != nullptr) throw Error("writes the gradient of `{}` {}", *gradient->name, fault);
    gradient->sharding.partial = partial;
    gradient->micro_batches_summed = std::max(gradient->micro_batches_summed, micro_batch + 1);
  }
}

void Reductions::RequireComplete(const Bucket& bucket) const {
  for (const Gradient& gradient : bucket.gradients) {
    if (gradient.micro_batches_summed != micro_batches_)
      throw Error("takes the gradient of `{}` before all {} micro-batches are in it", *gradient.name,
                  micro_batches_);
  }
}

void Reductions::Reduce(const ResolvedOp& op, Bucket& bucket) {
  if (!bucket.is_copy) RequireComplete(bucket);
  const CommOp& collective = *op.comm;
  const View& out = op.accesses.back().view;
  const bool sums = collective.kind == CommOp::kReduceScatter
                        ? out.IsShareOf(bucket.valid, collective.axis)
                        : collective.kind == CommOp::kAllReduce && out == bucket.valid;
  if (!sums || op.accesses.front().view != bucket.valid)
    throw Error("does not sum all that is left of bucket {} in place", bucket.index);
  if (bucket.measured + bucket.updated > 0) throw Error("reduces bucket {} after it was taken", bucket.index);
  const Gradient& gradient = bucket.gradients.front();
  if (!groups_.Keeps(collective.axis, bucket.ShardAxis()) ||
      (gradient.sharding.sliced && !groups_.Keeps(collective.axis, pb::TENSOR))) {
    throw Error("sums the gradient of `{}` over {}, whose members hold different parts of it", *gradient.name,
                AxisName(collective.axis));
  }
  bucket.valid = out;
  bucket.reduced_over.push_back(collective.axis);
}

void Reductions::RequireReduced(const Bucket& bucket) {
  const Gradient& first = bucket.gradients.front();
  for (const Gradient& gradient : bucket.gradients) {
    if (gradient.sharding != first.sharding)
      throw Error("takes the gradients of `{}` and `{}` as one, but they are split differently", *first.name,
                  *gradient.name);
  }
  Axes split_over;
  for (const pb::Axis axis :
       first.sharding.of_experts ? Axes{pb::EXPERT_DATA} : Axes{pb::CONTEXT, pb::DATA}) {
    if (rank_.GroupSize(axis) > 1) split_over.push_back(axis);
  }
  if (first.sharding.partial) split_over.push_back(pb::TENSOR);
  if (first.sharding.tied) split_over.push_back(pb::EMBEDDING);
  const auto require = [&](const Axes& axes, std::string_view claim) {
    if (groups_.SumAlike(axes, split_over)) return;
    throw Error("takes the gradient of `{}`, which is split over {} but {} over {}", *first.name,
                Names(split_over), claim, Names(axes));
  };
  require(bucket.reduced_over, "was reduced");
  Axes stated;
  for (const int axis : rank_.program().buckets(bucket.index).summed_over())
    stated.push_back(static_cast<pb::Axis>(axis));
  require(stated, "is said to be summed");
}

// All ranks' squares are added, so the ranks with the same elements must share one count.
void Reductions::RequireCountedOnce(const Bucket& bucket, float weight) const {
  const Gradient& gradient = bucket.gradients.front();
  const int dense_copies = rank_.GroupSize(pb::DATA) * rank_.GroupSize(pb::CONTEXT) *
                           (gradient.sharding.sliced ? 1 : rank_.GroupSize(pb::TENSOR)) *
                           (gradient.sharding.tied ? rank_.GroupSize(pb::EMBEDDING) : 1);
  const int copies = (gradient.sharding.of_experts ? rank_.GroupSize(pb::EXPERT_DATA) : dense_copies) /
                     rank_.GroupSize(bucket.ShardAxis());
  constexpr double kRounding = 1e-6;
  const double count = static_cast<double>(weight) * copies;
  if (std::abs(count - 1) < kRounding) return;
  throw Error("counts the gradient of `{}` {:.3g} times in the norm", *gradient.name, count);
}

void Reductions::Consume(const ResolvedOp& op, const Access& access, Bucket& bucket) {
  const bool measures = op.role == WeightRole::kMeasuresGradient;
  const bool prepares = op.role == WeightRole::kPreparesUpdate;
  if (!measures && !prepares && op.role != WeightRole::kUpdatesWeights) return;
  RequireComplete(bucket);
  RequireReduced(bucket);
  if (access.view != bucket.valid) throw Error("does not take the reduced part of bucket {}", bucket.index);
  if (measures) RequireCountedOnce(bucket, op.op->has_sum_squares() ? op.op->sum_squares().weight() : 1);
  if (!prepares) ++(measures ? bucket.measured : bucket.updated);
}

void Reductions::EndTrainingSchedule() const {
  for (const Bucket& bucket : buckets_) {
    if (bucket.is_copy) {
      const auto left = std::ranges::find_if(bucket.gradients, &Gradient::micro_batches_summed);
      if (left != bucket.gradients.end()) throw Error("a sum for `{}` never reaches its shard", *left->name);
      continue;
    }
    if (bucket.gradients.empty()) continue;  // It is frozen.
    const int due_in_norm = bucket.gradients.front().sharding.gradient_free ? 0 : 1;
    if (bucket.measured != due_in_norm || bucket.updated != 1) {
      throw Error("a step counts bucket {} in the norm {} times and updates it {} times", bucket.index,
                  bucket.measured, bucket.updated);
    }
  }
}

}  // namespace mplan
