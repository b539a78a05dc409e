// A stage's taps fill one buffer for each hook, layer after layer, and its forward pass ends by delivering
// them. The stages of a rank, and its evaluation, take turns with the same buffers.

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "compiler/config/captured_layers.h"
#include "compiler/ops/ops.h"
#include "compiler/passes/passes.h"
#include "schema/hooks.h"
#include "schema/token_share.h"

namespace mplan {
namespace {

constexpr int kNoLayer = -1;

// How a tensor is spread over the ranks.
struct Spread {
  std::optional<pb::TokenShare> tokens;  // None for a weight.
  std::vector<pb::Axis> copied_over;
  pb::Axis shard_axis = pb::AXIS_NONE;
};

// Every token of the context rank, whole on each tensor rank.
Spread Replicated() {
  pb::TokenShare tokens;
  tokens.set_context_axis(pb::CONTEXT);
  tokens.set_runs(1);
  return {.tokens = tokens, .copied_over = {pb::TENSOR}};
}

Spread ByVocabulary() { return {.tokens = Replicated().tokens, .shard_axis = pb::TENSOR}; }

// As the residual stream is.
Spread BetweenGemms(const ParallelSpec& parallel) {
  if (!parallel.sequence) return Replicated();
  pb::TokenShare tokens;
  tokens.set_context_axis(pb::CONTEXT);
  tokens.set_share_axis(pb::TENSOR);
  tokens.set_runs(parallel.tensor_overlap ? kOverlapRuns : 1);
  return {.tokens = tokens, .shard_axis = pb::TENSOR};
}

// The layers at which each stage has each hook, and the buffers that they fill.
class Shelves {
 public:
  explicit Shelves(Module& module) : module_(module), captured_(CapturedLayers(module.spec)) {}

  std::vector<int> Layers(size_t index, pb::Hook hook) const {
    const HookPlace place = InfoOf(hook).place;
    if (place == HookPlace::kHead && index + 1 == module_.stages.size()) return {kNoLayer};
    const Stage& stage = module_.stages[index];
    std::vector<int> layers;
    for (const int64_t layer : captured_) {
      const bool has_it = place == HookPlace::kLayer ||
                          (place == HookPlace::kExpertLayer && module_.spec.model.moe.InLayer(layer));
      if (has_it && layer >= stage.first_layer && layer < stage.first_layer + stage.layers)
        layers.push_back(static_cast<int>(layer));
    }
    return layers;
  }

  // With room for a tensor of this type from each layer of any of the rank's stages.
  TensorId Buffer(size_t stage, pb::Hook hook, uint32_t part, Type type) {
    const auto ranks = static_cast<size_t>(module_.spec.parallel.pipeline);
    TensorId& buffer = buffers_[{stage % ranks, hook, part}];
    if (buffer != kNoTensor) return buffer;
    int64_t most = 0;
    for (size_t other = stage % ranks; other < module_.stages.size(); other += ranks)
      most = std::max(most, std::ssize(Layers(other, hook)));
    type.rows *= most;
    return buffer = module_.tensors.New(fmt::format("capture.{}", InfoOf(hook).parts.at(part).act_name), type,
                                        pb::Buffer::CAPTURE);
  }

  // For a tensor rank's share of a weight, on its way to the others.
  TensorId Scratch(pb::Hook hook, Type type) {
    TensorId& scratch = scratches_[hook];
    if (scratch == kNoTensor)
      scratch =
          module_.tensors.New(fmt::format("capture.{}.share", InfoOf(hook).name), type, pb::Buffer::CAPTURE);
    return scratch;
  }

