#include "runtime/kernels/update/cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "runtime/selftest/kernels/table.h"
#include "schema/checksum_columns.h"
#include "schema/owned_matrices.h"

namespace mplan {
namespace {

// As the compiler gives them to the case's weights.
void SetMaster(Case& c, auto& op, Shape shape) {
  const bool is_split = c.dtype == pb::BF16;
  op.set_master(is_split ? c.Normal(pb::I16, shape, 0, 5000) : c.Normal(pb::F32, shape, 0, 0.1F));
  if (c.dtype != pb::F32) op.set_weights(c.Normal(c.dtype, shape, 0, 0.1F));
  if (is_split) c.weights_of_remainders[op.master()] = op.weights();
}

}  // namespace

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
  shard.set_out(c.Poisoned(c.dtype == pb::BF16 ? pb::I16 : pb::F32, {1, 350}));
  c.weights_of_remainders[shard.out()] = c.Columns(bucket.weights(), int64_t{350} * member, 350);
  shard.set_shard_only(true);
}

pb::AdamW& AddAdamW(Case& c, int64_t count, bool skipped) {
  pb::AdamW& op = *c.AddOp().mutable_adam_w();
  const Shape shape{1, count};
  op.set_gradients(c.Normal(pb::F32, shape));
  op.set_state(c.State(
      {.updates = 3, .learning_rate = 0.05, .gradient_multiplier = 0.02F, .skipped = skipped ? 1 : 0}));
  SetMaster(c, op, shape);
  op.set_exp_avg(c.Normal(pb::F32, shape, 0, 0.01F));
  op.set_exp_avg_sq(c.Normal(pb::F32, shape, 1e-4F, 1e-5F));
  op.set_weight_decay(0.1F);
  op.set_beta1(0.9);
  op.set_beta2(0.95);
  op.set_epsilon(1e-4);
  return op;
}

