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
#include "compiler/ir/uses.h"
#include "compiler/ops/ops.h"
#include "compiler/passes/passes.h"
#include "schema/hooks.h"
#include "schema/operands.h"
#include "schema/token_share.h"
#include "schema/visit.h"

namespace mplan {
namespace {

constexpr int kNoLayer = -1;

// Which ranks have what of a recorded tensor.
struct Holders {
  std::optional<pb::TokenShare> tokens;  // None for a weight.
  std::vector<pb::Axis> copied_over;
  pb::Axis shard_axis = pb::AXIS_NONE;
};

// Of a value with a row for each token.
Holders HoldersOf(const Sharding& sharding) {
  pb::TokenShare tokens;
  tokens.set_context_axis(pb::CONTEXT);
  tokens.set_runs(sharding.chunks);
  if (sharding.kind == Sharding::kRows) tokens.set_share_axis(sharding.axis);
  if (sharding.kind == Sharding::kReplicated) return {.tokens = tokens, .copied_over = {pb::TENSOR}};
  return {.tokens = tokens, .shard_axis = sharding.axis};
}

// The layers at which each stage has each hook, and the buffers that they fill.
class CaptureBuffers {
 public:
  explicit CaptureBuffers(Module& module) : module_(module), captured_(CapturedLayers(module.spec)) {}

  std::vector<int> Layers(size_t index, pb::Hook hook) const {
    const HookPlace place = InfoOf(hook).place;
    if (place == HookPlace::kHead && index + 1 == module_.stages.size()) return {kNoLayer};
    const Stage& stage = module_.stages[index];
    std::vector<int> layers;
    // A layer has what the hooks of its kind record if it has this label.
    const pb::Hook sign = place == HookPlace::kExpertLayer ? pb::MOE_INPUT : pb::HIDDEN_STATES;
    for (const Label& label : stage.training.labels) {
      if (InfoOf(hook).InLayers() && label.hook == sign &&
          std::ranges::binary_search(captured_, label.layer) && !LacksWeight(hook, label.layer))
        layers.push_back(label.layer);
    }
    return layers;
  }

  // With room for a tensor of this type from each layer of any of the rank's stages.
  TensorId Buffer(size_t stage, pb::Hook hook, uint32_t part, Type type) {
    const ParallelSpec& parallel = module_.spec.parallel;
    const int rank = parallel.RankOf(static_cast<int64_t>(stage));
    TensorId& buffer = tensors_[{rank, hook, part}];
    if (buffer != kNoTensor) return buffer;
    int64_t most = 0;
    for (int chunk = 0; chunk < parallel.virtual_stages; ++chunk)
      most = std::max(most, std::ssize(Layers(parallel.StageOf(rank, chunk), hook)));
    type = {type.dtype, type.rows * most, type.cols};
    return buffer = module_.tensors.New(fmt::format("capture.{}", InfoOf(hook).parts.at(part).act_name), type,
                                        pb::Buffer::CAPTURE);
  }

  // For a tensor rank's share of a weight, on its way to the others.
  TensorId Scratch(pb::Hook hook, const Type& type) {
    TensorId& scratch = scratches_[hook];
    if (scratch == kNoTensor)
      scratch =
          module_.tensors.New(fmt::format("capture.{}.share", InfoOf(hook).name), type, pb::Buffer::CAPTURE);
    return scratch;
  }

 private:
  // A layer with Gated DeltaNet has no attention's weights.
  bool LacksWeight(pb::Hook hook, int layer) const {
    return (hook == pb::Q_WEIGHTS || hook == pb::K_WEIGHTS) &&
           module_.spec.model.layer_specs.at(layer).has_delta_net;
  }

  Module& module_;
  std::vector<int64_t> captured_;
  std::map<std::tuple<int, pb::Hook, uint32_t>, TensorId> tensors_;  // By pipeline rank, hook and part.
  std::map<pb::Hook, TensorId> scratches_;
};

struct PackedPiece {
  TensorId packed = kNoTensor;
  pb::Piece piece;
  int64_t first_row = 0;
};

using Pieces = std::map<std::pair<pb::Hook, int>, PackedPiece>;  // By hook and layer.

Pieces LabelledPieces(const Module& module) {
  std::map<uint32_t, PackedPiece> by_parameter;
  for (const Weight& weight : module.weights) {
    int64_t first_row = 0;
    for (const pb::Piece& piece : weight.pieces) {
      by_parameter[piece.parameter()] = {weight.value, piece, first_row};
      first_row += static_cast<int64_t>(piece.rows());
    }
  }
  Pieces pieces;
  for (const ParameterLabel& label : module.parameter_labels)
    pieces[{label.hook, label.layer}] = by_parameter.at(label.parameter);
  return pieces;
}

// Writes one stage's forward pass again, with taps.
class Tapper {
 public:
  Tapper(Module& module, CaptureBuffers& buffers, const Pieces& pieces, size_t stage, const HookSet& hooks)
      : module_(module), buffers_(buffers), pieces_(pieces), stage_(stage), b_(module, code_) {
    for (const pb::Hook hook : hooks) layers_[hook] = buffers.Layers(stage, hook);
  }

