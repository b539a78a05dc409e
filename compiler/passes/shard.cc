// Inside attention and the MLP, a tensor rank has some columns of every token. Between them it
// has every column: of every token, or with sequence parallelism of its share of the tokens.

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <unordered_map>

#include "compiler/ops/head_norm.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/shard_attention.h"
#include "compiler/passes/shard_experts.h"
#include "schema/rank.h"
#include "schema/units.h"
#include "schema/visit.h"

namespace mplan {
namespace {

// Keeps the output head on the fast GEMM kernels.
constexpr int64_t kVocabularyMultiple = 64;

void KeepOwnExperts(Weight& weight, int64_t ranks) {
  weight.pieces.resize(weight.pieces.size() / ranks);
  for (pb::Piece& piece : weight.pieces) piece.set_expert_stride(ranks > 1 ? weight.pieces.size() : 0);
}

void KeepOwnUnits(Weight& weight, pb::Axis axis, int64_t ranks) {
  for (pb::Piece& piece : weight.pieces) {
    if (weight.units == Units::kVocabulary)
      piece.set_rows(RoundUp(static_cast<int64_t>(piece.rows()), kVocabularyMultiple * ranks));
    if (weight.units == Units::kNone || ranks == 1) continue;
    if (weight.is_vector || weight.units == Units::kInputs) {
      piece.set_cols(piece.cols() / ranks);
      piece.set_col_axis(axis);
    } else {
      piece.set_rows(piece.rows() / ranks);
      piece.set_row_axis(axis);
    }
  }
}

void ShardWeight(Module& module, Weight& weight) {
  if (weight.of_experts) KeepOwnExperts(weight, module.spec.parallel.expert);
  const pb::Axis axis = weight.of_experts ? pb::EXPERT_TENSOR : pb::TENSOR;
  KeepOwnUnits(weight, axis, GroupSize(module.plan, axis));
  int64_t elements = 0;
  for (const pb::Piece& piece : weight.pieces) elements += static_cast<int64_t>(piece.rows() * piece.cols());
  const int64_t cols = weight.is_vector ? elements : static_cast<int64_t>(weight.pieces.front().cols());
  for (const TensorId id : {weight.value, weight.gradient}) {
    module.tensors.Retype(id, {module.tensors.TypeOf(id).dtype, elements / cols, cols});
  }
}

// Builds each op of the model again, from one rank's share of its inputs.
class Sharder {
 public:
  Sharder(Module& module, Code& code)
      : b_(module, code),
        parallel_(module.spec.parallel),
        tensor_axis_(parallel_.tensor > 1 ? pb::TENSOR : pb::AXIS_NONE) {
    for (const Weight& weight : module.weights) units_[weight.value] = weight.units;
  }

  void Rewrite(const Instruction& instruction) {
    b_.Named(instruction.op.name()).Enter(instruction.layer);
    VisitOp(instruction.op, [this](const auto& op) { Rewrite(op); });
  }

 private:
  void Rewrite(const google::protobuf::Message& op) {
    throw std::logic_error(std::string(op.GetTypeName()) + " has no rule for sharding");
  }

  void Rewrite(const pb::FetchBatch& op) { *b_.Emit().mutable_fetch_batch() = op; }

  void Rewrite(const pb::SplitBatch& op) {
    const Batch batch =
        SplitBatch(b_, {op.samples(), op.sample_ids()}, parallel_.context > 1 ? pb::CONTEXT : pb::AXIS_NONE);
    local_.insert({{op.tokens(), batch.tokens},
                   {op.labels(), batch.labels},
                   {op.positions(), batch.positions},
                   {op.token_ids(), batch.token_ids}});
    if (!ResetsPositions()) own_positions_ = OwnTokens(batch.positions);
    own_token_ids_ = OwnTokens(batch.token_ids);
  }

  void Rewrite(const pb::FindDocuments& op) {
    const Documents documents =
        FindDocuments(b_, op.samples(), op.end_token(), parallel_.context > 1 ? pb::CONTEXT : pb::AXIS_NONE);
    local_.insert({{op.positions(), documents.positions}, {op.ends(), documents.ends}});
    if (ResetsPositions()) own_positions_ = OwnTokens(documents.positions);
  }

