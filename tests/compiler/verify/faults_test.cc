// Faults planted in good plans, and the words that each is reported with.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "schema/tensor.h"
#include "tests/compiler/plans.h"
#include "tests/compiler/verify/damage.h"

namespace mplan {
namespace {

using testing::ContainsRegex;

// Tensor 2 x data 2 x pipeline 2, with six micro-batches. On the first stage, bucket 0 holds the
// matrices, bucket 1 the norms and bucket 2 the tied embedding.
class Faults : public testing::Test {
 protected:
  void SetUp() override { Compile(""); }

  void Compile(const std::string& overrides) {
    plan_ = TinyPlan(
        "cluster.gpus_per_node=8 parallel.tensor=2 parallel.pipeline=2 model.tie_embeddings=true "
        "train.global_batch=12 train.eval_steps=1 " +
        overrides);
    ASSERT_EQ(FaultOf(plan_), "");
  }

  pb::Plan& plan() { return plan_; }
  pb::Program& first() { return *plan_.mutable_programs(0); }
  pb::Program& last() { return *plan_.mutable_programs(plan_.programs_size() - 1); }
  pb::Block& forward() { return BlockNamed(first(), "stage 0 forward"); }
  pb::Block& backward() { return BlockNamed(first(), "stage 0 backward"); }
  pb::Block& update() { return BlockNamed(first(), "update"); }

  static pb::Op& Op(pb::Block& block, const char* name) { return *block.mutable_ops(OpNamed(block, name)); }
  static pb::Collective& Collective(pb::Block& block, const char* name) {
    return *block.mutable_ops(CollectiveNamed(block, name))->mutable_collective();
  }
  static void Drop(pb::Block& block, const char* name) { DropOp(block, OpNamed(block, name)); }

  void DropFromAll(const char* block, const char* op) {
    for (pb::Program& program : *plan_.mutable_programs()) Drop(BlockNamed(program, block), op);
  }

  pb::GroupFamily& Family(pb::Axis axis) {
    auto& families = *plan_.mutable_placement()->mutable_families();
    return *std::ranges::find(families, axis, &pb::GroupFamily::axis);
  }

  // The proof by classes and the proof rank by rank must say the same.
  void Expect(const std::string& pattern) const {
    EXPECT_THAT(FaultOf(plan_), ContainsRegex(pattern));
    EXPECT_THAT(FaultOf(plan_, {.every_rank = true}), ContainsRegex(pattern));
  }

