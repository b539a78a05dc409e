// Attention on cuDNN. Its dropout masks, and its layout of `stats` under context parallelism, are not the
// reference kernel's. So both directions of one attention must take it, or neither.
#include <algorithm>
#include <vector>

#include "runtime/kernels/attention/attentions.h"
#include "runtime/kernels/attention/head_run.h"
#include "runtime/kernels/attention/kernels.h"
#include "runtime/kernels/attention/operands.h"
#include "runtime/kernels/cuda/check.h"
#include "support/units.h"

namespace mplan::gpu {
namespace {

constexpr int64_t kHalfBytes = 2;

// The workspace holds the dropout seed, the early piece's key gradients, then cuDNN's own.
constexpr int64_t kSeedBytes = kBufferAlignment;

// One call of cuDNN: a run of this rank's queries, and the keys that they see. The last query sees the last
// key.
struct Piece {
  TokenRun queries;
  TokenRun keys;
  bool early = false;  // The first of two. Its key gradients wait in the workspace for the second's.
};

// How one op is cut into pieces: one, or under context parallelism two.
class Layout {
 public:
  Layout(const AttentionOperands& operands, const Rank& rank) : shape_(operands.shape), operands_(operands) {
    const AttentionProblem problem = operands.Problem();
    if (problem.keys == problem.queries) {
      pieces_ = {{.queries = {0, problem.queries}, .keys = {0, problem.queries}}};
      return;
    }
    const int64_t half = problem.queries / 2;
    const auto [early, late] = PieceStarts(problem, rank);
    pieces_ = {{.queries = {0, half}, .keys = KeysOf({early, half}), .early = true},
               {.queries = {half, half}, .keys = KeysOf({late, half})}};
  }

  const std::vector<Piece>& pieces() const { return pieces_; }

  SdpaProblem Problem(const Piece& piece) const {
    const auto [d_k, d_v] = KeyGradients(piece);
    return {.backward = operands_.backward(),
            .type = operands_.scales != nullptr ? Type::kBf16 : ToType(operands_.q.dtype),
            .fp8 = operands_.scales != nullptr,
            .batch = shape_.batch(),
            .heads = shape_.heads(),
            .kv_heads = shape_.kv_heads(),
            .qk_size = shape_.qk_size(),
            .v_size = shape_.v_size(),
            .queries = piece.queries.count,
            .keys = piece.keys.count,
            .scale = static_cast<float>(shape_.scale()),
            .window = shape_.window() < piece.keys.count ? shape_.window() : 0,
            .q = Strides(operands_.q),
            .k = Strides(operands_.k),
            .v = Strides(operands_.v),
            .out = Strides(operands_.out),
            .d_q = Strides(operands_.d_q),
            .d_k = Strides(d_k),
            .d_v = Strides(d_v),
            .dropout = shape_.dropout().probability(),
            .max_workspace_bytes = std::ssize(operands_.workspace) - OwnWorkspaceBytes()};
  }

  SdpaPointers Pointers(const Piece& piece) const {
    const int64_t query = piece.queries.first;
    const auto [d_k, d_v] = KeyGradients(piece);
    const int64_t key_gradient = piece.early ? 0 : piece.keys.first;
    return {.q = Row(operands_.q, query),
            .k = Row(operands_.k, piece.keys.first),
            .v = Row(operands_.v, piece.keys.first),
            .out = Row(operands_.out, query),
            .stats = operands_.stats.As<float>() + query * shape_.batch() * shape_.heads(),
            .d_out = Row(operands_.d_out, query),
            .d_q = Row(operands_.d_q, query),
            .d_k = Row(d_k, key_gradient),
            .d_v = Row(d_v, key_gradient),
            .seed_and_offset = shape_.dropout().probability() > 0
                                   ? reinterpret_cast<uint64_t*>(operands_.workspace.data())
                                   : nullptr,
            .workspace = operands_.workspace.data() + OwnWorkspaceBytes(),
            .scales = operands_.scales};
  }

  std::vector<MergeKeyGradientsArgs> Merges() const {
    if (!HoldsEarlyGradients()) return {};
    const auto merge = [this](const View& gradient, const View& early) {
      return MergeKeyGradientsArgs{.gradient = gradient.data,
                                   .stride = gradient.stride,
                                   .batch = shape_.batch(),
                                   .keys = gradient.rows / shape_.batch(),
                                   .early = ToMatrix(early),
                                   .early_keys = pieces_.front().keys,
                                   .late_keys = pieces_.back().keys};
    };
    const auto [d_k, d_v] = KeyGradients(pieces_.front());
    return {merge(operands_.d_k, d_k), merge(operands_.d_v, d_v)};
  }