  void Rewrite(const pb::Embed& op) {
    const int64_t pad_token = op.has_pad_token() ? int64_t{op.pad_token()} : -1;
    local_[op.out()] = units_.at(op.table()) == Units::kVocabulary
                           ? Reduce(Embed(b_, Local(op.ids()), op.table(), pad_token, tensor_axis_))
                           : Embed(b_, own_positions_, op.table());
  }

  void Rewrite(const pb::Gemm& op) {
    TensorId x = Local(op.a());
    const pb::DType result = b_.TypeOf(op.out()).dtype;
    if (const Units units = units_.at(op.b()); units == Units::kNone || units == Units::kInputs) {
      const TensorId product = Linear(b_, x, op.b(), result);
      local_[op.out()] = units == Units::kInputs ? Reduce(product) : product;
      return;
    }
    if (parallel_.sequence) {
      x = Communicate(b_, pb::Collective::ALL_GATHER, pb::TENSOR, x);
      b_.Last().transient = true;
    }
    local_[op.out()] = Linear(b_, x, op.b(), result);
    if (!parallel_.sequence) b_.Last().partial_input_gradient = tensor_axis_;
  }

  void Rewrite(const pb::Add& op) {
    TensorId x = Local(op.x());
    if (op.bias() != kNoTensor) x = AddBias(b_, x, op.bias());
    if (op.has_dropout()) x = Dropout(b_, x, own_token_ids_, op.dropout());
    if (op.residual() != kNoTensor) x = Add(b_, x, Local(op.residual()));
    local_[op.out()] = x;
  }

  void Rewrite(const pb::Norm& op) {
    local_[op.out()] = Norm(b_, Local(op.x()), op.gain(), op.shift(), op.centred(), op.epsilon());
  }

  void Rewrite(const pb::Activation& op) {
    local_[op.out()] =
        Activation(b_, Local(op.x()), op.function(), route_ ? UsedRows(b_, route_->offsets()) : kNoTensor);
    if (route_) route_->MarkScratch();
  }

  void Rewrite(const pb::HeadNorm& op) {
    const Heads heads = CompleteKvHeads(b_, {.q = Local(op.x())});
    const auto normalise = [&](TensorId x, int64_t query_heads, int64_t key_heads) {
      pb::HeadNorm share = op;
      share.set_x(x);
      share.mutable_shape()->set_query_heads(query_heads);
      share.mutable_shape()->set_key_heads(key_heads);
      return HeadNorm(b_, share);
    };
    const bool apart = heads.kv != kNoTensor;
    local_[op.out()] = normalise(heads.q, op.shape().query_heads() / parallel_.tensor,
                                 apart ? 0 : op.shape().key_heads() / parallel_.tensor);
    if (apart) separate_kv_[op.out()] = normalise(heads.kv, 0, 1);
  }

  void Rewrite(const pb::Rope& op) {
    const Heads heads = CompleteKvHeads(b_, {.q = Local(op.x()), .kv = separate_kv_[op.x()]});
    const auto rotate = [&](TensorId x, int64_t count) {
      return Rope(b_, x, Local(op.positions()), op.table(), count, op.head_size());
    };
    if (heads.kv == kNoTensor) {
      local_[op.out()] = rotate(heads.q, op.heads() / parallel_.tensor);
    } else {
      local_[op.out()] = rotate(heads.q, b_.module().spec.model.heads / parallel_.tensor);
      separate_kv_[op.out()] = rotate(heads.kv, 1);
    }
  }

  void Rewrite(const pb::Attention& op) {
    const Heads heads = {.q = Local(op.qkv()), .kv = separate_kv_[op.qkv()]};
    local_[op.out()] =
        ShardedAttention(b_, heads, Local(op.token_ids()), Local(op.document_positions()), op.shape());
  }

  void Rewrite(const pb::CrossEntropy& op) {
    local_[op.losses()] = CrossEntropy(b_, Local(op.logits()), Local(op.labels()), Local(op.ignored()),
                                       op.vocab(), tensor_axis_);
  }

