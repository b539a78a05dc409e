#include "schema/bounds.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <vector>

#include "schema/checksums.h"
#include "schema/fp8_scale.h"
#include "schema/hooks.h"
#include "schema/ops/check.h"
#include "schema/ops/traits.h"
#include "schema/rank.h"
#include "schema/schedule.h"
#include "schema/state.h"
#include "schema/total_bounds.h"
#include "schema/workspace.h"
#include "support/error.h"

namespace mplan {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Far above any GPU's memory, and small enough that sums of sizes cannot overflow.
constexpr double kMaxBytes = 0x1p52;

// The largest batch that a config may ask for.
constexpr uint32_t kMaxSamples = 1 << 24;

template <typename... Args>
void Require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) throw Error(format, std::forward<Args>(args)...);
}

bool Below(uint64_t index, int size) { return index < static_cast<uint64_t>(size); }

// Sizes are compared as doubles, which are exact below kMaxBytes and cannot wrap above it.
double Real(uint64_t value) { return static_cast<double>(value); }

// Readers take every count as signed, and no real is meant to be infinite.
bool IsOrdinaryNumber(const Message& message, const FieldDescriptor* field, int index) {
  const google::protobuf::Reflection& get = *message.GetReflection();
  const bool many = field->is_repeated();
  if (field->type() == FieldDescriptor::TYPE_UINT64)
    return (many ? get.GetRepeatedUInt64(message, field, index) : get.GetUInt64(message, field)) <= INT64_MAX;
  if (field->type() == FieldDescriptor::TYPE_DOUBLE)
    return std::isfinite(many ? get.GetRepeatedDouble(message, field, index) : get.GetDouble(message, field));
  return true;
}

// A field or enum value from a later release would otherwise be ignored, and change the maths.
// `owner` is the innermost message around this one that has a name.
void CheckFields(const Message& message, const Message* owner) {
  const google::protobuf::Reflection* reflection = message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection->ListFields(message, &fields);
  if (!fields.empty() && fields.front()->name() == "name") owner = &message;
  const auto refuse = [&](const std::string& what) {
    const FieldDescriptor* name = owner->GetDescriptor()->FindFieldByName("name");
    throw Error("{} `{}` has {}, which needs a later release than this one", owner->GetDescriptor()->name(),
                owner->GetReflection()->GetString(*owner, name), what);
  };
  if (const auto& unknown = reflection->GetUnknownFields(message); !unknown.empty())
    refuse(fmt::format("field {} of {}", unknown.field(0).number(), message.GetDescriptor()->name()));
  for (const FieldDescriptor* field : fields) {
    const bool many = field->is_repeated();
    for (int i = 0; i < (many ? reflection->FieldSize(message, field) : 1); ++i) {
      if (field->message_type() != nullptr) {
        CheckFields(
            many ? reflection->GetRepeatedMessage(message, field, i) : reflection->GetMessage(message, field),
            owner);
        continue;
      }
      Require(IsOrdinaryNumber(message, field, i), "its `{}` is out of range", field->full_name());
      if (field->enum_type() == nullptr) continue;
      const int value = many ? reflection->GetRepeatedEnumValue(message, field, i)
                             : reflection->GetEnumValue(message, field);
      if (field->enum_type()->FindValueByNumber(value) == nullptr)
        refuse(fmt::format("value {} for `{}`", value, field->name()));
    }
  }
}

void CheckPlacement(const pb::Plan& plan) {
  Require(WorldSize(plan) > 0 && plan.placement().gpus_per_node() > 0, "it has no ranks");
  Require(uint64_t{plan.placement().gpus_per_node()} * plan.placement().nvlink_nodes() <=
              static_cast<uint64_t>(WorldSize(plan)),
          "its NVLink domain has more ranks than it has");
  for (const uint32_t program : plan.placement().programs()) {
    Require(Below(program, plan.programs_size()), "a rank runs program {}, which does not exist", program);
  }
  for (const pb::GroupFamily& family : plan.placement().families()) {
    const std::string_view axis = AxisName(family.axis());
    Require(family.axis() != pb::AXIS_NONE && FindFamily(plan, family.axis()) == &family,
            "its {} groups are listed twice", axis);
    Require(family.size() > 0 && family.ranks_size() > 0 && family.ranks_size() % family.size() == 0,
            "its {} groups are not whole", axis);
    Require(family.axis() == pb::EMBEDDING || family.ranks_size() == WorldSize(plan),
            "its {} groups leave ranks out", axis);
    std::vector<bool> seen(WorldSize(plan));
    for (const uint32_t rank : family.ranks()) {
      Require(Below(rank, WorldSize(plan)) && !seen[rank], "its {} groups misplace rank {}", axis, rank);
      seen[rank] = true;
    }
  }
}

