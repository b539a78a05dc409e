#include "runtime/cli/evaluation_plan.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "schema/operands.h"
#include "schema/phases.h"
#include "schema/state.h"
#include "support/units.h"

namespace mplan {
namespace {

uint32_t BufferOf(const pb::Program& program, TensorId id) {
  return program.tensors(static_cast<int>(id)).buffer();
}

// Stored weights are then read straight into this rank's share of the ones that the kernels use.
void KeepOnlyWeights(pb::Program& program, pb::Bucket& bucket) {
  pb::Tensor share = program.tensors(static_cast<int>(bucket.weights()));
  if (const pb::Axis axis = ShareAxis(program, bucket); axis != pb::AXIS_NONE) {
    share.set_cols(Elements(program.tensors(static_cast<int>(bucket.master()))));
    share.set_stride(share.cols());
    share.set_shift_axis(axis);
    share.set_shift_bytes(SpanBytes(share));
  }
  bucket.set_master(program.tensors_size());
  *program.add_tensors() = std::move(share);
  bucket.clear_gradients();
  bucket.clear_state();
}

// By buffer: whether the evaluation or the host touches it.
std::vector<bool> UsedBuffers(const pb::Program& program) {
  std::vector<bool> is_called(program.blocks_size());
  for (const pb::Schedule& schedule : program.evaluation()) {
    for (const auto* calls : {&schedule.warm_up(), &schedule.body(), &schedule.cool_down()}) {
      for (const pb::Call& call : *calls) is_called[call.block()] = true;
    }
  }
  std::vector<bool> used(program.buffers_size());
  const auto is_for_updates = [&program](uint32_t buffer) {
    const pb::Buffer::Kind kind = program.buffers(static_cast<int>(buffer)).kind();
    return kind == pb::Buffer::GRADIENT || kind == pb::Buffer::OPTIMIZER;
  };
  for (int block = 0; block < program.blocks_size(); ++block) {
    const bool sets_up = std::cmp_equal(block, program.setup_block());
    if (!is_called[block] && !sets_up) continue;
    for (const pb::Op& op : program.blocks(block).ops()) {
      for (const Operand& operand : Operands(op)) {
        const uint32_t buffer = BufferOf(program, operand.tensor);
        if (!sets_up || !is_for_updates(buffer)) used[buffer] = true;
      }
    }
  }
  for (const pb::State& state : program.state()) used[BufferOf(program, state.tensor())] = true;
  for (const pb::Bucket& bucket : program.buckets()) used[BufferOf(program, bucket.weights())] = true;
  return used;
}

void TrimSetUp(pb::Program& program, const std::vector<bool>& used) {
  pb::Block& block = *program.mutable_blocks(static_cast<int>(program.setup_block()));
  google::protobuf::RepeatedPtrField<pb::Op> kept;
  for (pb::Op& op : *block.mutable_ops()) {
    const auto is_used = [&](const Operand& operand) { return used[BufferOf(program, operand.tensor)]; };
    if (!std::ranges::all_of(Operands(op), is_used)) continue;
    op.clear_stream();
    op.clear_after();
    *kept.Add() = std::move(op);
  }
  *block.mutable_ops() = std::move(kept);
}

// Closes the gaps that unused lasting buffers leave, which keeps every other buffer's overlaps as they were
// proved. Returns the arena's new size.
uint64_t Compact(pb::Program& program, const std::vector<bool>& used, pb::Buffer::Space space) {
  std::map<uint64_t, uint64_t> freed;  // By a gap's offset: its bytes, and then those of all gaps up to it.
  for (int index = 0; index < program.buffers_size(); ++index) {
    const pb::Buffer& buffer = program.buffers(index);
    if (!used[index] && buffer.space() == space && buffer.lifetime() == pb::Buffer::RUN)
      freed[buffer.offset()] = RoundUp(static_cast<int64_t>(buffer.bytes()), kBufferAlignment);
  }
  uint64_t sum = 0;
  for (auto& [offset, bytes] : freed) bytes = sum += bytes;

  uint64_t end = 0;
  for (int index = 0; index < program.buffers_size(); ++index) {
    pb::Buffer& buffer = *program.mutable_buffers(index);
    if (!used[index] || buffer.space() != space) continue;
    if (const auto after = freed.lower_bound(buffer.offset()); after != freed.begin())
      buffer.set_offset(buffer.offset() - std::prev(after)->second);
    const uint64_t later_slots =
        buffer.lifetime() == pb::Buffer::SLOT ? (program.slots() - 1) * SlotBytes(program, space) : 0;
    end = std::max(end, buffer.offset() + later_slots + buffer.bytes());
  }
  return RoundUp(static_cast<int64_t>(end), kBufferAlignment);
}

void DropTraining(pb::Program& program) {
  program.clear_training();
  for (pb::Bucket& bucket : *program.mutable_buckets()) KeepOnlyWeights(program, bucket);
  const std::vector<bool> used = UsedBuffers(program);
  TrimSetUp(program, used);
  program.set_arena_bytes(Compact(program, used, pb::Buffer::DEVICE));
  program.set_host_arena_bytes(Compact(program, used, pb::Buffer::HOST));
}

}  // namespace

pb::Plan ForEvaluation(pb::Plan run) {
  for (pb::Plan* plan : PhasesOf(&run)) {
    const std::string folder = plan->checkpointing().dir();
    plan->clear_checkpointing();
    plan->mutable_checkpointing()->set_init_from(folder);
    plan->mutable_logging()->clear_tensorboard_dir();
    plan->clear_capture();
    plan->mutable_training()->clear_phases();
    if (plan->data().requested_samples_size() > 0) plan->mutable_data()->set_requested_samples(0, 0);
    for (pb::Program& program : *plan->mutable_programs()) DropTraining(program);
  }
  return run;
}

}  // namespace mplan