  // All ranks' sums are added in the end, and each tensor rank has every token's cross-entropy.
  void Rewrite(const pb::ColumnSum& op) {
    const bool is_loss = op.out() == b_.module().loss_total || op.out() == b_.module().ignored_total;
    ColumnSum(b_, Local(op.x()), op.out(), is_loss ? 1 / static_cast<float>(parallel_.tensor) : 1)
        .set_accumulation(is_loss ? pb::Op::ADD_AFTER_FIRST : pb::Op::ADD);
  }

  // Capacity and balance are defined on whole sequences, so every rank learns all their choices.
  void Rewrite(const pb::ChooseExperts& op) {
    TensorId choices =
        ChooseExperts(b_, {Local(op.logits()), op.bias(), own_token_ids_}, b_.TypeOf(op.choices()).cols);
    for (const pb::Axis axis : {pb::TENSOR, pb::CONTEXT})
      choices = Communicate(b_, pb::Collective::ALL_REDUCE, axis, choices);
    local_[op.choices()] = choices;
  }

  void Rewrite(const pb::AssignRows& op) {
    const Assignment assigned = AssignRows(b_, Local(op.choices()), own_token_ids_,
                                           b_.TypeOf(op.demand()).cols, op.capacity(), op.load());
    local_.insert({{op.rows(), assigned.rows}, {op.demand(), assigned.demand}});
    route_.emplace(b_, assigned, op.capacity());
  }

  void Rewrite(const pb::Gate& op) {
    const Gating gating = Gate(b_, {Local(op.logits()), op.bias(), own_token_ids_}, Local(op.choices()),
                               Local(op.demand()), op.softmax_first(), op.losses() != kNoTensor);
    local_.insert({{op.weights(), gating.weights}, {op.losses(), gating.losses}});
  }

  void Rewrite(const pb::Permute& op) {
    local_[op.out()] = Route().Send(Permute(b_, Local(op.x()), Local(op.rows())));
  }

  void Rewrite(const pb::GroupedGemm& op) {
    local_[op.out()] = GroupedLinear(b_, Local(op.x()), Route().offsets(), op.matrices(), op.bias());
    Route().MarkScratch();
  }

  void Rewrite(const pb::Combine& op) {
    local_[op.out()] = Combine(b_, Route().Return(Local(op.y())), Local(op.rows()), Local(op.weights()));
    route_.reset();
  }

  ExpertRoute& Route() {
    if (!route_) throw std::logic_error("an op on sorted rows comes before their assignment");
    return *route_;
  }

  bool ResetsPositions() { return b_.module().spec.data.documents.reset_positions; }

  TensorId Local(TensorId id) const { return local_.at(id); }

  TensorId Reduce(TensorId partial) {
    return Communicate(b_, parallel_.sequence ? pb::Collective::REDUCE_SCATTER : pb::Collective::ALL_REDUCE,
                       pb::TENSOR, partial);
  }

  // The entries of a per-token column for the tokens that this rank has between the GEMMs.
  TensorId OwnTokens(TensorId column) {
    if (!parallel_.sequence) return column;
    Tensors& tensors = b_.tensors();
    const TensorId runs = tensors.Reshaped(column, parallel_.tensor_overlap ? kOverlapRuns : 1);
    return tensors.Reshaped(Copy(b_, tensors.ColumnShare(runs, pb::TENSOR, parallel_.tensor)),
                            b_.TypeOf(column).rows / parallel_.tensor);
  }

  Builder b_;
  const ParallelSpec& parallel_;
  pb::Axis tensor_axis_;
  std::unordered_map<TensorId, Units> units_;
  std::unordered_map<TensorId, TensorId> local_ = {{kNoTensor, kNoTensor}};
  std::unordered_map<TensorId, TensorId> separate_kv_;
  TensorId own_positions_ = kNoTensor;
  TensorId own_token_ids_ = kNoTensor;
  std::optional<ExpertRoute> route_;  // From a layer's assignment to its combination.
};

}  // namespace

void Shard(Module& module) {
  for (Weight& weight : module.weights) ShardWeight(module, weight);
  for (Graph* graph : {&module.stages.front().training, &module.stages.front().evaluation}) {
    Code sharded;
    Sharder sharder(module, sharded);
    for (const Instruction& instruction : graph->code) sharder.Rewrite(instruction);
    graph->code = std::move(sharded);
  }
}

}  // namespace mplan