void CheckMemory(const pb::Plan& plan, const pb::Program& program) {
  int64_t calls = 0;
  for (const Schedules* schedules : {&program.training(), &program.evaluation()}) {
    for (const pb::Schedule& schedule : *schedules)
      calls += schedule.warm_up_size() + schedule.body_size() + schedule.cool_down_size();
  }
  Require(Real(program.arena_bytes()) < kMaxBytes && program.slot_bytes() <= program.arena_bytes() &&
              program.slots() > 0 && program.slots() <= calls,
          "an arena of {} bytes with {} slots is impossible", program.arena_bytes(), program.slots());
  Require(
      Real(program.host_arena_bytes()) < kMaxBytes && program.host_slot_bytes() <= program.host_arena_bytes(),
      "a host arena of {} bytes is impossible", program.host_arena_bytes());
  for (const pb::Buffer& buffer : program.buffers()) {
    const bool on_host = buffer.space() == pb::Buffer::HOST;
    const uint64_t arena_bytes = on_host ? program.host_arena_bytes() : program.arena_bytes();
    const double later_slots = buffer.lifetime() == pb::Buffer::SLOT
                                   ? (program.slots() - 1) * Real(SlotBytes(program, buffer.space()))
                                   : 0;
    Require(Real(buffer.offset()) + later_slots + Real(buffer.bytes()) <= Real(arena_bytes) &&
                buffer.offset() % kBufferAlignment == 0 && buffer.bytes() > 0,
            "buffer `{}` is empty, misaligned or outside the {}arena", buffer.name(), on_host ? "host " : "");
  }
  for (int id = 1; id < program.tensors_size(); ++id) {
    const pb::Tensor& tensor = program.tensors(id);
    Require(Below(tensor.buffer(), program.buffers_size()), "tensor {} has no buffer", id);
    const pb::Buffer& buffer = program.buffers(static_cast<int>(tensor.buffer()));
    const double elements = (Real(tensor.rows()) - 1) * Real(tensor.stride()) + Real(tensor.cols());
    const double end = Real(tensor.offset()) + elements * Real(ElementBytes(tensor.dtype())) +
                       (GroupSize(plan, tensor.shift_axis()) - 1) * Real(tensor.shift_bytes());
    Require(tensor.rows() > 0 && tensor.cols() > 0 && tensor.stride() >= tensor.cols() &&
                end <= Real(buffer.bytes()),
            "tensor {} does not lie inside buffer `{}`", id, buffer.name());
    Require((tensor.offset() | tensor.shift_bytes()) % ElementBytes(tensor.dtype()) == 0,
            "tensor {} is misaligned in buffer `{}`", id, buffer.name());
  }
}

const pb::Tensor& TensorAt(const pb::Program& program, TensorId id, std::string_view what) {
  Require(id != kNoTensor && Below(id, program.tensors_size()), "{} names no tensor", what);
  return program.tensors(static_cast<int>(id));
}

using States = google::protobuf::RepeatedPtrField<pb::State>;

// The host and checkpoints find state by its name, between steps.
void CheckNamedState(const pb::Program& program, const States& states, std::string_view owner) {
  std::set<std::string_view> names;
  for (const pb::State& state : states) {
    Require(!state.name().empty(), "{} has state without a name", owner);
    Require(names.insert(state.name()).second, "{} has two states named `{}`", owner, state.name());
    const pb::Tensor& tensor =
        TensorAt(program, state.tensor(), fmt::format("state `{}` of {}", state.name(), owner));
    Require(program.buffers(static_cast<int>(tensor.buffer())).lifetime() == pb::Buffer::RUN &&
                SpanBytes(tensor) == Elements(tensor) * ElementBytes(tensor.dtype()),
            "state `{}` of {} is not contiguous, or does not last the run", state.name(), owner);
  }
}