  void Rewrite(Graph& graph) && {
    readers_ = CountReaders(module_.tensors, graph);
    for (const Label& label : graph.labels) labels_.emplace(std::pair(label.layer, label.value), label.hook);
    const auto backward = std::ranges::find_if(
        graph.code, [](const Instruction& next) { return next.phase != Phase::kForward; });
    for (auto next = graph.code.begin(); next != backward; ++next) {
      Enter(next->layer);
      VisitOp(next->op, [this](const auto& op) { TapInputs(op); });
      code_.push_back(*next);
      VisitOp(next->op, [this](const auto& op) { TapResults(op); });
      KeepLabelled(next->op);
    }
    for (const pb::Hook hook : {pb::ROUTER_WEIGHTS, pb::Q_WEIGHTS, pb::K_WEIGHTS}) TapWeights(hook);
    for (const auto& [source, delivery] : deliveries_) *Emit(source.first).mutable_deliver() = delivery;
    std::move(backward, graph.code.end(), std::back_inserter(code_));
    graph.code = std::move(code_);
  }

 private:
  void Enter(int layer) {
    layer_ = layer;
    b_.Enter(layer);
  }

  Holders HoldersOf(TensorId value) const { return mplan::HoldersOf(b_.ShardingOf(value)); }

  // After the first op of its layer that makes or reads it.
  void KeepLabelled(const pb::Op& op) {
    for (const Operand& operand : Operands(op)) {
      while (const auto label = labels_.extract({layer_, operand.tensor}))
        Keep(label.mapped(), operand.tensor, HoldersOf(operand.tensor));
    }
  }

  // The other hooks record what routers and the model's own loss read and make. Inputs are tapped before the
  // op, which may overwrite them.
  void TapInputs(const google::protobuf::Message& /*op*/) {}
  void TapResults(const google::protobuf::Message& /*op*/) {}

  void TapInputs(const pb::Gate& op) {
    SumRouter(pb::ROUTER_SUMMARY, op, pb::SumRouter::PROBABILITIES);
    SumRouter(pb::ROUTER_ENTROPY, op, pb::SumRouter::ENTROPY);
    SumRouter(pb::ROUTER_LOGITS, op, pb::SumRouter::SCORES);
    Holders holders = HoldersOf(op.logits());
    if (holders.tokens) holders.tokens->set_of_all_tokens(true);
    Keep(pb::ROUTER_TOPK_EXPERT_IDS, op.choices(), holders);
  }

  void TapResults(const pb::Gate& op) {
    Keep(pb::ROUTER_TOPK_WEIGHTS, op.weights(), HoldersOf(op.weights()));
  }
  // A sort whose rows nothing reads only counts for the balancing loss.
  void TapResults(const pb::SortByExpert& op) {
    if (readers_.contains(op.rows())) CountChoices(op);
  }

  // The loss may run in chunks, each with its own logits and some rows of all else.
  void TapInputs(const pb::CrossEntropy& op) {
    if (!labels_.contains({layer_, b_.tensors().Whole(op.losses())})) return;
    if (Wants(pb::VOCAB_LOGITS))
      CopyInto(pb::VOCAB_LOGITS, op.logits(), ReserveChunk(pb::VOCAB_LOGITS, 0, b_.TypeOf(op.logits()), op));
    TopLogits(op);
  }

  void TapResults(const pb::CrossEntropy& op) {
    if (labels_.contains({layer_, b_.tensors().Whole(op.losses())})) KeepCountedLosses(op);
  }

  int RecordedLayer() const { return layer_ == kHeadLayer ? kNoLayer : layer_; }

  bool Wants(pb::Hook hook) const {
    const auto found = layers_.find(hook);
    return found != layers_.end() && std::ranges::binary_search(found->second, RecordedLayer());
  }

