#include "runtime/kernels/cuda/attention.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "runtime/kernels/cuda/check.h"
#include "runtime/kernels/cuda/documents.h"
#include "runtime/kernels/cuda/operands.h"
#include "schema/units.h"

namespace mplan::gpu {
namespace {

constexpr int64_t kHalfBytes = 2;
// The workspace holds the dropout seed, the early piece's key gradients or the documents' mask, then
// cuDNN's own.
constexpr int64_t kSeedBytes = kBufferAlignment;

// The operands of either direction.
struct Operands {
  template <typename Op>
  Operands(const Op& op, const Binding& binding)
      : qkv(binding[op.qkv()]),
        kv(binding[op.kv()]),
        out(binding[op.out()]),
        stats(binding[op.stats()]),
        document_positions(binding[op.document_positions()]),
        workspace(ToWorkspace(binding[op.workspace()])) {
    if constexpr (std::is_same_v<Op, pb::AttentionBackward>) {
      d_out = binding[op.d_out()];
      d_qkv = binding[op.d_qkv()];
      d_kv = binding[op.d_kv()];
    }
  }

  bool Aligned() const {
    return std::ranges::all_of(std::array{qkv, kv, out, stats, d_out, d_qkv, d_kv},
                               [](const View& view) { return IsAligned(view.data); });
  }

  View qkv, kv, out, stats, document_positions, d_out, d_qkv, d_kv;
  std::span<std::byte> workspace;
};

// What all like ops of a program have in common.
struct Family {
  std::optional<int64_t> forward_workspace;  // The smallest, if there is such an op.
  std::optional<int64_t> backward_workspace;
  bool aligned = true;

  void Add(const Operands& member) {
    std::optional<int64_t>& least = member.d_out ? backward_workspace : forward_workspace;
    least = std::min(least.value_or(INT64_MAX), std::ssize(member.workspace));
    aligned = aligned && member.Aligned();
  }
};

Family FamilyOf(const pb::AttentionShape& shape, const Operands& operands, const Binding& binding) {
  Family family;
  family.Add(operands);
  const auto consider = [&](const auto& other) {
    const pb::AttentionShape& theirs = other.shape();
    if (theirs.batch() == shape.batch() && theirs.heads() == shape.heads() &&
        theirs.kv_heads() == shape.kv_heads() && theirs.head_size() == shape.head_size()) {
      family.Add(Operands(other, binding));
    }
  };
  for (const pb::Block& block : binding.rank.program().blocks()) {
    for (const pb::Op& op : block.ops()) {
      if (op.has_attention()) consider(op.attention());
      if (op.has_attention_backward()) consider(op.attention_backward());
    }
  }
  return family;
}

// A run of each sequence's queries, and the prefix of the keys that it sees.
struct Piece {
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  bool early = false;  // The first of two. Its key gradients wait in the workspace for the second's.
};

// How one op is cut into calls of cuDNN.
class Layout {
 public:
  Layout(const pb::AttentionShape& shape, const Operands& operands, const Rank& rank)
      : shape_(shape), operands_(operands), deterministic_(rank.plan().training().deterministic()) {
    const int64_t queries = operands.qkv.rows / shape.batch();
    const int64_t members = rank.GroupSize(shape.context_axis());
    const int64_t member = rank.Coordinate(shape.context_axis());
    if (members == 1) {
      pieces_ = {{.queries = queries, .keys = queries}};
    } else {
      const int64_t half = queries / 2;
      pieces_ = {{.queries = half, .keys = (member + 1) * half, .early = true},
                 {.first_query = half, .queries = half, .keys = (2 * members - member) * half}};
    }
  }

  const std::vector<Piece>& pieces() const { return pieces_; }

