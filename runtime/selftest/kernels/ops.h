// Each of these adds an op, with random inputs and poisoned outputs, to a case.
#pragma once

#include "runtime/selftest/kernels/case.h"
#include "schema/workspace.h"

namespace mplan {

struct Options {
  bool in_place = false;
  bool addend = false;  // Or a residual.
  bool bias = false;
  float dropout = 0;
  bool centred = false;  // With a shift.
};

pb::Embed& AddEmbed(Case& c, Shape out, int64_t table_rows, Options options = {});
pb::EmbedBackward& AddEmbedBackward(Case& c, Shape d_out, int64_t table_rows);

struct GemmSize {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t depth = 0;
  bool transpose_a = false;
  bool transpose_b = false;
};
// If the case starts with a Gemm, the later ones share its workspace.
pb::Gemm& AddGemm(Case& c, GemmSize size, pb::DType out_type, Options options = {});

// `size.cols` are those of the activation's result.
pb::SwigluGemm& AddSwigluGemm(Case& c, GemmSize size);
pb::SwigluGemmBackward& AddSwigluGemmBackward(Case& c, GemmSize size, Options options);
pb::Add& AddAdd(Case& c, Shape shape, Options options);
pb::Norm& AddNorm(Case& c, Shape shape, Options options);
pb::NormBackward& AddNormBackward(Case& c, Shape shape, Options options);
pb::Rope& AddRope(Case& c, Shape shape, int heads, int head_size, Options options);

// With more keys than queries, the case must have joined the context axis.
pb::Attention& AddAttention(Case& c, AttentionSize size, float dropout = 0);
pb::AttentionBackward& AddAttentionBackward(Case& c, AttentionSize size, const pb::Attention& forward);

// The shape is that of the activation's output.
pb::Activation& AddActivation(Case& c, Shape shape, pb::Nonlinearity function);
pb::ActivationBackward& AddActivationBackward(Case& c, Shape shape, pb::Nonlinearity function,
                                              Options options);

pb::LogitStats& AddLogitStats(Case& c, Shape logits, int vocab);
pb::CrossEntropy& AddCrossEntropy(Case& c, Shape logits, int vocab, Options options);

pb::ColumnSum& AddColumnSum(Case& c, Shape shape);
pb::SumSquares& AddSumSquares(Case& c, int64_t count);
pb::AdamW& AddAdamW(Case& c, int64_t count, bool skipped = false);

struct HeadsSize {
  int64_t rows = 0;
  int queries = 0;
  int keys = 0;
  int size = 0;

  // As many value heads as key heads pass through.
  Shape shape() const { return {rows, int64_t{queries + 2 * keys} * size}; }
};

// The forward pass and the backward.
void AddHeadNorms(Case& c, HeadsSize heads, Options options);

pb::TopLogits& AddTopLogits(Case& c, Shape logits, int64_t count, int64_t vocab);

// Both passes, over documents of that mean length.
void AddAttentionInDocuments(Case& c, AttentionSize size, uint64_t mean_length);

}  // namespace mplan
