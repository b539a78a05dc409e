#include "runtime/selftest/kernels/setup_ops.h"

#include <cmath>

namespace mplan {

void AddInitialize(Case& c, int member) {
  c.Join(pb::TENSOR, member, 2);
  c.Join(pb::DATA, member, 2);
  pb::Bucket& bucket = *c.program().add_buckets();
  bucket.set_weights(c.Poisoned({1, 700}));
  bucket.set_shard_axis(pb::DATA);
  for (const bool by_rows : {true, false}) {
    pb::Piece& piece = *bucket.add_pieces();
    piece.set_parameter(c.plan.parameters_size());
    piece.set_offset(by_rows ? 3 : 300);
    piece.set_rows(by_rows ? 10 : 19);
    piece.set_cols(by_rows ? 26 : 13);
    piece.set_row_axis(by_rows ? pb::TENSOR : pb::AXIS_NONE);
    piece.set_col_axis(by_rows ? pb::AXIS_NONE : pb::TENSOR);
    pb::Parameter& parameter = *c.plan.add_parameters();
    parameter.set_rows(19);
    parameter.set_cols(26);
    parameter.set_mean(by_rows ? 0 : 0.5);
    parameter.set_deviation(0.25);
    parameter.set_key(by_rows ? 7 : 8);
    parameter.set_uniform(by_rows == (member == 0));
  }
  c.AddOp().mutable_initialize()->set_out(bucket.weights());
  pb::Initialize& shard = *c.AddOp().mutable_initialize();
  shard.set_out(c.Poisoned(pb::F32, {1, 350}));
  shard.set_shard_only(true);
}

void AddRopeTable(Case& c, Shape shape) {
  pb::RopeTable& op = *c.AddOp().mutable_rope_table();
  op.set_out(c.Poisoned(shape));
  for (int i = 0; i < shape.cols; i += 2)
    op.add_frequencies(std::pow(1e4F, static_cast<float>(-i) / static_cast<float>(shape.cols)));
}

void AddSplitBatch(Case& c, int64_t length) {
  const int members = GroupSize(c.plan, pb::CONTEXT);
  pb::SplitBatch& op = *c.AddOp().mutable_split_batch();
  op.set_samples(c.Normal(pb::I32, {3, length + 1}, 25000, 5000));
  op.set_sample_ids(c.Ids(pb::I64, 3, int64_t{1} << 33));
  const Shape column{3 * length / members, 1};
  op.set_tokens(c.Poisoned(pb::I32, column));
  op.set_labels(c.Poisoned(pb::I32, column));
  op.set_positions(c.Poisoned(pb::I32, column));
  op.set_token_ids(c.Poisoned(pb::I64, column));
  op.set_context_axis(pb::CONTEXT);
}

void AddFindDocuments(Case& c, int64_t length, int64_t vocab) {
  const int members = GroupSize(c.plan, pb::CONTEXT);
  pb::FindDocuments& op = *c.AddOp().mutable_find_documents();
  op.set_samples(c.Poisoned(pb::I32, {3, length + 1}));
  for (int64_t cell = 0; cell < 3 * (length + 1); ++cell)
    c.Set(op.samples(), cell % 3, cell / 3, static_cast<double>(c.random()() % vocab));
  op.set_positions(c.Poisoned(pb::I32, {3 * length / members, 1}));
  op.set_ends(c.Poisoned(pb::F32, {3 * length / members, 1}));
  op.set_end_token(1);
  op.set_context_axis(pb::CONTEXT);
}

void AddCopyOfTiles(Case& c, Shape tile) {
  pb::Copy& copy = *c.AddOp().mutable_copy();
  copy.set_out(c.Poisoned({20 * tile.rows, 15 * tile.cols}));
  c.gap = 8;
  copy.set_x(c.Normal({50 * tile.rows, 6 * tile.cols}));
  copy.set_tile_rows(tile.rows);
  copy.set_tile_cols(tile.cols);
  for (int i = 0; i < 300; ++i) copy.add_sources(i * 7 % 300);
}

}  // namespace mplan
