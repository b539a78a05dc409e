// The ops that move values, within a rank and between ranks.

#include "compiler/ops/ops.h"

namespace mplan {
namespace {

// Halves that were just joined need no cut.
void Partition(pb::Split& op, Partitioner& p) {
  Builder& b = p.builder();
  const int64_t left_cols = p.OwnColumns(p.AsItIs(op.x()), static_cast<int64_t>(op.left_cols()));
  const std::optional<Halves> joined = JoinedFrom(b, op.x());
  const Halves halves =
      joined && b.TypeOf(joined->left).cols == left_cols ? *joined : Split(b, op.x(), left_cols);
  op.set_left(halves.left);
  op.set_right(halves.right);
}

void Differentiate(const pb::Split& op, Gradients& gradients) {
  const auto gradient_of = [&gradients](TensorId half) {
    TensorId gradient = gradients.Of(half);
    if (gradient == kNoTensor) Zero(gradients.builder(), gradient = gradients.NewFor(half));
    return gradient;
  };
  const TensorId d_left = gradient_of(op.left());
  const TensorId d_right = gradient_of(op.right());
  gradients.Give(op.x(), Concat(gradients.builder(), d_left, d_right));
}

void Partition(pb::Concat& op, Partitioner& p) {
  if (p.builder().ShardingOf(op.left()).kind != Sharding::kColumns) {
    op.set_left(p.WholeRows(op.left()));
    op.set_right(p.WholeRows(op.right()));
  }
  Build(p.builder(), op);
}

void Differentiate(const pb::Concat& op, Gradients& gradients) {
  Builder& b = gradients.builder();
  const auto [d_left, d_right] = Split(b, gradients.Of(op.out()), b.TypeOf(op.left()).cols);
  gradients.Give(op.left(), d_left);
  gradients.Give(op.right(), d_right);
}

void Differentiate(const pb::Copy& op, Gradients& gradients) {
  Builder& b = gradients.builder();
  b.Require(!op.sources().empty(), "takes a rank's tokens from a value that needs a gradient");
  pb::Copy backward = op;
  backward.set_x(gradients.Of(op.out()));
  backward.set_out(gradients.NewFor(op.x()));
  for (int tile = 0; tile < op.sources_size(); ++tile)
    backward.set_sources(static_cast<int>(op.sources(tile)), tile);
  *b.Emit().mutable_copy() = backward;
  gradients.Give(op.x(), backward.out());
}

void Differentiate(const pb::Collective& op, Gradients& gradients) {
  Builder& b = gradients.builder();
  // A Reshard changes no value, so its gradient is another.
  if (b.ShardingOf(op.x()) != b.ShardingOf(op.out())) {
    gradients.Give(op.x(), gradients.Of(op.out(), b.ShardingOf(op.x()).OfGradient()));
    return;
  }
  pb::Collective::Kind kind = op.kind();
  if (op.kind() == pb::Collective::ALL_GATHER) kind = pb::Collective::REDUCE_SCATTER;
  if (op.kind() == pb::Collective::REDUCE_SCATTER) kind = pb::Collective::ALL_GATHER;
  gradients.Give(op.x(), Communicate(b, kind, op.axis(), gradients.Of(op.out())));
}

// The rank's share of each chunk of the tokens.
TensorId OwnTokens(Builder& b, TensorId x, const Sharding& to) {
  Tensors& tensors = b.tensors();
  const int64_t members = b.Members(to.axis);
  const TensorId shares = tensors.ColumnShare(tensors.Reshaped(x, to.chunks), to.axis, members);
  Type type = b.TypeOf(x);
  type.rows /= members;
  const TensorId out = b.New(type, ".own");
  CopyInto(b, shares, tensors.Reshaped(out, to.chunks));
  return out;
}

}  // namespace

void Build(Builder& b, pb::Split& op) {
  Type left = b.TypeOf(op.x());
  Type right = left;
  left.cols = static_cast<int64_t>(op.left_cols());
  right.cols -= left.cols;
  b.Require(left.cols > 0 && right.cols > 0, "leaves one side no columns");
  std::vector<Sharding::Part>& later = right.sharding.parts;
  left.sharding.parts.clear();
  for (int64_t cols = 0; cols < left.cols && !later.empty(); later.erase(later.begin()))
    cols += left.sharding.parts.emplace_back(later.front()).own;
  op.set_left(b.New(left, ".left"));
  op.set_right(b.New(right, ".right"));
  *b.Emit().mutable_split() = op;
}

Halves Split(Builder& b, TensorId x, int64_t left_cols) {
  pb::Split op;
  op.set_x(x);
  op.set_left_cols(left_cols);
  Build(b, op);
  return {.left = op.left(), .right = op.right()};
}

Rules<pb::Split> RulesOf(const pb::Split& /*op*/) { return {Partition, Differentiate, Repeat::kNo}; }

void Build(Builder& b, pb::Concat& op) {
  Type type = b.TypeOf(op.left());
  const Type right = b.TypeOf(op.right());
  b.Require(type.rows == right.rows && type.sharding.kind == right.sharding.kind && type.offsets == kNoTensor,
            "joins values that are not held alike");
  type.cols += right.cols;
  type.sharding.parts.insert(type.sharding.parts.end(), right.sharding.parts.begin(),
                             right.sharding.parts.end());
  op.set_out(b.New(type));
  *b.Emit().mutable_concat() = op;
}

TensorId Concat(Builder& b, TensorId left, TensorId right) {
  pb::Concat op;
  op.set_left(left);
  op.set_right(right);
  Build(b, op);
  return op.out();
}

std::optional<Halves> JoinedFrom(Builder& b, TensorId x) {
  const pb::Op& maker = b.Maker(x).op;
  if (!maker.has_concat()) return std::nullopt;
  return Halves{.left = maker.concat().left(), .right = maker.concat().right()};
}

Rules<pb::Concat> RulesOf(const pb::Concat& /*op*/) { return {Partition, Differentiate, Repeat::kNo}; }

pb::Copy& CopyInto(Builder& b, TensorId x, TensorId out) {
  pb::Copy& op = *b.Emit().mutable_copy();
  op.set_x(x);
  op.set_out(out);
  return op;
}

TensorId Rearrange(Builder& b, TensorId x, int64_t rows, Tile tile,
                   const std::function<int64_t(int64_t, int64_t)>& source) {
  Type type = b.TypeOf(x);
  type.cols = type.rows * type.cols / rows;
  type.rows = rows;
  pb::Copy& op = CopyInto(b, x, b.New(type));
  op.set_tile_rows(tile.rows);
  op.set_tile_cols(tile.cols);
  for (int64_t row = 0; row < type.rows / tile.rows; ++row) {
    for (int64_t col = 0; col < type.cols / tile.cols; ++col) op.add_sources(source(row, col));
  }
  return op.out();
}

Rules<pb::Copy> RulesOf(const pb::Copy& /*op*/) { return {NotInModels, Differentiate, Repeat::kNo}; }

void CopyBeside(Builder& b, TensorId x, TensorId out) {
  CopyInto(b, x, out);
  b.Last().op.set_stream(IsOnHost(b.tensors().table(), out) ? kToHostStream : kFromHostStream);
}

void Zero(Builder& b, TensorId out) { b.Emit().mutable_zero()->set_out(out); }

Rules<pb::Zero> RulesOf(const pb::Zero& op) { return Derived(op); }

pb::Op& CommunicateInto(Builder& b, pb::Collective::Kind kind, pb::Axis axis, TensorId x, TensorId out) {
  pb::Op& emitted = b.Emit();
  pb::Collective& op = *emitted.mutable_collective();
  op.set_x(x);
  op.set_out(out);
  op.set_kind(kind);
  op.set_axis(axis);
  return emitted;
}

TensorId Communicate(Builder& b, pb::Collective::Kind kind, pb::Axis axis, TensorId x) {
  if (b.Members(axis) == 1) return x;
  Type type = b.TypeOf(x);
  if (kind == pb::Collective::ALL_GATHER) type.rows *= b.Members(axis);
  if (kind == pb::Collective::REDUCE_SCATTER) type.rows /= b.Members(axis);
  const TensorId out = b.New(type, "." + std::string(AxisName(axis)));
  CommunicateInto(b, kind, axis, x, out);
  return out;
}

TensorId Reshard(Builder& b, TensorId x, const Sharding& to) {
  const Sharding from = b.ShardingOf(x);
  if (from == to) return x;
  const auto goes = [&](Sharding::Kind here, Sharding::Kind there) {
    return from.kind == here && to.kind == there;
  };
  TensorId out = kNoTensor;
  if (goes(Sharding::kPartial, Sharding::kReplicated))
    out = Communicate(b, pb::Collective::ALL_REDUCE, from.axis, x);
  if (goes(Sharding::kPartial, Sharding::kRows))
    out = Communicate(b, pb::Collective::REDUCE_SCATTER, from.axis, x);
  if (goes(Sharding::kReplicated, Sharding::kRows)) out = OwnTokens(b, x, to);
  if (goes(Sharding::kRows, Sharding::kReplicated)) {
    out = Communicate(b, pb::Collective::ALL_GATHER, from.axis, x);
    b.Last().rematerialize = true;
  }
  b.Require(out != kNoTensor, "needs a value with other columns than the rank has");
  b.tensors().SetSharding(out, to);
  return out;
}

Rules<pb::Collective> RulesOf(const pb::Collective& /*op*/) {
  return {NotInModels, Differentiate, Repeat::kNo};
}
Rules<pb::Transfer> RulesOf(const pb::Transfer& op) { return Derived(op); }

}  // namespace mplan
