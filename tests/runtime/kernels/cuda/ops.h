// Each of these adds an op, with random inputs and poisoned outputs, to a case.
#pragma once

#include "schema/workspace.h"
#include "tests/runtime/kernels/cuda/case.h"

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

}  // namespace mplan