  Builder& NamedFor(pb::Hook hook) { return b_.Named(fmt::format("capture.{}", InfoOf(hook).name)); }

  static pb::Op& Mark(pb::Hook hook, pb::Op& op) {
    op.set_hook(hook);
    if (InfoOf(hook).OfStep()) op.set_when(pb::Op::FIRST_MICRO_BATCH);
    return op;
  }

  pb::Op& Emit(pb::Hook hook) { return Mark(hook, NamedFor(hook).Emit()); }

  // Where the current layer's tensor goes.
  TensorId Reserve(pb::Hook hook, uint32_t part, const Type& type, const Holders& holders) {
    const TensorId buffer = buffers_.Buffer(stage_, hook, part, type);
    const auto [entry, is_new] = deliveries_.try_emplace({hook, part});
    pb::Deliver& delivery = entry->second;
    if (is_new) {
      delivery.set_x(b_.tensors().Rows(buffer, 0, std::ssize(layers_.at(hook)) * type.rows));
      delivery.set_part(part);
      if (holders.tokens) *delivery.mutable_tokens() = *holders.tokens;
      for (const pb::Axis axis : holders.copied_over) delivery.add_copied_over(axis);
      delivery.set_shard_axis(holders.shard_axis);
    }
    delivery.add_layers(RecordedLayer());
    return b_.tensors().Rows(buffer, (delivery.layers_size() - 1) * type.rows, type.rows);
  }

  // The same for the tokens of one chunk of the loss, whose rows `type` has.
  TensorId ReserveChunk(pb::Hook hook, uint32_t part, Type type, const pb::CrossEntropy& loss) {
    const pb::Tensor losses = b_.tensors().tensor(loss.losses());
    const int64_t count = std::exchange(type.rows, b_.TypeOf(b_.tensors().Whole(loss.losses())).rows);
    TensorId& all = chunked_[{hook, part}];
    if (all == kNoTensor)
      all = Reserve(hook, part, type, HoldersOf(hook == pb::LOSS_SUMMARY ? loss.losses() : loss.logits()));
    return b_.tensors().Rows(all, static_cast<int64_t>(losses.offset() / sizeof(float)), count);
  }

  pb::Copy& CopyInto(pb::Hook hook, TensorId x, TensorId out) {
    pb::Copy& copy = *Emit(hook).mutable_copy();
    copy.set_x(x);
    copy.set_out(out);
    return copy;
  }

  void Keep(pb::Hook hook, TensorId x, const Holders& holders) {
    if (Wants(hook)) CopyInto(hook, x, Reserve(hook, 0, b_.TypeOf(x), holders));
  }

  void KeepCountedLosses(const pb::CrossEntropy& loss) {
    if (!Wants(pb::LOSS_SUMMARY)) return;
    const Type type = {pb::F32, b_.TypeOf(loss.losses()).rows, loss.ignored() != kNoTensor ? 2 : 1};
    const TensorId out = ReserveChunk(pb::LOSS_SUMMARY, 0, type, loss);
    CopyInto(pb::LOSS_SUMMARY, loss.losses(), b_.tensors().Columns(out, 0, 1));
    if (type.cols > 1) CopyInto(pb::LOSS_SUMMARY, loss.ignored(), b_.tensors().Columns(out, 1, 1));
  }

  // The device sums small groups of tokens side by side, in one launch, and the host adds up a sample's.
  int64_t TokenGroups(TensorId value) const {
    const pb::TokenShare tokens = HoldersOf(value).tokens.value_or(pb::TokenShare());
    const int64_t unbroken = UnbrokenTokens(module_.plan, tokens);
    int64_t size = kMaxTokensInGroup;
    while (unbroken % size != 0) --size;
    return OwnTokenCount(module_.plan, tokens) / size;
  }

  void SumRouter(pb::Hook hook, const pb::Gate& gate, pb::SumRouter::Term term) {
    if (!Wants(hook)) return;
    Type type = b_.TypeOf(gate.logits());
    if (term != pb::SumRouter::SCORES) type.rows = TokenGroups(gate.logits());
    if (term == pb::SumRouter::ENTROPY) type.cols = 1;
    pb::SumRouter& op = *Emit(hook).mutable_sum_router();
    op.set_logits(gate.logits());
    op.set_bias(gate.bias());
    op.set_out(Reserve(hook, 0, type, HoldersOf(gate.logits())));
    op.set_term(term);
    op.set_sigmoid(gate.sigmoid() && term != pb::SumRouter::SCORES);
  }