  SdpaProblem Problem(const Piece& piece, bool backward, int64_t workspace_bytes) const {
    const TokenStrides kv = Strides(operands_.kv ? operands_.kv : operands_.qkv);
    return {.backward = backward,
            .deterministic = backward && deterministic_,
            .type = ToType(operands_.qkv.dtype),
            .batch = shape_.batch(),
            .heads = shape_.heads(),
            .kv_heads = shape_.kv_heads(),
            .head_size = shape_.head_size(),
            .queries = piece.queries,
            .keys = piece.keys,
            .q = Strides(operands_.qkv),
            .out = Strides(operands_.out),
            .kv = kv,
            .d_kv = piece.early ? TokenStrides{piece.keys * kv.token, kv.token} : kv,
            .dropout = shape_.dropout().probability(),
            .biased = static_cast<bool>(operands_.document_positions),
            .max_workspace_bytes = workspace_bytes - OwnWorkspaceBytes(backward)};
  }

  SdpaPointers Pointers(const Piece& piece) const {
    const auto rows = [&piece](const View& view) { return At(view, piece.first_query * view.cols); };
    const int64_t query_cols = int64_t{shape_.heads()} * shape_.head_size();
    const int64_t key_cols = int64_t{shape_.kv_heads()} * shape_.head_size();
    const int64_t first_key = operands_.kv ? 0 : query_cols;
    const View& kv = operands_.kv ? operands_.kv : operands_.qkv;
    View d_kv = operands_.kv ? operands_.d_kv : operands_.d_qkv;
    if (d_kv && piece.early) d_kv.data = AfterSeed();
    const bool backward = static_cast<bool>(operands_.d_out);
    return {.q = rows(operands_.qkv),
            .k = At(kv, first_key),
            .v = At(kv, first_key + key_cols),
            .out = rows(operands_.out),
            .stats = operands_.stats.As<float>() + piece.first_query * shape_.batch() * shape_.heads(),
            .d_out = rows(operands_.d_out),
            .d_q = rows(operands_.d_qkv),
            .d_k = At(d_kv, first_key),
            .d_v = At(d_kv, first_key + key_cols),
            .bias = Mask().data,
            .seed_and_offset = shape_.dropout().probability() > 0
                                   ? reinterpret_cast<uint64_t*>(operands_.workspace.data())
                                   : nullptr,
            .workspace = operands_.workspace.data() + OwnWorkspaceBytes(backward)};
  }

  Matrix Mask() const {
    if (!operands_.document_positions) return {};
    return {AfterSeed(), ToType(operands_.qkv.dtype), operands_.qkv.rows, pieces_.front().keys};
  }

  std::optional<MergeKeyGradientsArgs> Merge() const {
    if (!operands_.d_kv || pieces_.size() == 1) return std::nullopt;
    const Matrix d_kv = ToMatrix(operands_.d_kv);
    return {{.d_kv = d_kv,
             .early = {AfterSeed(), d_kv.type, shape_.batch() * pieces_.front().keys, d_kv.cols},
             .batch = shape_.batch(),
             .written = pieces_.back().keys}};
  }

 private:
  static void* At(const View& view, int64_t element) {
    return view ? view.data + element * kHalfBytes : nullptr;
  }
  TokenStrides Strides(const View& view) const { return {view.elements() / shape_.batch(), view.cols}; }
  std::byte* AfterSeed() const { return operands_.workspace.data() + kSeedBytes; }

  int64_t OwnWorkspaceBytes(bool backward) const {
    const int64_t early_rows = backward && pieces_.front().early ? shape_.batch() * pieces_.front().keys : 0;
    const int64_t elements =
        early_rows * operands_.kv.cols + operands_.document_positions.rows * pieces_.front().keys;
    return kSeedBytes + RoundUp(elements * kHalfBytes, kBufferAlignment);
  }