namespace {

void StepStates(Case& c) {
  pb::Optimizer& optimizer = *c.plan.mutable_optimizer();
  optimizer.set_clip(1);
  optimizer.mutable_rate()->set_peak(1e-3);
  optimizer.mutable_rate()->set_decay(pb::LearningRate::COSINE);
  pb::PrepareUpdate& op = *c.AddOp().mutable_prepare_update();
  op.set_state(
      c.State({.step_samples = 8, .marks = {.decay_end = 1000}, .trained_samples = 320, .updates = 40}));
  op.set_squares(c.Normal(pb::F32, {1, 1}, 100));
  op.set_ignored(c.Normal(pb::F32, {1, 1}, 10));
}

// One norm lies far above its range, and one far below.
void NormRanges(Case& c) {
  c.plan.mutable_optimizer()->set_skip_sigmas(6);
  for (const double mean : {1.0, 20.0}) {
    pb::PrepareUpdate& op = *c.AddOp().mutable_prepare_update();
    op.set_state(c.State({.step_samples = 8, .norm_range = {.mean = mean, .variance = 0.25, .steps = 100}}));
    op.set_squares(c.Normal(pb::F32, {1, 1}, 100));
  }
}

// The results of a PrepareUpdate are the fields of a StepState.
std::string StateFaults(Device& gpu, const Case& c) {
  // A few units in the last place of the narrowest field.
  constexpr double kTolerance = 1e-6;
  BoundCase bound(gpu, c);
  std::string faults = FallbackOf(bound);
  const Image our_image = bound.Run();
  const Image their_image = bound.RunReference();
  for (const pb::Op& op : c.ops()) {
    const auto ours = c.First<StepState>(our_image, op.prepare_update().state());
    const auto theirs = c.First<StepState>(their_image, op.prepare_update().state());
    const auto compare = [&](std::string_view name, auto StepState::* field) {
      if (!IsNear(static_cast<double>(ours.*field), static_cast<double>(theirs.*field), kTolerance))
        faults += fmt::format("{} is {}, and the reference's is {}. ", name, ours.*field, theirs.*field);
    };
    compare("trained_samples", &StepState::trained_samples);
    compare("updates", &StepState::updates);
    compare("loss_scale", &StepState::loss_scale);
    compare("learning_rate", &StepState::learning_rate);
    compare("gradient_norm", &StepState::gradient_norm);
    compare("gradient_multiplier", &StepState::gradient_multiplier);
    compare("skipped", &StepState::skipped);
    if (ours.norm_range.above != theirs.norm_range.above ||
        !IsNear(ours.norm_range.variance, theirs.norm_range.variance, kTolerance))
      faults += "The gradient's range is not the reference's. ";
  }
  return faults;
}

// With betas of zero, the bias correction takes the logarithm of zero.
void Updates(Case& c) {
  AddAdamW(c, 100'003);
  pb::AdamW& memoryless = AddAdamW(c, 1003);
  memoryless.set_beta1(0);
  memoryless.set_beta2(0);
  memoryless.set_lr_factor(0.5);
}

void MuonUpdates(Case& c) {
  for (const auto& [count, skipped] :
       {std::pair(100'000, false), std::pair(1003, false), std::pair(1000, true)}) {
    const Shape shape{1, count};
    const pb::DType iterated = c.dtype == pb::F32 ? pb::F32 : pb::BF16;
    const TensorId state = c.State(
        {.updates = 3, .learning_rate = 0.05, .gradient_multiplier = 0.02F, .skipped = skipped ? 1 : 0});
    pb::MuonDirection& direction = *c.AddOp().mutable_muon_direction();
    direction.set_gradients(c.Normal(pb::F32, shape));
    direction.set_state(state);
    direction.set_momentum_buffer(c.Normal(pb::F32, shape, 0, 0.01F));
    direction.set_out(c.Poisoned(iterated, shape));
    direction.set_momentum(0.9);
    direction.set_nesterov(count % 2 == 0);
    pb::MuonUpdate& op = *c.AddOp().mutable_muon_update();
    op.set_gradients(c.Normal(pb::F32, shape));
    op.set_state(state);
    op.set_direction(c.Normal(iterated, shape));
    SetMaster(c, op, shape);
    op.set_momentum_buffer(c.Normal(pb::F32, shape, 0, 0.01F));
    op.set_momentum(0.9);
    op.set_weight_decay(0.1F);
    op.set_lr_factor(0.5);
  }
}

// The second of two shards, with a run before it and two runs of one row. The last op is between two
// intervals.
void LayerSquares(Case& c) {
  c.Join(pb::DATA, 1, 2);
  c.plan.mutable_logging()->set_norms_interval(3);
  const Shape shape{1, 300'001};
  for (const auto& [is_muon, updates] : {std::pair(false, 3), std::pair(true, 6), std::pair(false, 4)}) {
    pb::MeasureUpdate& op = *c.AddOp().mutable_measure_update();
    op.set_gradients(c.Normal(shape));
    op.set_state(c.State({.updates = updates, .learning_rate = 0.05, .gradient_multiplier = 0.02F}));
    SetMaster(c, op, shape);
    if (is_muon) {
      op.set_direction(c.Normal(shape));
    } else {
      op.set_exp_avg(c.Normal(c.dtype, shape, 0, 0.01F));
      op.set_exp_avg_sq(c.Normal(c.dtype, shape, 1e-4F, 1e-5F));
    }
    op.set_sums(c.Normal(pb::F32, {3, 3}));
    op.set_shard_axis(pb::DATA);
    for (const uint64_t end : {1000, 300'500, 310'000, 600'002}) op.add_ends(end);
    for (const uint32_t row : {0, 2, 1, 2}) op.add_rows(row);
    op.set_workspace(c.Workspace(MeasureUpdateWorkspaceBytes(op.rows_size())));
    op.set_weight(0.5);
    op.set_weight_decay(0.1F);
    op.set_lr_factor(2);
    op.set_beta1(0.9);
    op.set_beta2(0.95);
    op.set_epsilon(1e-4);
  }
}

// Wide and tall matrices, split in each way over two parts of three shards, and one of another owner.
void Iterations(Case& c) {
  c.Join(pb::TENSOR, 1, 2);
  pb::Orthogonalize& op = *c.AddOp().mutable_orthogonalize();
  op.set_x(c.Normal({6, 8200}));
  op.set_out(c.Poisoned({6, 8200}));
  op.add_axes(pb::TENSOR);
  op.set_parts(2);
  // Each term counts, and no step magnifies rounding.
  for (const float coefficient : {1.5F, 8.0F, 64.0F, 1.0F, -0.25F, 0.125F}) op.add_coefficients(coefficient);
  uint64_t offset = 0;
  int64_t bytes = 0;
  for (const auto& [split, rows, cols] :
       {std::tuple(pb::OwnedMatrices::ROWS, 48, 64), std::tuple(pb::OwnedMatrices::COLUMNS, 40, 72),
        std::tuple(pb::OwnedMatrices::WHOLE, 37, 91), std::tuple(pb::OwnedMatrices::ROWS, 8, 8),
        std::tuple(pb::OwnedMatrices::WHOLE, 1, 64)}) {
    pb::OwnedMatrices& matrices = *op.add_matrices();
    matrices.set_owner(op.matrices_size() != 4 ? 1 : 0);
    matrices.set_offset(offset);
    matrices.set_count(rows == 40 ? 1 : 2);
    matrices.set_rows(rows);
    matrices.set_cols(cols);
    matrices.set_split(split);
    matrices.set_shard_elements(8000);
    matrices.set_scale(3);
    offset += matrices.count() * rows * cols;
    bytes = std::max(bytes, NewtonSchulzWorkspace(matrices, op.parts(), ElementBytes(c.dtype)).bytes);
  }
  op.set_workspace(c.Workspace(bytes));
}

void BiasUpdates(Case& c) {
  for (const bool skipped : {false, true}) {
    pb::SignUpdate& op = *c.AddOp().mutable_sign_update();
    op.set_gradients(c.Normal(pb::F32, {1, 1003}));
    c.Set(op.gradients(), 0, 5, 0);
    op.set_state(c.State({.skipped = skipped ? 1 : 0}));
    op.set_weights(c.Normal(pb::F32, {1, 1003}));
    op.set_rate(0.1F);
  }
}

TensorId ZeroSums(Case& c, int64_t count) {
  const TensorId id = c.Poisoned(pb::I64, {1, count});
  for (int64_t col = 0; col < count; ++col) c.Set(id, 0, col, 0);
  return id;
}

// Every kind of update, each followed by a Checksum of all that it wrote.
void ChecksummedUpdates(Case& c) {
  const auto follow = [&c](auto& update, std::initializer_list<TensorId> saved) {
    update.set_checksums(ZeroSums(c, ChecksumColumns::kOfUpdate));
    for (const TensorId id : saved) {
      pb::Checksum& op = *c.AddOp().mutable_checksum();
      op.set_x(id);
      op.set_out(ZeroSums(c, 2));
      if (c.tensor(id).dtype() != pb::I16) continue;
      const TensorId out = op.out();
      pb::Checksum& of_weights = *c.AddOp().mutable_checksum();
      of_weights.set_x(update.weights());
      of_weights.set_out(out);
    }
  };
  for (const auto& [count, skipped] :
       {std::pair(2'500'000, false), std::pair(1003, false), std::pair(1000, true)}) {
    const Shape shape{1, count};
    for (const bool is_narrow : {false, true}) {
      pb::AdamW& adam = AddAdamW(c, count, skipped);
      if (is_narrow) {
        adam.set_exp_avg(c.Normal(pb::BF16, shape, 0, 0.01F));
        adam.set_exp_avg_sq(c.Normal(pb::BF16, shape, 1e-4F, 1e-5F));
      }
      follow(adam, {adam.master(), adam.exp_avg(), adam.exp_avg_sq()});
    }
    pb::MuonUpdate& muon = *c.AddOp().mutable_muon_update();
    muon.set_gradients(c.Normal(pb::F32, shape));
    muon.set_state(
        c.State({.learning_rate = 0.05, .gradient_multiplier = 0.02F, .skipped = skipped ? 1 : 0}));
    muon.set_direction(muon.gradients());
    muon.set_master(c.Normal(c.dtype == pb::BF16 ? pb::BF16 : pb::F32, shape));
    muon.set_momentum_buffer(c.Normal(pb::F32, shape));
    if (c.dtype == pb::F16) muon.set_weights(c.Normal(shape));
    follow(muon, {muon.master(), muon.momentum_buffer()});
    pb::SignUpdate& sign = *c.AddOp().mutable_sign_update();
    sign.set_gradients(muon.gradients());
    sign.set_state(muon.state());
    sign.set_weights(c.Normal(pb::F32, shape));
    sign.set_rate(0.1F);
    follow(sign, {sign.weights()});
  }
}

// The second of two shards and of two tensor ranks. The projection starts in the first shard, within a row.
// Each factor is a power of two or none, so the checksums must be the reference's.
void ClippedHeads(Case& c) {
  c.Join(pb::DATA, 1, 2);
  c.Join(pb::TENSOR, 1, 2);
  const Shape shape{1, 5000};
  for (const auto& [is_narrow, skipped] :
       {std::pair(false, false), std::pair(true, false), std::pair(false, true)}) {
    pb::ClipHeads& op = *c.AddOp().mutable_clip_heads();
    op.set_largest_scores(c.Normal(pb::F32, {1, 12}));
    for (const auto& [head, score] :
         {std::pair(0, 40.0), std::pair(7, 160.0), std::pair(10, 40.0), std::pair(11, 20.0)})
      c.Set(op.largest_scores(), 0, head, score);
    op.set_state(c.State({.skipped = skipped ? 1 : 0}));
    is_narrow ? op.set_master(c.Normal(pb::BF16, shape)) : SetMaster(c, op, shape);
    op.set_checksums(ZeroSums(c, ChecksumColumns::kOfUpdate));
    op.set_score_limit(10);
    op.set_shard_axis(pb::DATA);
    op.set_offset(4900);
    op.set_rows(48);
    op.set_cols(70);
    op.set_row_axis(pb::TENSOR);
    op.set_group_heads(2);
    op.set_group_rows(16);
    op.set_squared_rows(4);
  }
}

// What an update writes may differ from the reference's by rounding, and then so does its checksum.
std::string ChecksumFaults(Device& gpu, const Case& c) {
  using Columns = ChecksumColumns;
  using Sums = std::array<uint64_t, Columns::kOfUpdate>;
  BoundCase bound(gpu, c);
  std::string faults = FallbackOf(bound);
  const Image our_image = bound.Run();
  const Image their_image = bound.RunReference();
  Sums ours{};
  int saved = 0;
  for (const pb::Op& op : c.ops()) {
    if (op.has_checksum()) {
      if (c.tensor(op.checksum().x()).dtype() == pb::I16) continue;  // Its weights follow, into the same sum.
      if (c.First<uint64_t>(our_image, op.checksum().out()) != ours.at(Columns::kWritten + saved++))
        faults += fmt::format("The update before {} has another checksum of what it wrote. ", op.name());
      continue;
    }
    const TensorId id =
        std::max({op.adam_w().checksums(), op.muon_update().checksums(), op.sign_update().checksums()});
    ours = c.First<Sums>(our_image, id);
    saved = 0;
    auto theirs = c.First<Sums>(their_image, id);
    std::copy_n(ours.begin() + Columns::kWritten, Columns::kMostSaved, theirs.begin() + Columns::kWritten);
    if (ours != theirs)
      faults += fmt::format("The checksums of what {} read are not the reference's. ", op.name());
  }
  return faults;
}

}  // namespace

Checks UpdateChecks() {
  return {
      {"initialisation", kAllTypes, [](Case& c) { AddInitialize(c, 1); }},
      {"rate and clipping", {pb::F32}, StepStates, StateFaults},
      {"the gradient's range", {pb::F32}, NormRanges, StateFaults},
      {"AdamW", kAllTypes, Updates},
      {"Muon's direction and update", kAllTypes, MuonUpdates},
      // Seven results are rounded one after another.
      {"Muon's iteration", {pb::F32, pb::BF16}, Iterations, Expecting({.slack = 7})},
      {"norms of the layers", {pb::F32, pb::BF16}, LayerSquares},
      {"balancing biases", {pb::F32}, BiasUpdates},
      {"QK-clip", kAllTypes, ClippedHeads},
      {"the updates' checksums", kAllTypes, ChecksummedUpdates, ChecksumFaults},
  };
}

}  // namespace mplan
