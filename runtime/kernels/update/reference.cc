#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <vector>

#include "runtime/kernels/random.h"
#include "runtime/kernels/reference/arena.h"
#include "runtime/kernels/split_master.h"
#include "runtime/kernels/update/clipped_rows.h"
#include "runtime/kernels/update/owned_places.h"
#include "runtime/kernels/update/rounding.h"
#include "runtime/kernels/update_rule.h"
#include "schema/checksum_columns.h"
#include "schema/segments.h"

namespace mplan::reference {
namespace {

// What is kept in fp32 has been updated in place.
void KeepIfNarrow(const Arena& arena, TensorId id, const at::Tensor& updated, int64_t update, Rounded what) {
  if (arena[id].scalar_type() == at::kFloat) return;
  const at::Tensor rounded = updated.cpu().clone();
  auto* const values = rounded.data_ptr<float>();
  RandomBits noise{};
  for (int64_t i = 0; i < rounded.numel(); ++i) {
    if (i % kRoundingGroup == 0)
      noise = RoundingNoise(arena.rank().plan().data().seed(), update, what, i / kRoundingGroup);
    values[i] = RoundStochastically(values[i], noise, static_cast<int>(i % kRoundingGroup));
  }
  arena.Store(id, rounded);
}

bool IsSplit(const auto& op, const Arena& arena) { return arena[op.master()].scalar_type() == at::kShort; }

// In fp32. It is the arena's own tensor where the master has that type.
at::Tensor MasterOf(const auto& op, const Arena& arena) {
  if (!IsSplit(op, arena)) return arena.Float(op.master());
  const at::Tensor master = arena.Float(op.weights());
  master.view(at::kInt).add_(arena[op.master()]);
  return master;
}

// Stores one half of each value, by the type of `id`.
void StoreHalf(const Arena& arena, TensorId id, const at::Tensor& master) {
  const bool remainders = arena[id].scalar_type() == at::kShort;
  const at::Tensor half = master.to(at::kCPU, at::kFloat, false, /*copy=*/true);
  for (float& value : std::span(half.data_ptr<float>(), half.numel()))
    value = remainders ? static_cast<float>(Split(value).remainder) : Split(value).weight;
  arena.Store(id, half);
}

void KeepMaster(const auto& op, const Arena& arena, const at::Tensor& master, int64_t update) {
  if (IsSplit(op, arena)) {
    for (const TensorId id : {op.master(), op.weights()}) StoreHalf(arena, id, master);
    return;
  }
  KeepIfNarrow(arena, op.master(), master, update, Rounded::kWeights);
  if (op.weights() != kNoTensor) arena.Store(op.weights(), master);
}

// Runs an update of `saved`, the master weights and then the state, unless the step is skipped.
void Checked(const auto& op, const Arena& arena, std::initializer_list<TensorId> saved, const auto& update) {
  const at::Tensor master = arena[*saved.begin()];
  const bool is_split = master.scalar_type() == at::kShort;
  const auto add = [&](int column) {
    if (op.checksums() == kNoTensor) return;
    std::vector<uint64_t> sums;
    for (const TensorId id : saved) sums.push_back(ChecksumOf(arena[id]));
    if (is_split) sums.front() += ChecksumOf(arena[op.weights()]);
    arena.AddChecksums(op.checksums(), column, sums);
  };
  add(ChecksumColumns::kRead);
  if (op.checksums() != kNoTensor) {
    const uint64_t rounded =
        ChecksumOf(is_split ? arena[op.weights()] : master,
                   op.weights() != kNoTensor ? arena[op.weights()].scalar_type() : at::kFloat);
    arena.AddChecksums(op.checksums(), ChecksumColumns::kRounded, {&rounded, 1});
  }
  if (const StepState state = arena.LoadState(op.state()); state.skipped == 0) update(state);
  add(ChecksumColumns::kWritten);
}

// In place. A bucket may be the whole model, so the denominator takes the memory of the gradients.
void StepAdamW(const auto& op, const StepState& state, double rate, const at::Tensor& gradients,
               const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq, const at::Tensor& master) {
  const auto bias_correction = [&state](double beta) {
    return static_cast<float>(1 / (1 - std::pow(beta, static_cast<double>(state.updates))));
  };
  exp_avg.lerp_(gradients, 1 - op.beta1());
  exp_avg_sq.mul_(op.beta2()).addcmul_(gradients, gradients, 1 - op.beta2());
  const at::Tensor& denominator =
      gradients.copy_(exp_avg_sq).mul_(bias_correction(op.beta2())).sqrt_().add_(op.epsilon());
  master.mul_(1 - rate * op.weight_decay())
      .addcdiv_(exp_avg, denominator, -rate * bias_correction(op.beta1()));
}

// Of matrices [count, rows, cols]. Each result is rounded to the type, as a GPU stores it.
at::Tensor NewtonSchulz(const pb::Orthogonalize& op, at::Tensor x, at::ScalarType type) {
  const auto stored = [type](const at::Tensor& value) { return value.to(type).to(at::kFloat); };
  const bool is_tall = x.size(1) > x.size(2);
  if (is_tall) x = x.mT();
  x = stored(x / x.square().sum({1, 2}, /*keepdim=*/true).sqrt().clamp_min(kLeastMuonNorm));
  for (int step = 0; step < op.coefficients_size(); step += 3) {
    const at::Tensor gram = stored(x.bmm(x.mT()));
    const at::Tensor polynomial =
        stored(gram.baddbmm(gram, gram, op.coefficients(step + 1), op.coefficients(step + 2)));
    x = stored(x.baddbmm(polynomial, x, op.coefficients(step)));
  }
  return is_tall ? x.mT() : x;
}

}  // namespace

void Run(const pb::MuonDirection& op, const Arena& arena) {
  const StepState state = arena.LoadState(op.state());
  if (state.skipped != 0) {
    arena[op.out()].zero_();
    return;
  }
  const at::Tensor gradients = arena.Float(op.gradients()) * state.gradient_multiplier;
  const at::Tensor mean = arena.Float(op.momentum_buffer()).lerp(gradients, 1 - op.momentum());
  arena.Store(op.out(), op.nesterov() ? gradients.lerp_(mean, op.momentum()) : mean);
}

void Run(const pb::Orthogonalize& op, const Arena& arena) {
  const at::Tensor x = arena[op.x()];
  const at::Tensor out = arena[op.out()].zero_().view(-1);
  for (const pb::OwnedMatrices& matrices : op.matrices()) {
    if (!Owns(arena.rank(), op, matrices)) continue;
    const MatrixPlaces places = PlacesOf(op, matrices, x.size(0), x.size(1));
    const MatrixSides sides = SidesOf(matrices, op.parts());
    std::vector<int64_t> list(places.count * sides.elements());
    for (int64_t i = 0; i < std::ssize(list); ++i)
      list[i] = places.Of(i / sides.elements(), i % sides.elements());
    const at::Tensor index = at::from_blob(list.data(), {std::ssize(list)}, at::kLong).to(arena.device());
    const at::Tensor whole = x.view(-1).index_select(0, index).view({places.count, sides.rows, sides.cols});
    const at::Tensor result = NewtonSchulz(op, whole.to(at::kFloat), x.scalar_type()) * matrices.scale();
    for (int64_t copy = 0; copy < places.copies(); ++copy)
      out.index_copy_(0, index + copy * places.part_stride(), result.to(x.scalar_type()).reshape(-1));
  }
}

void Run(const pb::MuonUpdate& op, const Arena& arena) {
  Checked(op, arena, {op.master(), op.momentum_buffer()}, [&](const StepState& state) {
    const at::Tensor mean =
        arena.Float(op.momentum_buffer())
            .lerp_(arena.Float(op.gradients()) * state.gradient_multiplier, 1 - op.momentum());
    const double rate = state.learning_rate * (op.has_lr_factor() ? op.lr_factor() : 1);
    const at::Tensor master =
        MasterOf(op, arena).mul_(1 - rate * op.weight_decay()).sub_(arena.Float(op.direction()), rate);
    KeepMaster(op, arena, master, state.updates);
    KeepIfNarrow(arena, op.momentum_buffer(), mean, state.updates, Rounded::kExpAvg);
  });
}

void Run(const pb::PrepareUpdate& op, const Arena& arena) {
  StepState state = arena.LoadState(op.state());
  const pb::Plan& plan = arena.rank().plan();
  const double share = op.ignored() != kNoTensor ? CountedShare(state, plan.training().seq_length(),
                                                                arena[op.ignored()].item<float>())
                                                 : 1;
  PrepareUpdate(MakeUpdateRule(plan.optimizer()), arena[op.squares()].item<float>(), state, share);
  arena.StoreState(op.state(), state);
}

void Run(const pb::AdamW& op, const Arena& arena) {
  Checked(op, arena, {op.master(), op.exp_avg(), op.exp_avg_sq()}, [&](const StepState& state) {
    const at::Tensor exp_avg = arena.Float(op.exp_avg());
    const at::Tensor exp_avg_sq = arena.Float(op.exp_avg_sq());
    const at::Tensor master = MasterOf(op, arena);
    StepAdamW(op, state, state.learning_rate * (op.has_lr_factor() ? op.lr_factor() : 1),
              arena.Float(op.gradients()) * state.gradient_multiplier, exp_avg, exp_avg_sq, master);
    KeepMaster(op, arena, master, state.updates);
    KeepIfNarrow(arena, op.exp_avg(), exp_avg, state.updates, Rounded::kExpAvg);
    KeepIfNarrow(arena, op.exp_avg_sq(), exp_avg_sq, state.updates, Rounded::kExpAvgSq);
  });
}

void Run(const pb::MeasureUpdate& op, const Arena& arena) {
  const StepState state = arena.LoadState(op.state());
  if (!MeasuresNorms(state, static_cast<int64_t>(arena.rank().plan().logging().norms_interval()))) return;
  const double rate = state.learning_rate * op.lr_factor();
  const int64_t count = arena[op.master()].numel();
  const int64_t start = arena.rank().Coordinate(op.shard_axis()) * count;
  const at::Tensor master = MasterOf(op, arena);
  int64_t begin = 0;
  for (int run = 0; run < op.ends_size(); ++run) {
    const int64_t end = std::clamp<int64_t>(static_cast<int64_t>(op.ends(run)) - start, 0, count);
    const auto part = [&](TensorId id) {
      return arena[id].slice(1, begin, end).to(at::kFloat, false, /*copy=*/true);
    };
    const at::Tensor gradients = part(op.gradients()) * state.gradient_multiplier;
    const at::Tensor weights = master.slice(1, begin, end);
    const at::Tensor updated = weights.clone();
    if (op.direction() != kNoTensor) {
      updated.mul_(1 - rate * op.weight_decay()).sub_(part(op.direction()), rate);
    } else {
      StepAdamW(op, state, rate, gradients.clone(), part(op.exp_avg()), part(op.exp_avg_sq()), updated);
    }
    int column = 0;
    for (const at::Tensor& values : {gradients, weights, updated - weights})
      arena[op.sums()][op.rows(run)][column++].add_(values.square().sum(), op.weight());
    begin = end;
  }
}

void Run(const pb::ClipHeads& op, const Arena& arena) {
  if (arena.LoadState(op.state()).skipped != 0) return;
  const at::Tensor scores = arena[op.largest_scores()].cpu();
  if (scores.le(op.score_limit()).all().item<bool>()) return;
  const at::Tensor master = MasterOf(op, arena);
  const ClippedRows rows = ClippedRowsOf(op, arena.rank(), master.numel());
  const uint64_t before = ChecksumOf(master);
  for (int64_t row = rows.FirstRow(); row < rows.EndRow(); ++row) {
    const float factor = rows.Factor(scores.data_ptr<float>(), row);
    if (factor == 1) continue;
    const auto part = [&](const at::Tensor& flat) {
      return flat.slice(1, rows.StartOf(row), rows.StartOf(row + 1));
    };
    part(master).mul_(factor);
    if (IsSplit(op, arena)) continue;
    part(arena[op.master()]).copy_(part(master));
    if (op.weights() != kNoTensor) part(arena[op.weights()]).copy_(part(master));
  }
  if (IsSplit(op, arena)) KeepMaster(op, arena, master, /*update=*/0);
  if (op.checksums() == kNoTensor) return;
  const uint64_t change = ChecksumOf(MasterOf(op, arena)) - before;
  arena.AddChecksums(op.checksums(), ChecksumColumns::kWritten, {&change, 1});
}

void Run(const pb::SignUpdate& op, const Arena& arena) {
  Checked(op, arena, {op.weights()},
          [&](const StepState&) { arena[op.weights()].sub_(arena[op.gradients()].sign(), op.rate()); });
}

void Run(const pb::Initialize& op, const Arena& arena) {
  const Rank& rank = arena.rank();
  std::vector<float> values(arena[op.out()].numel());
  for (const Segment& segment :
       Segments(rank, rank.program().buckets(static_cast<int>(op.bucket())), op.shard_only())) {
    const pb::Parameter& parameter = rank.plan().parameters(segment.parameter);
    for (int64_t i = 0; i < segment.count; ++i) {
      const int64_t index = segment.LogicalIndex(i, static_cast<int64_t>(parameter.cols()));
      const float draw = (parameter.uniform() ? RandomUniform : RandomNormal)(parameter.key(), index);
      values.at(segment.offset + i) = parameter.mean() + parameter.deviation() * draw;
    }
  }
  const at::Tensor all = at::from_blob(values.data(), {std::ssize(values)}, at::kFloat);
  const at::ScalarType type = arena[op.out()].scalar_type();
  type == at::kBFloat16 || type == at::kShort ? StoreHalf(arena, op.out(), all) : arena.Store(op.out(), all);
}

}  // namespace mplan::reference