 private:
  Module& module_;
  std::vector<int64_t> captured_;
  std::map<std::tuple<size_t, pb::Hook, uint32_t>, TensorId> buffers_;  // By pipeline rank, hook and part.
  std::map<pb::Hook, TensorId> scratches_;
};

struct PackedPiece {
  TensorId packed = kNoTensor;
  pb::Piece piece;
  int64_t first_row = 0;
};

using PiecesByName = std::multimap<std::string, PackedPiece>;

PiecesByName IndexPieces(const Module& module) {
  PiecesByName pieces;
  for (const Weight& weight : module.weights) {
    int64_t first_row = 0;
    for (const pb::Piece& piece : weight.pieces) {
      pieces.emplace(module.plan.parameters(static_cast<int>(piece.parameter())).name(),
                     PackedPiece{weight.value, piece, first_row});
      first_row += static_cast<int64_t>(piece.rows());
    }
  }
  return pieces;
}

// Writes one stage's forward pass again, with taps.
class Tapper {
 public:
  Tapper(Module& module, Shelves& shelves, const PiecesByName& pieces, size_t stage, const HookSet& hooks)
      : module_(module),
        shelves_(shelves),
        pieces_(pieces),
        stage_(stage),
        b_(module, code_),
        own_tokens_(BetweenGemms(module.spec.parallel)) {
    for (const pb::Hook hook : hooks) layers_[hook] = shelves.Layers(stage, hook);
  }

  Code Rewrite(Code whole) && {
    const auto backward =
        std::ranges::find_if(whole, [](const Instruction& next) { return next.phase != Phase::kForward; });
    for (auto next = whole.begin(); next != backward; ++next) {
      Enter(next->layer);
      TapInputs(next->op);
      code_.push_back(*next);
      TapResults(next->op);
    }
    TapWeights(pb::ROUTER_WEIGHTS, "router");
    TapWeights(pb::Q_WEIGHTS, "query");
    TapWeights(pb::K_WEIGHTS, "key");
    for (const auto& [source, delivery] : deliveries_) *Emit(source.first).mutable_deliver() = delivery;
    std::move(backward, whole.end(), std::back_inserter(code_));
    return std::move(code_);
  }

 private:
  void Enter(int layer) {
    layer_ = layer;
    b_.Enter(layer);
  }

  // Before the op, which may be the last to read them, or overwrite them.
  void TapInputs(const pb::Op& op) {
    if (op.has_gate()) {
      SumRouter(pb::ROUTER_SUMMARY, op.gate(), pb::SumRouter::PROBABILITIES);
      SumRouter(pb::ROUTER_ENTROPY, op.gate(), pb::SumRouter::ENTROPY);
      SumRouter(pb::ROUTER_LOGITS, op.gate(), pb::SumRouter::SCORES);
      Spread by_place = own_tokens_;
      by_place.tokens->set_by_place(true);
      Keep(pb::ROUTER_TOPK_EXPERT_IDS, op.gate().choices(), by_place);
    }
    if (op.has_permute()) Keep(pb::MOE_INPUT, op.permute().x(), own_tokens_);
    if (op.has_cross_entropy()) {
      Keep(pb::VOCAB_LOGITS, op.cross_entropy().logits(), ByVocabulary());
      TopLogits(op.cross_entropy());
    }
  }

  void TapResults(const pb::Op& op) {
    // The first norm of a layer, or of the head, takes the residual stream.
    if (op.has_norm() && std::exchange(normalised_layer_, layer_) != layer_) {
      const TensorId stream = op.norm().sum() != kNoTensor ? op.norm().sum() : op.norm().x();
      Keep(pb::HIDDEN_STATES, stream, own_tokens_);
      Keep(pb::RESID_FINAL, stream, own_tokens_);
    }
    if (op.has_assign_rows()) CountChoices(op.assign_rows());
    if (op.has_gate()) Keep(pb::ROUTER_TOPK_WEIGHTS, op.gate().weights(), own_tokens_);
    if (op.has_cross_entropy()) {
      KeepCountedLosses(op.cross_entropy());
      Keep(pb::TOKEN_LOSS, op.cross_entropy().losses(), Replicated());
    }
  }

  int RecordedLayer() const { return layer_ == module_.spec.model.layers ? kNoLayer : layer_; }

  bool Wants(pb::Hook hook) const {
    const auto found = layers_.find(hook);
    return found != layers_.end() && std::ranges::binary_search(found->second, RecordedLayer());
  }