  void CountChoices(const pb::SortByExpert& sort) {
    if (!Wants(pb::EXPERT_COUNTS)) return;
    const Type type = {pb::I32, TokenGroups(sort.rows()), module_.plan.training().routing().experts()};
    pb::CountChoices& op = *Emit(pb::EXPERT_COUNTS).mutable_count_choices();
    op.set_choices(sort.choices());
    op.set_global_positions(sort.global_positions());
    op.set_rows(sort.rows());
    op.set_chosen(Reserve(pb::EXPERT_COUNTS, 0, type, HoldersOf(sort.rows())));
    op.set_kept(Reserve(pb::EXPERT_COUNTS, 1, type, HoldersOf(sort.rows())));
  }

  void TopLogits(const pb::CrossEntropy& loss) {
    if (!Wants(pb::VOCAB_LOGITS_TOPK)) return;
    const Type logits = b_.TypeOf(loss.logits());
    const int64_t count = module_.spec.capture.top_logits;
    pb::TopLogits& op = *Emit(pb::VOCAB_LOGITS_TOPK).mutable_top_logits();
    op.set_logits(loss.logits());
    op.set_values(ReserveChunk(pb::VOCAB_LOGITS_TOPK, 0, {logits.dtype, logits.rows, count}, loss));
    op.set_columns(ReserveChunk(pb::VOCAB_LOGITS_TOPK, 1, {pb::I32, logits.rows, count}, loss));
    op.set_vocab(loss.vocab());
    op.set_vocab_axis(loss.vocab_axis());
  }

  // The weights that the step uses. By now a distributed optimizer has gathered all the stage's.
  void TapWeights(pb::Hook hook) {
    if (!layers_.contains(hook)) return;
    for (const int layer : layers_.at(hook)) {
      Enter(layer);
      TapPiece(hook, pieces_.at({hook, layer}));
    }
  }

  void TapPiece(pb::Hook hook, const PackedPiece& where) {
    const auto& [packed, piece, first_row] = where;
    const Type whole = b_.TypeOf(packed);
    const Type own = {whole.dtype, static_cast<int64_t>(piece.rows()), whole.cols};
    const int64_t members = GroupSize(module_.plan, piece.row_axis());
    const TensorId out = Reserve(hook, 0, {own.dtype, members * own.rows, own.cols},
                                 {.copied_over = {pb::TENSOR, pb::CONTEXT, pb::DATA}});
    const TensorId share = members > 1 ? buffers_.Scratch(hook, own) : out;
    // Tiles pick the rows, because a view would not follow the weight into its bucket.
    const int64_t tile = std::gcd(std::gcd(own.rows, first_row), whole.rows);
    pb::Copy& copy = CopyInto(hook, packed, share);
    copy.set_tile_rows(tile);
    copy.set_tile_cols(own.cols);
    for (int64_t row = 0; row < own.rows; row += tile) copy.add_sources((first_row + row) / tile);
    if (members > 1) {
      Mark(hook, CommunicateInto(NamedFor(hook), pb::Collective::ALL_GATHER, piece.row_axis(), share, out));
    }
  }

  Module& module_;
  CaptureBuffers& buffers_;
  const Pieces& pieces_;
  size_t stage_;
  Code code_;
  Builder b_;
  Readers readers_;
  std::multimap<std::pair<int, TensorId>, pb::Hook> labels_;  // By layer and value, until they are kept.
  std::map<pb::Hook, std::vector<int>> layers_;
  std::map<std::pair<pb::Hook, uint32_t>, pb::Deliver> deliveries_;  // By hook and part.
  std::map<std::pair<pb::Hook, uint32_t>, TensorId> chunked_;        // Likewise.
  int layer_ = kBatchLayer;
};

}  // namespace

void AddTaps(Module& module) {
  const pb::Capture& capture = module.plan.capture();
  if (AllHooks(capture).empty()) return;
  HookSet evaluation = ToHooks(capture.valid_hooks());
  evaluation.merge(ToHooks(capture.test_hooks()));
  CaptureBuffers buffers(module);
  const Pieces pieces = LabelledPieces(module);
  for (size_t index = 0; index < module.stages.size(); ++index) {
    Tapper(module, buffers, pieces, index, ToHooks(capture.train_hooks()))
        .Rewrite(module.stages[index].training);
    Tapper(module, buffers, pieces, index, evaluation).Rewrite(module.stages[index].evaluation);
  }
}

}  // namespace mplan
