#include "runtime/kernels/attention/cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>

#include "runtime/kernels/elementwise/cases.h"
#include "runtime/selftest/kernels/table.h"
#include "schema/attention_kernels.h"

namespace mplan {
namespace {

// q, k and v, or their gradients. `make` gives a tensor of a shape.
std::array<TensorId, 3> LayOut(Case& c, const AttentionCase& size, int64_t gap, const auto& make) {
  const Shape q{size.batch * size.queries, size.heads * size.qk_size};
  const Shape k{size.batch * size.keys, size.kv_heads * size.qk_size};
  const Shape v{k.rows, size.kv_heads * size.v_size};
  if (size.apart) {
    const auto within = [&](Shape shape, int64_t spare) {
      return c.Columns(make(Shape{shape.rows, shape.cols + spare}), spare, shape.cols);
    };
    return {within(q, gap), within(k, 2 * gap), within(v, 3 * gap)};
  }
  if (size.keys > size.queries) {
    const TensorId kv = make(Shape{k.rows, k.cols + v.cols});
    return {make(q), c.Columns(kv, 0, k.cols), c.Columns(kv, k.cols, v.cols)};
  }
  const TensorId qkv = make(Shape{q.rows, q.cols + k.cols + v.cols});
  return {c.Columns(qkv, 0, q.cols), c.Columns(qkv, q.cols, k.cols), c.Columns(qkv, q.cols + k.cols, v.cols)};
}

// Documents are drawn for whole sequences, of which a context rank has two pieces.
TensorId DocumentPositions(Case& c, const AttentionCase& size) {
  const TensorId positions = c.Poisoned(pb::I32, {size.batch * size.queries, 1});
  const int64_t members = size.keys / size.queries;
  const int64_t member = c.rank().Coordinate(pb::CONTEXT);
  for (int64_t token = 0, row = 0, position = 0; token < size.batch * size.keys; ++token, ++position) {
    if (token % size.keys == 0 || c.random()() % size.document_length == 0) position = 0;
    const int64_t piece = token % size.keys * 2 * members / size.keys;
    if (std::min(piece, 2 * members - 1 - piece) == member)
      c.Set(positions, row++, 0, static_cast<double>(position));
  }
  return positions;
}

// What the compiler gives such an op.
TensorId PlannedWorkspace(Case& c, const AttentionCase& size, const pb::AttentionShape& shape,
                          bool backward) {
  return c.Workspace(
      AttentionWorkspaceBytes(c.plan, {shape, size.queries, size.keys, size.document_length > 0}, backward));
}

// With one-hot values, `out` is the matrix of weights. With a one-hot d_out, the values' gradient is its
// transpose, as the backward pass saw it.
Case WithOneHotValues(Case c) {
  const pb::AttentionBackward& op = c.ops()[1].attention_backward();
  const int64_t length = op.shape().qk_size();
  const int64_t cols = op.shape().heads() * length;
  for (int64_t cell = 0; cell < length * cols; ++cell) {
    const double value = cell / cols == cell % length ? 1 : 0;
    c.Set(op.v(), cell / cols, cell % cols, value);
    c.Set(op.d_out(), cell / cols, cell % cols, value);
  }
  return c;
}

Case WithoutDropout(Case c) {
  auto& ops = *c.program().mutable_blocks(0)->mutable_ops();
  ops.RemoveLast();
  ops[0].mutable_attention()->mutable_shape()->clear_dropout();
  ops[0].mutable_attention()->clear_global_positions();
  return c;
}

}  // namespace

pb::Attention& AddAttention(Case& c, const AttentionCase& size) {
  c.plan.mutable_training()->set_seq_length(size.keys);
  pb::Attention& op = *c.AddOp().mutable_attention();
  const auto [q, k, v] = LayOut(c, size, 8, [&c](Shape shape) { return c.Normal(shape); });
  const Shape out{size.batch * size.queries, size.heads * size.v_size};
  op.set_q(q);
  op.set_k(k);
  op.set_v(v);
  if (size.dropout > 0) op.set_global_positions(c.Ids(pb::I64, out.rows, kGlobalPositionBound));
  if (size.document_length > 0) op.set_document_positions(DocumentPositions(c, size));
  op.set_out(c.Poisoned(out));
  op.set_stats(c.Poisoned(pb::F32, {size.batch * size.heads, size.queries}));
  pb::AttentionShape& shape = *op.mutable_shape();
  shape.set_batch(size.batch);
  shape.set_heads(size.heads);
  shape.set_kv_heads(size.kv_heads);
  shape.set_qk_size(size.qk_size);
  shape.set_v_size(size.v_size);
  shape.set_scale(size.scale);
  shape.set_window(size.window);
  shape.set_fp8(size.fp8);
  shape.set_context_axis(pb::CONTEXT);
  shape.add_head_axes(pb::TENSOR);
  if (size.dropout > 0) SetDropout(*shape.mutable_dropout(), size.dropout);
  if (size.sinks) {
    shape.set_sink_axis(pb::TENSOR);
    op.set_sinks(c.Normal(c.dtype, {1, size.heads * c.rank().GroupSize(pb::TENSOR)}, 2));
  }
  if (size.score_limit > 0) {
    op.set_score_limit(size.score_limit);
    op.set_largest_scores(c.Normal(pb::F32, {1, size.heads * c.rank().GroupSize(pb::TENSOR)}, 1, 0.1F));
    c.Set(op.largest_scores(), 0, 0, 2 * size.score_limit);
  }
  op.set_workspace(PlannedWorkspace(c, size, shape, /*backward=*/false));
  return op;
}

pb::AttentionBackward& AddAttentionBackward(Case& c, const AttentionCase& size,
                                            const pb::Attention& forward) {
  pb::AttentionBackward& op = *c.AddOp().mutable_attention_backward();
  const auto [d_q, d_k, d_v] = LayOut(c, size, 32, [&c](Shape shape) { return c.Poisoned(shape); });
  op.set_q(forward.q());
  op.set_k(forward.k());
  op.set_v(forward.v());
  op.set_global_positions(forward.global_positions());
  op.set_document_positions(forward.document_positions());
  op.set_out(forward.out());
  op.set_stats(forward.stats());
  op.set_d_out(c.Normal(c.ShapeOf(forward.out())));
  op.set_d_q(d_q);
  op.set_d_k(d_k);
  op.set_d_v(d_v);
  op.set_sinks(forward.sinks());
  if (size.sinks) op.set_d_sinks(c.Total(pb::F32, c.ShapeOf(forward.sinks())));
  op.set_workspace(PlannedWorkspace(c, size, forward.shape(), /*backward=*/true));
  *op.mutable_shape() = forward.shape();
  return op;
}

pb::AttentionBackward& AddBothAttentions(Case& c, const AttentionCase& size) {
  return AddAttentionBackward(c, size, AddAttention(c, size));
}

void AddSharedKeys(Case& c, int64_t own_size, int64_t shared_size) {
  const Shape own{72, 3 * own_size};
  const Shape shared{72, shared_size};
  const Shape keys{72, 3 * (own_size + shared_size)};
  pb::ShareKey& forward = *c.AddOp().mutable_share_key();
  forward.set_x(c.Normal(own));
  forward.set_shared(c.Normal(shared));
  forward.set_out(c.Poisoned(keys));
  forward.set_own_size(own_size);
  pb::ShareKeyBackward& backward = *c.AddOp().mutable_share_key_backward();
  backward.set_d_out(c.Normal(keys));
  backward.set_d_x(c.Poisoned(own));
  backward.set_d_shared(c.Poisoned(shared));
  backward.set_own_size(own_size);
}

bool TakesCudnn(const Case& c) {
  const pb::Attention& op = c.ops()[0].attention();
  const int64_t batch = op.shape().batch();
  return TakesCudnn(c.plan, {op.shape(), c.ShapeOf(op.q()).rows / batch, c.ShapeOf(op.k()).rows / batch,
                             op.document_positions() != kNoTensor});
}

// The kernels round the softmax and its gradient to 16 bits on their way to the next GEMM. In FP8, the
// softmax and the result keep four bits fewer, and the scores are summed in about 14.
std::string AttentionFaults(Device& gpu, const Case& c) {
  const pb::Attention& forward = c.ops()[0].attention();
  const bool in_pieces = c.tensor(forward.k()).rows() > c.tensor(forward.q()).rows();
  return Faults(gpu, c,
                {.slack = forward.shape().fp8() ? 16.0 : 3.0,
                 .repeats = !TakesCudnn(c),
                 .uncompared = {in_pieces && TakesCudnn(c) ? forward.stats() : kNoTensor},
                 .rounded_sums = {c.ops()[1].attention_backward().d_sinks()}});
}

std::string DropoutFaults(Device& gpu, const Case& c) {
  // Each weight has been rounded to bf16 a few times, by up to 0.4%.
  constexpr double kTolerance = 0.02;
  const Case dropping = WithOneHotValues(c);
  const Case keeping = WithoutDropout(dropping);
  const pb::AttentionBackward& op = c.ops()[1].attention_backward();
  BoundCase bound(gpu, dropping);
  if (std::string fault = FallbackOf(bound); !fault.empty()) return fault;
  const Image result = bound.Run(/*as_graph=*/true);
  const std::vector<float> out = c.Values(result, op.out());
  const std::vector<float> d_v = c.Values(result, op.d_v());
  const std::vector<float> whole = c.Values(BoundCase(gpu, keeping).RunReference(), op.out());

  const double probability = op.shape().dropout().probability();
  const int64_t length = op.shape().qk_size();
  const int64_t cols = op.shape().heads() * length;
  const int64_t window = op.shape().window();
  double weights = 0;
  double dropped = 0;
  for (int64_t cell = 0; cell < length * cols; ++cell) {
    const int64_t query = cell / cols;
    const int64_t key = cell % length;
    if (key > query || (window > 0 && query - key >= window)) continue;
    const float backward = d_v[key * cols + cell % cols - key + query];
    const double expected = out[cell] == 0 ? 0 : whole[cell] / (1 - probability);
    if (!IsNear(out[cell], expected, kTolerance) || !IsNear(backward, expected, kTolerance)) {
      return fmt::format("A weight of {} is {} in the forward pass and {} in the backward. ", expected,
                         out[cell], backward);
    }
    ++weights;
    dropped += out[cell] == 0 ? 1 : 0;
  }
  const double deviation = std::sqrt(weights * probability * (1 - probability));
  if (std::abs(dropped - weights * probability) <= 5 * deviation) return "";
  return fmt::format("It drops {:.3f} of the weights, not {}. ", dropped / weights, probability);
}

namespace {

// Under context parallelism it is the second member.
auto Building(const AttentionCase& size, bool for_ampere = false) {
  return [size, for_ampere](Case& c) {
    if (for_ampere) UseAmpereKernels(c);
    if (size.keys > size.queries) c.Join(pb::CONTEXT, 1, static_cast<int>(size.keys / size.queries));
    AddBothAttentions(c, size);
  };
}

// Flash attention has a kernel for each of these head sizes, type and kind of tensor core.
Checks FlashChecks() {
  constexpr auto kPacked = [](int64_t qk_size, int64_t v_size) {
    return AttentionCase{.batch = 2,
                         .heads = 4,
                         .kv_heads = 2,
                         .qk_size = qk_size,
                         .queries = 328,
                         .keys = 328,
                         .v_size = v_size,
                         .document_length = 150};
  };
  AttentionCase everything = kPacked(64, 64);
  everything.keys *= 3;
  everything.window = 100;
  everything.dropout = 0.25;
  everything.sinks = true;
  everything.score_limit = 3;
  struct Row {
    std::string_view for_ampere, for_hopper;
    AttentionCase size;
  };
  Checks checks;
  for (const Row& row :
       {Row{"Ampere's flash attention of a context rank", "Hopper's flash attention of a context rank",
            everything},
        Row{"Ampere's flash attention", "Hopper's flash attention", kPacked(128, 128)},
        Row{"Ampere's flash attention for MLA", "Hopper's flash attention for MLA", kPacked(192, 128)},
        Row{"Ampere's flash attention with wide heads", "Hopper's flash attention with wide heads",
            kPacked(256, 256)}}) {
    checks.push_back({row.for_ampere, kHalves, Building(row.size, /*for_ampere=*/true), AttentionFaults});
    checks.push_back(
        {row.for_hopper, kHalves, Building(row.size), AttentionFaults, KernelCheck::Needs::kHopper});
  }
  return checks;
}

}  // namespace

Checks AttentionChecks() {
  Checks checks = {
      {"attention", kHalves, Building({2, 4, 2, 128, 384, 384}), AttentionFaults},
      {"attention with narrower values",
       {pb::BF16},
       Building({.batch = 2,
                 .heads = 4,
                 .kv_heads = 2,
                 .qk_size = 128,
                 .queries = 256,
                 .keys = 256,
                 .v_size = 64,
                 .scale = 0.05,
                 .apart = true}),
       AttentionFaults},
      {"attention of a context rank", {pb::BF16}, Building({2, 4, 2, 64, 128, 256}), AttentionFaults},
      {"sliding-window attention", kHalves,
       Building({.batch = 2,
                 .heads = 4,
                 .kv_heads = 2,
                 .qk_size = 128,
                 .queries = 384,
                 .keys = 384,
                 .window = 100}),
       AttentionFaults},
      {"sliding-window attention of a context rank",
       {pb::BF16},
       Building({.batch = 2,
                 .heads = 4,
                 .kv_heads = 2,
                 .qk_size = 64,
                 .queries = 256,
                 .keys = 768,
                 .window = 100}),
       AttentionFaults},
      {"attention with dropout",
       {pb::BF16},
       Building({.batch = 1,
                 .heads = 4,
                 .kv_heads = 4,
                 .qk_size = 128,
                 .queries = 128,
                 .keys = 128,
                 .dropout = 0.25}),
       DropoutFaults},
      {"attention with sinks", kHalves,
       Building(
           {.batch = 2, .heads = 4, .kv_heads = 2, .qk_size = 64, .queries = 96, .keys = 192, .sinks = true}),
       AttentionFaults},
      {"the largest scores, for QK-clip", kHalves,
       Building({.batch = 2,
                 .heads = 8,
                 .kv_heads = 2,
                 .qk_size = 64,
                 .queries = 192,
                 .keys = 384,
                 .scale = 2,
                 .score_limit = 70}),
       AttentionFaults},
      {"FP8 attention",
       {pb::BF16},
       Building(
           {.batch = 2, .heads = 4, .kv_heads = 2, .qk_size = 128, .queries = 384, .keys = 384, .fp8 = true}),
       AttentionFaults,
       KernelCheck::Needs::kHopperOrLater},
      {"MLA's shared key", kAllTypes, [](Case& c) { AddSharedKeys(c, 16, 8); }},
  };
  std::ranges::copy(FlashChecks(), std::back_inserter(checks));
  return checks;
}

}  // namespace mplan