void CheckProgramState(const pb::Program& program) {
  CheckNamedState(program, program.state(), "a program");
  const auto find = [&program](std::string_view name) -> const pb::Tensor* {
    const TensorId id = FindState(program, name);
    return id != kNoTensor ? &program.tensors(static_cast<int>(id)) : nullptr;
  };
  for (const std::string_view name : {kStepState, kLossTotal})
    Require(find(name) != nullptr, "a program has no state named `{}`", name);
  Require(SpanBytes(*find(kStepState)) >= kStepStateBytes, "its state is too small");
  Require(find(kLossTotal)->dtype() == pb::F32, "its loss is not fp32");
  if (const pb::Tensor* ignored = find(kIgnoredTotal))
    Require(ignored->dtype() == pb::F32, "its count of ignored tokens is not fp32");
  if (const pb::Tensor* scales = find(kFp8Scales))
    Require(scales->dtype() == pb::F32 && scales->cols() == kFp8ScaleFloats,
            "its FP8 scales have another shape");
  if (const pb::Tensor* tables = find(kChecksums)) {
    Require(tables->dtype() == pb::I64 && tables->cols() == ChecksumColumns::kCount &&
                tables->rows() == (program.buckets_size() + 1) * (1 + ChecksumAxes(program.buckets()).size()),
            "its checksums have another shape");
    for (const pb::Bucket& bucket : program.buckets())
      Require(bucket.state_size() < ChecksumColumns::kMostSaved && !bucket.pieces().empty(),
              "its checksums cannot cover a bucket");
  }
}

void CheckBucket(const pb::Plan& plan, const pb::Program& program, int index) {
  const pb::Bucket& bucket = program.buckets(index);
  const std::string what = fmt::format("bucket {}", index);
  CheckNamedState(program, bucket.state(), what);
  const int64_t held = Elements(TensorAt(program, bucket.weights(), what));
  const bool is_frozen = bucket.gradients() == kNoTensor;
  Require(is_frozen || Elements(TensorAt(program, bucket.gradients(), what)) == held,
          "the gradients of {} have another size", what);
  const int64_t shard = Elements(TensorAt(program, bucket.master(), what));
  const double length = Real(shard) * GroupSize(plan, bucket.shard_axis());
  for (const TensorId state : SavedTensors(bucket)) {
    Require(Elements(TensorAt(program, state, what)) == shard &&
                (IsFullySharded(program, bucket) || Real(held) == length),
            "the optimizer state of {} has another size", what);
  }
  for (const TensorId id : SavedTensors(bucket)) {
    Require(TensorAt(program, id, what).dtype() != pb::I16 ||
                (id == bucket.master() && TensorAt(program, bucket.weights(), what).dtype() == pb::BF16),
            "only the master of bf16 weights may be i16, in {}", what);
  }
  Require(TensorAt(program, bucket.weights(), what).dtype() != pb::BF16 ||
              TensorAt(program, bucket.master(), what).dtype() != pb::F32,
          "{} has an fp32 master beside bf16 weights; compile its config again", what);
  // A checkpoint stores "NAME/PARAMETER", and the master weights as "weights".
  std::set<std::string_view> names = {"", "weights"};
  for (const pb::State& state : bucket.state()) {
    Require(state.name().find('/') == std::string::npos && names.insert(state.name()).second,
            "a checkpoint cannot tell the state `{}` of {} by its name", state.name(), what);
  }
  Require(!bucket.pieces().empty(), "{} holds no parameter", what);
  double end = 0;
  for (const pb::Piece& piece : bucket.pieces()) {
    const uint64_t last =
        piece.parameter() + uint64_t{piece.expert_stride()} * (GroupSize(plan, pb::EXPERT) - 1);
    Require(Below(last, plan.parameters_size()), "{} holds an unknown parameter", what);
    const pb::Parameter& parameter = plan.parameters(static_cast<int>(piece.parameter()));
    Require(parameter.frozen() == is_frozen, "`{}` must have a gradient unless it is frozen",
            parameter.name());
    Require(Real(piece.offset()) >= end, "`{}` overlaps the parameter before it in {}", parameter.name(),
            what);
    end = Real(piece.offset()) + Real(piece.rows()) * Real(piece.cols());
    Require(piece.rows() > 0 && piece.cols() > 0 && end <= length &&
                Real(piece.rows()) * GroupSize(plan, piece.row_axis()) >= Real(parameter.rows()) &&
                Real(piece.cols()) * GroupSize(plan, piece.col_axis()) == Real(parameter.cols()),
            "`{}` does not lie inside {}", parameter.name(), what);
  }
}