 private:
  // Of the queries at these positions. A window's run starts one key early, so that its diagonal falls on the
  // edges of cuDNN's tiles.
  TokenRun KeysOf(TokenRun positions) const {
    const int64_t first = shape_.window() > 0 ? std::max<int64_t>(positions.first - shape_.window(), 0) : 0;
    return {first, positions.first + positions.count - first};
  }

  // Of the first sequence.
  static void* Row(const View& view, int64_t row) {
    return view ? view.data + row * view.stride * ElementBytes(view.dtype) : nullptr;
  }
  TokenStrides Strides(const View& view) const {
    return {view.rows / shape_.batch() * view.stride, view.stride};
  }
  std::byte* AfterSeed() const { return operands_.workspace.data() + kSeedBytes; }
  bool HoldsEarlyGradients() const { return operands_.backward() && pieces_.front().early; }

  // Where a piece writes the gradients of its keys and values.
  std::pair<View, View> KeyGradients(const Piece& piece) const {
    if (!operands_.backward() || !piece.early) return {operands_.d_k, operands_.d_v};
    const auto packed = [&](std::byte* data, const View& like) {
      return View{.data = data,
                  .dtype = like.dtype,
                  .rows = shape_.batch() * piece.keys.count,
                  .cols = like.cols,
                  .stride = like.cols};
    };
    const View d_k = packed(AfterSeed(), operands_.d_k);
    return {d_k, packed(d_k.data + d_k.bytes(), operands_.d_v)};
  }

  int64_t OwnWorkspaceBytes() const {
    const int64_t keys = pieces_.front().keys.count;
    const int64_t early_rows = HoldsEarlyGradients() ? shape_.batch() * keys : 0;
    const int64_t elements = early_rows * (operands_.k.cols + operands_.v.cols);
    return kSeedBytes + RoundUp(elements * kHalfBytes, kBufferAlignment);
  }

  const pb::AttentionShape& shape_;
  const AttentionOperands& operands_;
  std::vector<Piece> pieces_;
};

}  // namespace

Kernel BindCudnn(const AttentionOperands& operands, const BindContext& at) {
  const Layout layout(operands, at.rank());
  std::vector<std::pair<std::shared_ptr<const Sdpa>, SdpaPointers>> calls;
  bool any_new = false;
  for (const Piece& piece : layout.pieces()) {
    const Attentions::Compiled compiled = at.attentions().Compile(layout.Problem(piece));
    calls.emplace_back(compiled.sdpa, layout.Pointers(piece));
    any_new = any_new || compiled.is_new;
  }

  const AttentionSeedArgs seed{.global_positions = operands.global_positions,
                               .key = operands.shape.dropout().key(),
                               .head_run = HeadRun(operands.shape, at.rank()),
                               .out = calls.front().second.seed_and_offset};
  Kernel kernel{.launch = [seed, calls, merges = layout.Merges()](Stream stream) {
    if (seed.out != nullptr) Launch(seed, ToCuda(stream));
    for (const auto& [sdpa, pointers] : calls) sdpa->Run(pointers, ToCuda(stream));
    for (const MergeKeyGradientsArgs& merge : merges) Launch(merge, ToCuda(stream));
  }};
  if (any_new) {
    // cuDNN may load code when it first runs, which neither a capture nor a step should see.
    kernel.launch(at.attentions().trial_stream());
    Check(cudaStreamSynchronize(at.attentions().trial_stream()), "try attention");
  }
  return kernel;
}

Attentions::Compiled Attentions::Compile(const SdpaProblem& problem) {
  if (const auto found = compiled_.find(problem); found != compiled_.end()) return {.sdpa = found->second};
  if (problem.max_workspace_bytes < 0) throw NoKernel("the plan leaves cuDNN's attention no workspace");
  if (!cudnn_) cudnn_ = OpenCudnn();
  const auto sdpa = std::make_shared<const Sdpa>(cudnn_, problem);
  if (!sdpa->refusal().empty()) throw NoKernel("{}", sdpa->refusal());
  compiled_.emplace(problem, sdpa);
  return {.sdpa = sdpa, .is_new = true};
}

}  // namespace mplan::gpu