  pb::Op& Emit(pb::Hook hook) {
    pb::Op& op = b_.Named(fmt::format("capture.{}", InfoOf(hook).name)).Emit();
    op.set_hook(hook);
    if (InfoOf(hook).OfStep()) op.set_when(pb::Op::FIRST_MICRO_BATCH);
    return op;
  }

  // Where the current layer's tensor goes.
  TensorId Shelve(pb::Hook hook, uint32_t part, Type type, const Spread& spread) {
    const TensorId buffer = shelves_.Buffer(stage_, hook, part, type);
    const auto [entry, is_new] = deliveries_.try_emplace({hook, part});
    pb::Deliver& delivery = entry->second;
    if (is_new) {
      delivery.set_x(b_.tensors().Rows(buffer, 0, std::ssize(layers_.at(hook)) * type.rows));
      delivery.set_part(part);
      if (spread.tokens) *delivery.mutable_tokens() = *spread.tokens;
      for (const pb::Axis axis : spread.copied_over) delivery.add_copied_over(axis);
      delivery.set_shard_axis(spread.shard_axis);
    }
    delivery.add_layers(RecordedLayer());
    return b_.tensors().Rows(buffer, (delivery.layers_size() - 1) * type.rows, type.rows);
  }

  pb::Copy& CopyInto(pb::Hook hook, TensorId x, TensorId out) {
    pb::Copy& copy = *Emit(hook).mutable_copy();
    copy.set_x(x);
    copy.set_out(out);
    return copy;
  }

  void Keep(pb::Hook hook, TensorId x, const Spread& spread) {
    if (Wants(hook)) CopyInto(hook, x, Shelve(hook, 0, b_.TypeOf(x), spread));
  }

  void KeepCountedLosses(const pb::CrossEntropy& loss) {
    if (!Wants(pb::LOSS_SUMMARY)) return;
    const Type type = {pb::F32, b_.TypeOf(loss.losses()).rows, loss.ignored() != kNoTensor ? 2 : 1};
    const TensorId out = Shelve(pb::LOSS_SUMMARY, 0, type, Replicated());
    CopyInto(pb::LOSS_SUMMARY, loss.losses(), b_.tensors().Columns(out, 0, 1));
    if (type.cols > 1) CopyInto(pb::LOSS_SUMMARY, loss.ignored(), b_.tensors().Columns(out, 1, 1));
  }

  // The device sums small groups of tokens side by side, in one launch, and the host adds up a sample's.
  int64_t TokenGroups() const {
    const int64_t unbroken = UnbrokenTokens(module_.plan, *own_tokens_.tokens);
    int64_t size = kMaxTokensInGroup;
    while (unbroken % size != 0) --size;
    return OwnTokenCount(module_.plan, *own_tokens_.tokens) / size;
  }

  void SumRouter(pb::Hook hook, const pb::Gate& gate, pb::SumRouter::Term term) {
    if (!Wants(hook)) return;
    Type type = b_.TypeOf(gate.logits());
    if (term != pb::SumRouter::SCORES) type.rows = TokenGroups();
    if (term == pb::SumRouter::ENTROPY) type.cols = 1;
    pb::SumRouter& op = *Emit(hook).mutable_sum_router();
    op.set_logits(gate.logits());
    op.set_bias(gate.bias());
    op.set_out(Shelve(hook, 0, type, own_tokens_));
    op.set_term(term);
  }

  void CountChoices(const pb::AssignRows& assignment) {
    if (!Wants(pb::EXPERT_COUNTS)) return;
    const Type type = {pb::I32, TokenGroups(), module_.spec.model.moe.experts};
    pb::CountChoices& op = *Emit(pb::EXPERT_COUNTS).mutable_count_choices();
    op.set_choices(assignment.choices());
    op.set_token_ids(assignment.token_ids());
    op.set_rows(assignment.rows());
    op.set_chosen(Shelve(pb::EXPERT_COUNTS, 0, type, own_tokens_));
    op.set_kept(Shelve(pb::EXPERT_COUNTS, 1, type, own_tokens_));
  }