// Weights may be their own master copy.
void CheckBucketsApart(const pb::Program& program) {
  std::vector<bool> taken(program.buffers_size());
  const auto buffer_of = [&program](TensorId id) { return program.tensors(static_cast<int>(id)).buffer(); };
  const auto take = [&](TensorId id) {
    const pb::Buffer& buffer = program.buffers(static_cast<int>(buffer_of(id)));
    Require(!taken[buffer_of(id)] && buffer.lifetime() == pb::Buffer::RUN,
            "buffer `{}` is not one bucket's own for the whole run", buffer.name());
    taken[buffer_of(id)] = true;
  };
  for (const pb::Bucket& bucket : program.buckets()) {
    take(bucket.weights());
    if (bucket.gradients() != kNoTensor) take(bucket.gradients());
    for (const pb::State& state : bucket.state()) take(state.tensor());
    if (buffer_of(bucket.master()) != buffer_of(bucket.weights())) take(bucket.master());
  }
}

void CheckOtherLosses(const pb::Plan& plan, const pb::Program& program) {
  const pb::Tensor& totals = TensorAt(program, FindState(program, kOtherLosses), "the other losses' totals");
  Require(totals.dtype() == pb::F32 && Elements(totals) == plan.training().other_losses_size(),
          "its other losses do not fit their totals");
}

void CheckRouting(const pb::Plan& plan, const pb::Program& program) {
  const pb::Routing& routing = plan.training().routing();
  const pb::Tensor& totals = TensorAt(program, FindState(program, kRouterTotals), "the routers' totals");
  Require(routing.experts() > 0 && routing.experts() % GroupSize(plan, pb::EXPERT) == 0 &&
              totals.dtype() == pb::F32 && totals.rows() == routing.layers() &&
              totals.cols() == static_cast<uint64_t>(RouterColumns{routing.experts()}.count()),
          "its {} experts do not fit its groups or its routers' totals", routing.experts());
}

void CheckBlock(const pb::Plan& plan, const pb::Program& program, const pb::Block& block,
                const HookSet& hooks) {
  for (int index = 0; index < block.ops_size(); ++index) {
    const pb::Op& op = block.ops(index);
    const Traits& traits = TraitsOf(op);
    if (op.hook() != pb::HOOK_NONE || traits.tap == TapRole::kOnlyTap) {
      Require(hooks.contains(op.hook()), "tap `{}` belongs to none of the plan's hooks", op.name());
      Require(traits.tap != TapRole::kNeverTap, "op `{}` has a hook, and is of a kind that cannot be a tap",
              op.name());
    }
    Require(Below(op.stream(), kMaxStreams), "op `{}` is on stream {}", op.name(), op.stream());
    for (const uint32_t awaited : op.after())
      Require(Below(awaited, index), "op `{}` awaits a later op", op.name());
    Require(traits.execution != Execution::kTransfer || block.ops_size() == 1,
            "op `{}` is not one message in a block of its own", op.name());
    CheckOp(plan, program, op);
  }
}

// The second block is given no micro-batch of its own.
void CheckWeave(const pb::Program& program, const pb::Weave& weave) {
  std::array<int64_t, 2> ops{};
  for (int turn = 0; turn < weave.turns_size(); ++turn) ops.at(turn % 2) += weave.turns(turn);
  for (const bool is_second : {false, true}) {
    const uint32_t index = is_second ? weave.second() : weave.first();
    Require(Below(index, program.blocks_size()), "a weave names no block");
    const pb::Block& block = program.blocks(static_cast<int>(index));
    const auto fits = [is_second](const pb::Op& op) {
      const Execution execution = TraitsOf(op).execution;
      return execution == Execution::kKernel || execution == Execution::kCollective ||
             (!is_second && (execution == Execution::kFetch || execution == Execution::kDeliver));
    };
    Require(!block.phases().empty() && ops.at(is_second ? 1 : 0) == block.ops_size() &&
                std::ranges::all_of(block.ops(), fits),
            "a weave does not fit block `{}`", block.name());
  }
}

void CheckStream(const pb::Block& block, const pb::Call& call) {
  Require(Below(call.stream(), kMaxStreams) && call.after_size() <= (call.stream() == 0 ? kMaxCallWaits : 0),
          "a call of block `{}` is on stream {}, with {} waits", block.name(), call.stream(),
          call.after_size());
  const auto is_plain_collective = [](const pb::Op& op) {
    return TraitsOf(op).execution == Execution::kCollective && op.stream() == 0 && op.hook() == pb::HOOK_NONE;
  };
  const bool fits = IsTransfer(block)
                        ? call.stream() != 0
                        : call.stream() == 0 || (RunsOnce(block) && !block.ops().empty() &&
                                                 std::ranges::all_of(block.ops(), is_plain_collective));
  Require(fits, "block `{}` cannot run on stream {}", block.name(), call.stream());
}

