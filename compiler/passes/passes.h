// The passes, in folders by their job. compile.cc runs them in order.
#pragma once

#include "compiler/ir/module.h"
#include "compiler/optim/optimizer.h"

namespace mplan {

// Lays the ranks out on Megatron-LM's grid, and lists the process groups.
void PlaceRanks(Module& module);

// Rewrites the model as one tensor and context rank runs it, with the collectives that this needs.
void Shard(Module& module);

// Cuts the model between layers into the pipeline's stages.
void CutStages(Module& module);

// Appends the backward pass to each stage's training code.
void Differentiate(Module& module);

// Removes the gradients of frozen weights, and all that only they need.
void DropFrozenGradients(Module& module);

// Runs the output layer, the loss and their gradients for some of the tokens at a time.
void ChunkLosses(Module& module);

// Each makes those ops views where it can, and copies elsewhere.
void LowerSplits(Module& module);
void LowerConcats(Module& module);

inline bool KeepsFp8Weights(const Spec& spec) {
  return spec.train.precision == Precision::kFp8 && spec.train.keep_fp8_weights && !spec.parallel.fsdp;
}

// Has the experts' GEMMs fetch their rows from the tokens, in the place of a pass that sorts them.
void GatherInGemms(Module& module);

// With FP8, gives the layers' GEMMs FP8 operands, and adds the casts that make them.
void QuantizeLinears(Module& module);

// Makes the backward pass compute again what the policy does not keep.
void RecomputeActivations(Module& module);

// Folds biases, dropout, residuals and RoPE into the ops beside them.
void Fuse(Module& module);

// Folds FP8 casts and transpositions into the kernels that make their inputs.
void FuseCasts(Module& module);

// For a zero-bubble schedule, moves weight gradients into a phase of their own.
void DeferWeightGradients(Module& module);

// Has tensor- and context-parallel transfers run beside GEMMs.
void OverlapTransfers(Module& module);

// Folds SwiGLU and its gradient into the GEMMs that make their inputs.
void FuseActivations(Module& module);

// Has the experts' all-gathers and reduce-scatters run beside what does not need them.
void OverlapExchanges(Module& module);

// Adds the ops that copy or sum what the capture's hooks record, and hand it to the host.
void AddTaps(Module& module);

// Moves what the layers keep for the backward pass to the host, and brings it back in time.
void OffloadActivations(Module& module);

// Packs the weights into buckets, and adds their set-up, reduction, update and gathering.
void AddOptimizer(Module& module, const std::vector<ParameterGroup>& groups);

// Makes each pipeline rank's program: its blocks, its transfers, and the order of their calls.
void SchedulePipeline(Module& module);

// Orders every op after those on other streams whose tensors it touches.
void InsertWaits(Module& module);

// Says in which order the ops of a forward and a backward pass take turns, where their calls are woven.
void WeavePasses(Module& module);

// Gives each program its own tensors, and each buffer its place in the arena.
void AssignMemory(Module& module);

}  // namespace mplan