  const pb::AttentionShape& shape_;
  const Operands& operands_;
  bool deterministic_;
  std::vector<Piece> pieces_;
};

void RequireFit(const pb::AttentionShape& shape, const Operands& operands, const Family& family,
                const Layout& layout) {
  if (operands.qkv.dtype == pb::F32) throw NoFastKernel("cuDNN has no fp32 attention");
  if (shape.head_size() % 8 != 0) {
    throw NoFastKernel("cuDNN's attention needs a head size that is a multiple of 8, not {}",
                       shape.head_size());
  }
  if (layout.pieces().size() > 1 && shape.dropout().probability() > 0) {
    throw NoFastKernel("cuDNN's attention has no dropout under context parallelism");
  }
  if (operands.document_positions && (layout.pieces().size() > 1 || layout.pieces().front().keys % 8 != 0))
    throw NoFastKernel("cuDNN's attention within documents needs whole sequences of a multiple of 8 tokens");
  const int64_t second_stats = layout.pieces().back().first_query * shape.batch() * shape.heads();
  if (!family.aligned || second_stats % 4 != 0)
    throw NoFastKernel("cuDNN's attention needs operands aligned to {} bytes", kOperandAlignment);
}

int64_t HeadRun(const pb::AttentionShape& shape, const Rank& rank) {
  int64_t run = 0;
  for (int i = 0; i < shape.head_axes_size(); ++i)
    run = run * rank.GroupSize(shape.head_axes(i)) + rank.Coordinate(shape.head_axes(i));
  return run;
}

}  // namespace

Attentions::Compiled& Attentions::Compile(const SdpaProblem& problem) {
  if (problem.max_workspace_bytes < 0) throw NoFastKernel("the plan leaves cuDNN's attention no workspace");
  if (!cudnn_) cudnn_ = OpenCudnn();
  Compiled& compiled = compiled_[problem];
  if (!compiled.sdpa) compiled.sdpa = std::make_shared<Sdpa>(cudnn_, problem);
  if (!compiled.sdpa->refusal().empty()) throw NoFastKernel("{}", compiled.sdpa->refusal());
  return compiled;
}

template <typename Op>
Kernel Attentions::BindEither(const Op& op, const Binding& binding) {
  const Operands operands(op, binding);
  const Layout layout(op.shape(), operands, binding.rank);
  const Family family = FamilyOf(op.shape(), operands, binding);
  RequireFit(op.shape(), operands, family, layout);

  std::vector<std::pair<std::shared_ptr<const Sdpa>, SdpaPointers>> calls;
  bool loaded = true;
  for (const Piece& piece : layout.pieces()) {
    for (const bool backward : {false, true}) {
      const std::optional<int64_t> workspace =
          backward ? family.backward_workspace : family.forward_workspace;
      if (!workspace) continue;
      Compiled& compiled = Compile(layout.Problem(piece, backward, *workspace));
      if (backward != std::is_same_v<Op, pb::AttentionBackward>) continue;
      calls.emplace_back(compiled.sdpa, layout.Pointers(piece));
      loaded = std::exchange(compiled.loaded, true) && loaded;
    }
  }
  const AttentionSeedArgs seed{.token_ids = binding[op.token_ids()].template As<int64_t>(),
                               .key = op.shape().dropout().key(),
                               .head_run = HeadRun(op.shape(), binding.rank),
                               .out = calls.front().second.seed_and_offset};
  const DocumentMaskArgs mask{.positions = operands.document_positions.As<int32_t>(), .out = layout.Mask()};
  Kernel kernel{.launch = [seed, mask, calls, merge = layout.Merge()](Stream stream) {
    if (seed.out != nullptr) Launch(seed, ToCuda(stream));
    if (mask.out) Launch(mask, ToCuda(stream));
    for (const auto& [sdpa, pointers] : calls) sdpa->Run(pointers, ToCuda(stream));
    if (merge) Launch(*merge, ToCuda(stream));
  }};
  if (!loaded) {
    // cuDNN may load code when it first runs, which neither a capture nor a step should see.
    kernel.launch(trial_stream_);
    Check(cudaStreamSynchronize(trial_stream_), "try attention");
  }
  return kernel;
}

Kernel Attentions::Bind(const pb::Attention& op, const Binding& binding) { return BindEither(op, binding); }
Kernel Attentions::Bind(const pb::AttentionBackward& op, const Binding& binding) {
  return BindEither(op, binding);
}

}  // namespace mplan::gpu