// On the folded form, as a damaged one could expand to any length.
void CheckSchedule(const pb::Program& program, const pb::Schedule& schedule) {
  const uint64_t base = schedule.base_micro_batches();
  const uint64_t stride = schedule.body_micro_batches();
  const auto check = [&program](const auto& calls, uint64_t micro_batches) {
    for (const pb::Call& call : calls) {
      Require(Below(call.block(), program.blocks_size()) && call.slot() < program.slots() &&
                  call.micro_batch() < micro_batches,
              "a schedule calls block {} for micro-batch {} in slot {}, which does not exist", call.block(),
              call.micro_batch(), call.slot());
      CheckStream(program.blocks(static_cast<int>(call.block())), call);
    }
  };
  check(schedule.warm_up(), base);
  check(schedule.body(), base + stride);
  check(schedule.cool_down(), base);
  Require(static_cast<uint64_t>(schedule.body_size()) <= stride * program.blocks_size(),
          "a schedule repeats more calls than its micro-batches have blocks");
  Require(!schedule.cool_down().empty() || (schedule.body().empty() && !schedule.warm_up().empty()),
          "a schedule is cut short");
  const auto& ending = schedule.cool_down().empty() ? schedule.warm_up() : schedule.cool_down();
  Require(!ending.rbegin()->with_next(), "a schedule is cut short");
}

void CheckSchedules(const pb::Program& program, const Schedules& schedules, const std::set<int>& counts) {
  for (const pb::Schedule& schedule : schedules) CheckSchedule(program, schedule);
  for (const int count : counts) ScheduleFor(schedules, count);
}

void CheckTraining(const pb::Plan& plan) {
  const pb::Training& training = plan.training();
  Require(training.micro_batch() > 0 && training.seq_length() > 0 && training.vocab() > 0 &&
              TotalSteps(training) > 0,
          "it describes no training");
  const uint64_t round = uint64_t{training.micro_batch()} * GroupSize(plan, pb::DATA);
  const auto check_batch = [round](uint32_t samples) {
    Require(samples > 0 && samples % round == 0, "a batch of {} is not whole micro-batches", samples);
    Require(samples <= kMaxSamples, "a batch of {} is too large", samples);
  };
  for (const pb::BatchPhase& phase : training.phases()) check_batch(phase.samples());
  Require(training.known_product() <= kLargestKnownProduct, "its known product is too large");
  if (training.eval_steps() > 0) {
    check_batch(training.eval_samples());
    Require(training.eval_interval() > 0, "it has no validation interval");
  }
}

}  // namespace

void CheckBounds(const pb::Plan& plan) {
  CheckFields(plan, &plan);
  CheckPlacement(plan);
  CheckTraining(plan);
  CheckTotalBounds(plan);
  Require(plan.checkpointing().dir().empty() || plan.checkpointing().interval() > 0,
          "it has no save interval");
  const HookSet hooks = AllHooks(plan.capture());
  Require(!hooks.contains(pb::HOOK_NONE) && (!plan.has_capture() || plan.capture().interval() > 0),
          "its capture has no interval, or a hook without a name");
  for (const pb::Program& program : plan.programs()) {
    CheckMemory(plan, program);
    CheckProgramState(program);
    Require(Below(program.setup_block(), program.blocks_size()), "it has no set-up block");
    for (int bucket = 0; bucket < program.buckets_size(); ++bucket) CheckBucket(plan, program, bucket);
    CheckBucketsApart(program);
    if (plan.training().has_routing() || FindState(program, kRouterTotals) != kNoTensor)
      CheckRouting(plan, program);
    if (!plan.training().other_losses().empty() || FindState(program, kOtherLosses) != kNoTensor)
      CheckOtherLosses(plan, program);
    for (const pb::Block& block : program.blocks()) CheckBlock(plan, program, block, hooks);
    for (const pb::Weave& weave : program.weaves()) CheckWeave(program, weave);
    CheckSchedules(program, program.training(), TrainingMicroBatchCounts(plan));
    std::set<int> evaluated;
    if (plan.training().eval_steps() > 0)
      evaluated.insert(MicroBatches(plan, plan.training().eval_samples()));
    CheckSchedules(program, program.evaluation(), evaluated);
  }
}

}  // namespace mplan
