// The differentiable ops. Each has a builder, which is its shape rule, and beside it a gradient
// rule. What they compute and touch is declared in schema/ops.proto.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "compiler/ops/gradients.h"

namespace mplan {

// ---- tokens.cc ----

struct Samples {
  TensorId samples = kNoTensor;
  TensorId ids = kNoTensor;
};
Samples FetchBatch(Builder& b, int64_t micro_batch, int64_t seq_length);

struct Batch {
  TensorId tokens = kNoTensor;
  TensorId labels = kNoTensor;
  TensorId positions = kNoTensor;
  TensorId token_ids = kNoTensor;
};
Batch SplitBatch(Builder& b, Samples samples, pb::Axis context_axis = pb::AXIS_NONE);

struct Documents {
  TensorId positions = kNoTensor;
  TensorId ends = kNoTensor;
};
Documents FindDocuments(Builder& b, TensorId samples, int64_t end_token,
                        pb::Axis context_axis = pb::AXIS_NONE);

// The lookup gives the row `pad_token` no gradient. -1: none.
TensorId Embed(Builder& b, TensorId ids, TensorId table, int64_t pad_token = -1,
               pb::Axis vocab_axis = pb::AXIS_NONE);
void Differentiate(const pb::Embed& op, Gradients& gradients);

// Each token's loss. The backward pass starts here.
TensorId CrossEntropy(Builder& b, TensorId logits, TensorId labels, TensorId ignored, int64_t vocab,
                      pb::Axis vocab_axis = pb::AXIS_NONE);
void Differentiate(const pb::CrossEntropy& op, Gradients& gradients);

// ---- linear.cc ----

// x times the transpose of a weight of [outputs, inputs].
TensorId Linear(Builder& b, TensorId x, TensorId weight, pb::DType result);
void Differentiate(const pb::Gemm& op, Gradients& gradients);

// ---- elementwise.cc ----

TensorId Add(Builder& b, TensorId x, TensorId residual);
TensorId AddBias(Builder& b, TensorId x, TensorId bias);
TensorId Dropout(Builder& b, TensorId x, TensorId token_ids, const pb::Dropout& dropout);
void Differentiate(const pb::Add& op, Gradients& gradients);
void SumBiasGradient(Gradients& gradients, TensorId bias, TensorId d_out);

TensorId Activation(Builder& b, TensorId x, pb::Nonlinearity function, TensorId used_rows = kNoTensor);
void Differentiate(const pb::Activation& op, Gradients& gradients);

// LayerNorm if `centred`, otherwise RMSNorm. The shift may be absent.
TensorId Norm(Builder& b, TensorId x, TensorId gain, TensorId shift, bool centred, float epsilon);
void Differentiate(const pb::Norm& op, Gradients& gradients);

// Adds up x's rows into `out`, and returns the op so that the caller can set its accumulation.
pb::Op& ColumnSum(Builder& b, TensorId x, TensorId out, float weight = 1);

// ---- attention.cc ----

TensorId RopeTable(Builder& b, int64_t positions, std::span<const float> frequencies);
// `head_size` is 0 if whole heads are rotated.
TensorId Rope(Builder& b, TensorId x, TensorId positions, TensorId table, int64_t heads, int64_t head_size,
              bool inverse = false);
void Differentiate(const pb::Rope& op, Gradients& gradients);

// `kv` is absent when `qkv` holds the keys and values too.
TensorId Attention(Builder& b, TensorId qkv, TensorId kv, TensorId token_ids, const pb::AttentionShape& shape,
                   TensorId document_positions = kNoTensor);
void Differentiate(const pb::Attention& op, Gradients& gradients);

// ---- movement.cc ----

// A contiguous copy of a view.
TensorId Copy(Builder& b, TensorId view);

// A tensor of `rows` whose tile at (row, column) is the tile of x that `source` numbers.
struct Tile {
  int64_t rows = 0;
  int64_t cols = 0;
};
TensorId Rearrange(Builder& b, TensorId x, int64_t rows, Tile tile,
                   const std::function<int64_t(int64_t, int64_t)>& source);
void Differentiate(const pb::Copy& op, Gradients& gradients);

// Members' parts are runs of rows. In a group of one, this is x itself.
TensorId Communicate(Builder& b, pb::Collective::Kind kind, pb::Axis axis, TensorId x);
void Differentiate(const pb::Collective& op, Gradients& gradients);

pb::Op MakeCollective(std::string name, pb::Collective::Kind kind, pb::Axis axis, TensorId x, TensorId out);

}  // namespace mplan