  void TopLogits(const pb::CrossEntropy& loss) {
    if (!Wants(pb::VOCAB_LOGITS_TOPK)) return;
    const Type logits = b_.TypeOf(loss.logits());
    const int64_t count = module_.spec.capture.top_logits;
    pb::TopLogits& op = *Emit(pb::VOCAB_LOGITS_TOPK).mutable_top_logits();
    op.set_logits(loss.logits());
    op.set_values(Shelve(pb::VOCAB_LOGITS_TOPK, 0, {logits.dtype, logits.rows, count}, ByVocabulary()));
    op.set_columns(Shelve(pb::VOCAB_LOGITS_TOPK, 1, {pb::I32, logits.rows, count}, ByVocabulary()));
    op.set_vocab(loss.vocab());
    op.set_vocab_axis(loss.vocab_axis());
  }

  // The weights that the step uses. By now a distributed optimizer has gathered all the stage's.
  void TapWeights(pb::Hook hook, std::string_view role) {
    if (!layers_.contains(hook)) return;
    for (const int layer : layers_.at(hook)) {
      Enter(layer);
      const auto [first, last] = pieces_.equal_range(fmt::format("layers.{}.{}.weight", layer, role));
      for (auto next = first; next != last; ++next) TapPiece(hook, next->second);
    }
  }

  void TapPiece(pb::Hook hook, const PackedPiece& where) {
    const auto& [packed, piece, first_row] = where;
    const Type whole = b_.TypeOf(packed);
    const Type own = {whole.dtype, static_cast<int64_t>(piece.rows()), whole.cols};
    const int64_t members = GroupSize(module_.plan, piece.row_axis());
    const TensorId out = Shelve(hook, 0, {own.dtype, members * own.rows, own.cols},
                                {.copied_over = {pb::TENSOR, pb::CONTEXT, pb::DATA}});
    const TensorId share = members > 1 ? shelves_.Scratch(hook, own) : out;
    // Tiles pick the rows, because a view would not follow the weight into its bucket.
    const int64_t tile = std::gcd(std::gcd(own.rows, first_row), whole.rows);
    pb::Copy& copy = CopyInto(hook, packed, share);
    copy.set_tile_rows(tile);
    copy.set_tile_cols(own.cols);
    for (int64_t row = 0; row < own.rows; row += tile) copy.add_sources((first_row + row) / tile);
    if (members > 1) {
      *Emit(hook).mutable_collective() =
          MakeCollective("", pb::Collective::ALL_GATHER, piece.row_axis(), share, out).collective();
    }
  }

  Module& module_;
  Shelves& shelves_;
  const PiecesByName& pieces_;
  size_t stage_;
  Code code_;
  Builder b_;
  Spread own_tokens_;
  std::map<pb::Hook, std::vector<int>> layers_;
  std::map<std::pair<pb::Hook, uint32_t>, pb::Deliver> deliveries_;  // By hook and part.
  int layer_ = kBatchLayer;
  int normalised_layer_ = kBatchLayer;
};

}  // namespace

void AddTaps(Module& module) {
  const pb::Capture& capture = module.plan.capture();
  if (AllHooks(capture).empty()) return;
  HookSet evaluation = ToHooks(capture.valid_hooks());
  evaluation.merge(ToHooks(capture.test_hooks()));
  Shelves shelves(module);
  const PiecesByName pieces = IndexPieces(module);
  for (size_t index = 0; index < module.stages.size(); ++index) {
    Code& training = module.stages[index].training.code;
    training =
        Tapper(module, shelves, pieces, index, ToHooks(capture.train_hooks())).Rewrite(std::move(training));
    Code& evaluating = module.stages[index].evaluation.code;
    evaluating = Tapper(module, shelves, pieces, index, evaluation).Rewrite(std::move(evaluating));
  }
}

}  // namespace mplan