 private:
  pb::Plan plan_;
};

TEST_F(Faults, AnUnalteredCopyOfAProgramIsGood) {
  OwnProgram(plan(), 3);
  EXPECT_EQ(FaultOf(plan()), "");
}

constexpr const char* kFp8 = "train.precision=fp8 model.ffn_hidden=64";

TEST_F(Faults, Fp8WeightsThatAnEvaluationDoesNotCastAgain) {
  Compile(kFp8);
  Drop(BlockNamed(first(), "stage 0 evaluation forward"), "layers.0.qkv.weight8");
  Expect("reads `layers.0.qkv.weight8`, which was cast before the last update");
}

TEST_F(Faults, Fp8ScalesFromOneRanksAmax) {
  Compile(kFp8);
  for (pb::Program& program : *plan().mutable_programs()) {
    pb::Block& block = BlockNamed(program, "update");
    DropOp(block, FindOp(block, [](const pb::Op& op) { return op.collective().takes_maximum(); }));
  }
  Expect("chooses FP8 scales without the amax values of all ranks");
}

TEST_F(Faults, HeadsClippedByOneRanksScores) {
  Compile("optimizer.qk_clip=100");
  for (pb::Program& program : *plan().mutable_programs())
    Drop(BlockNamed(program, "update"), "largest scores");
  Expect("clips heads without the largest scores of all ranks");
}

TEST_F(Faults, AClipThatMissesTheRoundedWeights) {
  Compile("optimizer.qk_clip=100 train.precision=fp16");
  update().mutable_ops(FindOp(update(), &pb::Op::has_clip_heads))->mutable_clip_heads()->clear_weights();
  Expect("does not change what the update of bucket . has written");
}

TEST_F(Faults, AMaximumWhereASumBelongs) {
  for (pb::Program& program : *plan().mutable_programs())
    Collective(BlockNamed(program, "update"), "totals").set_takes_maximum(true);
  Expect("does not sum this step's value of the loss");
}

TEST_F(Faults, AnFp8GemmWithoutItsScale) {
  Compile(kFp8);
  std::ranges::find_if(*forward().mutable_ops(), &pb::Op::has_gemm)->mutable_gemm()->clear_b_scale();
  Expect("op `layers.0.qkv` does not fit its tensors: an FP8 operand must have a scale");
}

TEST_F(Faults, AFusedActivationOfAnotherWidth) {
  pb::Op& op = *std::ranges::find_if(*forward().mutable_ops(), &pb::Op::has_swiglu_gemm);
  op.mutable_swiglu_gemm()->set_out(op.swiglu_gemm().x());
  Expect("op `layers.0.mlp_in` does not fit its tensors");
}

TEST_F(Faults, APadTokenBeyondTheTable) {
  pb::Op& op = *std::ranges::find_if(*backward().mutable_ops(), &pb::Op::has_embed_backward);
  op.mutable_embed_backward()->set_pad_token(1 << 20);
  Expect("does not fit its tensors");
}

TEST_F(Faults, AFusedGradientOfAnotherWidth) {
  pb::Op& op = *std::ranges::find_if(*backward().mutable_ops(), &pb::Op::has_swiglu_gemm_backward);
  op.mutable_swiglu_gemm_backward()->set_projected(op.swiglu_gemm_backward().d_y());
  Expect("does not fit its tensors");
}

// Each stage has two copies of the experts, on two ranks each.
constexpr const char* kExperts =
    "model.moe.experts=4 parallel.expert=2 parallel.expert_tensor=1 parallel.expert_dispatch=all-to-all";

TEST_F(Faults, TooLittleCapacityForTheWorstRouting) {
  Compile(std::string(kExperts) + " model.moe.capacity_factor=0.5");
  pb::SortByExpert& sort =
      *forward().mutable_ops(FindOp(forward(), &pb::Op::has_sort_by_expert))->mutable_sort_by_expert();
  sort.set_capacity(sort.capacity() + 1);
  Expect("of block `stage 0 forward` has 16 rows in `out`, and routing can bring 20");
}

TEST_F(Faults, OneExpertTensorThatIsTooShort) {
  Compile(kExperts);
  const pb::Op& dispatch = forward().ops(FindOp(forward(), &pb::Op::has_expert_all_to_all));
  first().mutable_tensors(static_cast<int>(dispatch.expert_all_to_all().out()))->set_rows(31);
  Expect("op `layers.0.experts.dispatch` does not fit its tensors");
}

TEST_F(Faults, ADispatchOnOnlyOneRank) {
  Compile(kExperts);
  pb::Block& block = BlockNamed(OwnProgram(plan(), 1), "stage 0 forward");
  const auto index = static_cast<int>(std::ranges::find_if(block.ops(), &pb::Op::has_expert_all_to_all) -
                                      block.ops().begin());
  InsertOp(block, index + 1, block.ops(index));
  Expect("the collectives of a etp_ep group do not match: .*rank 1 is at op `layers.0.experts.dispatch`");
}

TEST_F(Faults, ExpertGradientsSummedAsDenseOnes) {
  Compile(std::string(kExperts) + " parallel.distributed_optimizer=false");
  for (pb::Op& op : *backward().mutable_ops()) {
    if (op.collective().axis() == pb::EXPERT_DATA) op.mutable_collective()->set_axis(pb::EXPERT);
  }
  Expect("gradient of `layers.0.experts.0.down.weight`, which is split over edp but was reduced over ep");
}

TEST_F(Faults, ExpertReplicasThatHoldDifferentExperts) {
  Compile(kExperts);
  Family(pb::EXPERT_DATA).mutable_ranks()->SwapElements(1, 3);
  Expect("its expert groups do not make a grid");
}

TEST_F(Faults, CollectivesSwappedOnOnePipelineRank) {
  MoveOp(update(), OpNamed(update(), "sum over embedding"), OpNamed(update(), "totals"));
  Expect(
      "deadlock:\n  rank 0 is at op `totals` of block `update`, micro-batch 5, and waits for rank 4\n"
      "  rank 4 is at op `sum over embedding` of block `update`, micro-batch 5, and waits for rank 0");
}

TEST_F(Faults, CollectivesSwappedOnOneRank) {
  pb::Block& block = BlockNamed(OwnProgram(plan(), 3), "stage 0 forward");
  MoveOp(block, OpNamed(block, "bucket.0.gather"), OpNamed(block, "bucket.1.gather"));
  Op(block, "bucket.0.gather").add_after(0);
  block.mutable_ops(OpNamed(block, "bucket.1.gather") + 1)->add_after(OpNamed(block, "bucket.1.gather"));
  Expect(
      "the collectives of a dp_cp group do not match: rank [13] is at op `bucket.[01].gather` of block "
      "`stage 0 forward`, micro-batch 0, while rank [13] is at op `bucket.[01].gather`");
}

TEST_F(Faults, ACollectiveOfAnotherSizeOnOneRank) {
  pb::Program& program = OwnProgram(plan(), 5);
  const pb::Collective& totals = Collective(BlockNamed(program, "update"), "totals");
  program.mutable_tensors(static_cast<int>(totals.x()))->set_cols(1);
  Expect("the collectives of a world group do not match: .*rank 5 is at op `totals` of block `update`");
}

TEST_F(Faults, ACollectiveWhoseOperandsDoNotFit) {
  first().mutable_tensors(static_cast<int>(Collective(forward(), "layers.0.qkv").out()))->set_rows(15);
  Expect("op `layers.0.qkv` .*has operands that do not fit a tp group of 2");
}

TEST_F(Faults, ACollectiveOnAnAxisWithoutGroups) {
  Collective(update(), "totals").set_axis(pb::CONTEXT);
  Expect("on rank 0, op `totals` .* has no cp group to communicate with");
}

TEST_F(Faults, ACollectiveOnAnotherAxisOnOneRank) {
  Collective(BlockNamed(OwnProgram(plan(), 1), "stage 0 forward"), "layers.0.qkv").set_axis(pb::DATA);
  Expect(
      "deadlock:.*rank 1 is at op `layers.0.qkv` of block `stage 0 forward`, micro-batch 0, and waits for "
      "rank 3");
}

TEST_F(Faults, ACollectiveOfAnotherKindOnOneRank) {
  Compile("parallel.sequence=false");
  pb::Program& program = OwnProgram(plan(), 1);
  pb::Collective& sum = Collective(BlockNamed(program, "stage 0 forward"), "layers.0.mlp_out");
  sum.set_kind(pb::Collective::ALL_TO_ALL);
  // An all-to-all cannot run in place.
  pb::Buffer& out =
      *program.mutable_buffers(static_cast<int>(program.tensors(static_cast<int>(sum.out())).buffer()));
  out.set_offset(program.arena_bytes());
  program.set_arena_bytes(program.arena_bytes() + out.bytes());
  Expect("the collectives of a tp group do not match: .*rank 1 is at op `layers.0.mlp_out`");
}

TEST_F(Faults, ADroppedReceive) {
  StoredCalls& calls = UnfoldTraining(plan(), first());
  DropCall(calls, CallOf(first(), "stage 0 receive gradient", 3));
  Expect("on rank 0, op .* of block `stage 0 backward` reads `d_layers.0.out`, which was never written");
}

TEST_F(Faults, ADroppedSend) {
  StoredCalls& calls = UnfoldTraining(plan(), last());
  DropCall(calls, CallOf(last(), "stage 1 send gradient", 5));
  Expect("deadlock:\n  rank 0 is at op `stage 0 receive gradient` .*, micro-batch 5, and waits for rank 4");
}

TEST_F(Faults, SendsOutOfOrder) {
  StoredCalls& calls = UnfoldTraining(plan(), first());
  // The first send changes places with the second, after both forward passes.
  SwapCalls(calls, CallOf(first(), "stage 0 send output", 0), CallOf(first(), "stage 0 forward", 1));
  pb::Call& early = calls[CallOf(first(), "stage 0 send output", 0)];
  pb::Call& late = calls[CallOf(first(), "stage 0 send output", 1)];
  const pb::Call was = early;
  early.set_micro_batch(late.micro_batch());
  early.set_slot(late.slot());
  late.set_micro_batch(was.micro_batch());
  late.set_slot(was.slot());
  Expect(
      "a message is not the one that its receiver expects: rank [0-3] is at op `stage 0 send output` .*, "
      "micro-batch 1, while rank [4-7] is at op `stage 1 receive input` .*, micro-batch 0");
}

TEST_F(Faults, AReceiveAfterItsUse) {
  StoredCalls& calls = UnfoldTraining(plan(), last());
  SwapCalls(calls, CallOf(last(), "stage 1 receive input", 0),
            CallOf(last(), "stage 1 forward and backward", 0));
  Expect(
      "on rank 4, op .* of block `stage 1 forward and backward` reads `layers.0.out`, which was never "
      "written");
}

TEST_F(Faults, AReceiveThatNothingAwaits) {
  StoredCalls& calls = UnfoldTraining(plan(), last());
  calls[CallOf(last(), "stage 1 forward and backward", 1)].clear_after();
  Expect(
      "on rank 4, block `stage 1 forward and backward` of micro-batch 1 races with block `stage 1 receive "
      "input` "
      "of micro-batch 1 for the bytes of `layers.0.out`: neither awaits the other");
}

TEST_F(Faults, AnUpdateBeforeItsReductionsEnd) {
  UnfoldTraining(plan(), last()).rbegin()->clear_after();
  Expect("on rank 4, the update does not await block `stage 1 reduce gradients`");
}

TEST_F(Faults, TwoRanksThatEachReceiveFirst) {
  for (pb::Program* program : {&first(), &last()}) {
    for (pb::Call& call : UnfoldTraining(plan(), *program)) call.set_with_next(false);
  }
  StoredCalls& calls = *last().mutable_training(0)->mutable_warm_up();
  SwapCalls(calls, CallOf(last(), "stage 1 send gradient", 0), CallOf(last(), "stage 1 receive input", 1));
  Expect(
      "deadlock:\n  rank 0 is at op `stage 0 receive gradient` .*, micro-batch 0, and waits for rank 4\n"
      "  rank 4 is at op `stage 1 receive input` .*, micro-batch 1, and waits for rank 0");
}

TEST_F(Faults, ACycleOfWaitsAcrossCommunicators) {
  pb::Block& block = BlockNamed(OwnProgram(plan(), 0), "update");
  MoveOp(block, OpNamed(block, "sum over tp"), OpNamed(block, "totals"));
  Expect(
      "deadlock:\n  rank 0 is at op `totals` .* waits for rank 1\n  rank 1 is at op `sum over tp` .* waits "
      "for rank 0");
}

TEST_F(Faults, ADroppedWaitForAGather) {
  Op(forward(), "embedding").clear_after();
  Expect(
      "on rank 0, op `embedding` .embed. of block `stage 0 forward` races with op `bucket.2.gather` on "
      "stream 1 for the bytes of `bucket.2.weights`");
}

TEST_F(Faults, ADroppedWaitForTheLastAccumulation) {
  Op(backward(), "bucket.0.reduce").clear_after();
  Expect(
      "op `bucket.0.reduce` .* races with op `d_layers.0.mlp_out` on stream 0 for the bytes of "
      "`bucket.0.gradients`");
}

TEST_F(Faults, TransfersOfOneGroupInTheSameBytes) {
  BufferNamed(last(), "d_layers.0.out").set_offset(BufferNamed(last(), "layers.0.out").offset());
  pb::Block& block = BlockNamed(last(), "stage 1 forward and backward");
  // The gradient is now written over the input, once that has been used.
  const auto writer = std::ranges::find_if(*block.mutable_ops(), [](const pb::Op& op) {
    return op.name() == "d_layers.1.attention_norm" && op.has_norm_backward();
  });
  writer->mutable_norm_backward()->set_x(writer->norm_backward().addend());
  ASSERT_EQ(FaultOf(plan()), "");
  for (pb::Call& call : UnfoldTraining(plan(), last())) call.set_slot(0);
  Expect(
      "on rank 4, block `stage 1 receive input` .* races with block `stage 1 send gradient` .* for the bytes "
      "of "
      "`layers.0.out`: they start as one group");
}

TEST_F(Faults, ADroppedReduction) {
  Compile("parallel.distributed_optimizer=false");
  Drop(backward(), "bucket.0.reduce");
  Expect(
      "op `bucket.0.norm` .* takes the gradient of `layers.0.[a-z_.]*`, which is split over dp but was "
      "reduced over nothing");
}

TEST_F(Faults, ADoubledReduction) {
  Compile("parallel.distributed_optimizer=false");
  const int index = OpNamed(backward(), "bucket.0.reduce");
  InsertOp(backward(), index + 1, backward().ops(index));
  Expect("op `bucket.0.norm` .* split over dp but was reduced over dp_cp and dp_cp");
}

TEST_F(Faults, AReductionBeforeTheLastAccumulation) {
  const int index = OpNamed(backward(), "bucket.0.reduce");
  Op(backward(), "bucket.0.reduce").set_stream(0);
  MoveOp(backward(), index, index - 1);
  Expect(
      "in micro-batch 5, op `bucket.0.reduce` .* takes the gradient of `layers.0.[a-z_.]*` before all 6 "
      "micro-batches are in it");
}

TEST_F(Faults, AReductionThatLeavesOutTheLastMicroBatch) {
  Op(backward(), "bucket.0.reduce").set_when(pb::Op::FIRST_MICRO_BATCH);
  Expect("in micro-batch 0, op `bucket.0.reduce` .* before all 6 micro-batches are in it");
}

TEST_F(Faults, AReductionOverTheWrongAxis) {
  Compile("parallel.distributed_optimizer=false");
  Collective(backward(), "bucket.0.reduce").set_axis(pb::TENSOR);
  Expect("op `bucket.0.reduce` .* over tp, whose members hold different parts of it");
}

// The first and the last rank of the class have equal coordinates on both axes, but the others do not.
TEST_F(Faults, AShardTakenByAnotherAxisOfTheSameSize) {
  first()
      .mutable_tensors(static_cast<int>(Collective(backward(), "bucket.0.reduce").out()))
      ->set_shift_axis(pb::TENSOR);
  Expect("op `bucket.0.reduce` .* has overlapping operands `x` and `out`");
}

TEST_F(Faults, NormGradientsThatStayOnTheirTensorRank) {
  Drop(update(), "sum over tp");
  Expect(
      "op `bucket.1.norm` .* `layers.0.mlp_norm.weight`, which is split over dp and tp but was reduced over "
      "dp_cp$");
}

TEST_F(Faults, NormGradientsSummedWithoutSequenceParallelism) {
  Compile("parallel.sequence=false");
  pb::Op sum = Op(update(), "sum over embedding");
  sum.mutable_collective()->set_axis(pb::TENSOR);
  sum.mutable_collective()->set_x(Op(update(), "bucket.1.norm").sum_squares().x());
  sum.mutable_collective()->set_out(sum.collective().x());
  InsertOp(update(), 0, sum);
  Expect("op `bucket.1.norm` .* split over dp but was reduced over dp_cp and tp");
}

TEST_F(Faults, TiedEmbeddingsThatAreNotSummed) {
  DropFromAll("update", "sum over embedding");
  Expect(
      "op `bucket.2.norm` .* `embedding.weight`, which is split over dp and embedding but was reduced over "
      "dp_cp$");
}

TEST_F(Faults, TiedEmbeddingsWithoutTheirGroup) {
  DropFromAll("update", "sum over embedding");
  Family(pb::EMBEDDING).set_size(1);
  Expect("on rank 0, `embedding.weight` has several copies, but no embedding group joins their stages");
}

TEST_F(Faults, GroupsThatAreWrongOnlyForMiddleRanks) {
  Compile("cluster.gpus_per_node=16");
  Family(pb::DATA).mutable_ranks()->SwapElements(1, 5);
  Expect("a dp group joins ranks with different tp coordinates");
}

TEST_F(Faults, OptimizerReplicasThatHoldDifferentShards) {
  Compile("cluster.gpus_per_node=16 parallel.optimizer_instances=2");
  // Ranks 2 and 6 stay in their instance, and trade their shards with ranks 0 and 4.
  Family(pb::OPTIMIZER_REPLICA).mutable_ranks()->SwapElements(1, 3);
  Expect("op `bucket.0.reduce` .* over optimizer_replica, whose members hold different parts of it");
}

TEST_F(Faults, ADroppedParameterGather) {
  Drop(forward(), "bucket.0.gather");
  Expect(
      "in micro-batch 0, op `layers.0.qkv` .gemm. of block `stage 0 forward` uses the weights of bucket 0 "
      "before they are gathered");
}

TEST_F(Faults, ADroppedParameterGatherInEvaluation) {
  Drop(BlockNamed(first(), "stage 0 evaluation forward"), "bucket.1.gather");
  Expect("of block `stage 0 evaluation forward` uses the weights of bucket 1 before they are gathered");
}

TEST_F(Faults, AnUpdateThatNeverReachesTheWeights) {
  Compile("train.precision=fp16");
  Op(update(), "bucket.1.update").mutable_adam_w()->clear_weights();
  Expect("op `bucket.1.update` .* changes bucket 1, but is neither its gather nor its update");
}

TEST_F(Faults, AnUpdateOfAnotherBucketsState) {
  Compile("parallel.bucket_elements=1");
  // Both norms of the layer have buckets of one size.
  pb::AdamW* previous = nullptr;
  for (pb::Op& op : *update().mutable_ops()) {
    if (!op.has_adam_w() || TensorOf(first(), op.adam_w().master()).cols() != 128) continue;
    if (previous != nullptr) op.mutable_adam_w()->set_exp_avg_sq(previous->exp_avg_sq());
    previous = op.mutable_adam_w();
  }
  Expect("changes bucket [0-9]+, but is neither its gather nor its update");
}

TEST_F(Faults, ASecondTermOfTheLoss) {
  pb::Block& block = BlockNamed(last(), "stage 1 forward and backward");
  const int index = FindOp(block, &pb::Op::has_column_sum);
  InsertOp(block, index + 1, block.ops(index));
  Expect("writes the loss and discards what was summed before");
  block.mutable_ops(index + 1)->set_accumulation(pb::Op::ADD);
  Expect("^$");
}

TEST_F(Faults, ADroppedUpdate) {
  Drop(update(), "bucket.1.update");
  Expect("on rank 0, a step counts bucket 1 in the norm 1 times and updates it 0 times");
}

TEST_F(Faults, GradientsOverwritten) {
  Op(backward(), "d_layers.0.mlp_norm").set_accumulation(pb::Op::OVERWRITE);
  Expect(
      "in micro-batch 1, op `d_layers.0.mlp_norm` .* writes the gradient of `layers.0.mlp_norm.weight` and "
      "discards");
}

TEST_F(Faults, GradientsNeverReset) {
  Op(backward(), "d_layers.0.mlp_norm").set_accumulation(pb::Op::ADD);
  Expect(
      "in micro-batch 0, op `d_layers.0.mlp_norm` .* `layers.0.mlp_norm.weight` on top of the last step's");
}

TEST_F(Faults, AMicroBatchSummedTwice) {
  plan() = TinyPlan("train.global_batch=8");
  StoredCalls& calls = UnfoldTraining(plan(), first());
  InsertCall(calls, 4, calls[4]);
  Expect("on rank 0, block `forward and backward` runs again, or out of turn, for micro-batch 4");
}

TEST_F(Faults, AMicroBatchLeftOut) {
  plan() = TinyPlan("train.global_batch=8");
  DropCall(UnfoldTraining(plan(), first()), 4);
  Expect("on rank 0, block `forward and backward` leaves out micro-batch 4");
}

TEST_F(Faults, ANormOfOneRankOnly) {
  DropFromAll("update", "totals");
  Expect("op `prepare update` .* takes a gradient norm that has not been summed over all ranks");
}

TEST_F(Faults, ReplicatedGradientsCountedTwiceInTheNorm) {
  Op(update(), "bucket.1.norm").mutable_sum_squares()->set_weight(1);
  Expect("op `bucket.1.norm` .* counts the gradient of `layers.0.mlp_norm.weight` 2 times in the norm");
}

TEST_F(Faults, ANormThatStartsAgain) {
  Op(update(), "bucket.1.norm").set_accumulation(pb::Op::OVERWRITE);
  Expect("op `bucket.1.norm` .* writes the gradient norm and discards what was summed before");
}

TEST_F(Faults, AnEvaluationLossOnTopOfTheTrainingLoss) {
  Drop(BlockNamed(first(), "evaluation total"), "no loss");
  Expect(
      "op `totals` .* of block `evaluation total` does not sum this step's value of the loss over all ranks");
}

TEST_F(Faults, OverlappingBuffersOfTheRun) {
  BufferNamed(first(), "bucket.1.mean").set_offset(BufferNamed(first(), "bucket.1.variance").offset());
  Expect("on rank 0, `bucket.1.(mean|variance)` overlaps `bucket.1.(mean|variance)` in the arena");
}

TEST_F(Faults, OverlappingBuffersOfASlot) {
  BufferNamed(first(), "layers.0.activation").set_offset(BufferNamed(first(), "layers.0.rope").offset());
  Expect("of block `stage 0 backward` reads `layers.0.rope`, which .* has been overwritten since");
}

TEST_F(Faults, OverlappingBuffersOfABlock) {
  BufferNamed(last(), "layers.1.activation").set_offset(BufferNamed(last(), "layers.1.rope").offset());
  Expect("on rank 4, .* reads `layers.1.rope`, which .* has been overwritten since");
}

TEST_F(Faults, AnOutputOverItsOwnInput) {
  BufferNamed(first(), "layers.0.activation").set_offset(BufferNamed(first(), "layers.0.mlp_in").offset());
  Expect("op `layers.0.mlp_in` .* has overlapping operands `projected` and `out`");
}

TEST_F(Faults, ABlockBufferAmongTheSlots) {
  BufferNamed(first(), "layers.0.mlp_out")
      .set_offset(BufferNamed(first(), "layers.0.rope").offset() + first().slot_bytes());
  Expect("on rank 0, `the slots` overlaps `the blocks' shared space` in the arena");
}

TEST_F(Faults, SlotsThatOverlap) {
  first().set_slot_bytes(first().slot_bytes() - kBufferAlignment);
  Expect("on rank 0, a slot's buffers overlap the next slot");
}

TEST_F(Faults, AnActivationThatAllMicroBatchesShare) {
  pb::Buffer& saved = BufferNamed(first(), "layers.0.activation");
  saved.set_lifetime(pb::Buffer::RUN);
  saved.set_offset(first().arena_bytes());
  first().set_arena_bytes(first().arena_bytes() + saved.bytes());
  Expect("on rank 0, `layers.0.activation` belongs to one micro-batch, but all of them share it");
}

TEST_F(Faults, ASlotReusedTooEarly) {
  for (pb::Call& call : UnfoldTraining(plan(), first())) {
    if (call.micro_batch() == 3) call.set_slot(0);
  }
  Expect(
      "on rank 0, op .* of block `stage 0 (backward|send output)` reads `.*`, which was never written for "
      "this micro-batch");
}

TEST_F(Faults, AReadOfNothing) {
  Compile("model.activation=gelu");
  Drop(forward(), "layers.0.activation");
  Expect(
      "op `layers.0.mlp_out` .gemm. of block `stage 0 forward` reads `layers.0.activation`, which was never "
      "written");
}

TEST_F(Faults, OptimizerStateThatIsNeverSetUp) {
  pb::Block& setup = BlockNamed(first(), "set-up");
  DropOp(setup, setup.ops_size() - 1);
  Expect("op `bucket.2.update` .* reads `bucket.2.variance`, which was never written");
}

}  // namespace
}  // namespace mplan
