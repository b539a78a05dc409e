#include "runtime/train/corruption.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "runtime/kernels/checksum.h"
#include "runtime/kernels/device_error.h"
#include "runtime/kernels/update_rule.h"
#include "runtime/train/model_state.h"
#include "schema/checksums.h"
#include "schema/state.h"

namespace mplan {
namespace {

using Columns = ChecksumColumns;

// A factor has only as many different rows as its values' period.
uint64_t KnownProductChecksum(int64_t size) {
  std::array<std::array<float, kKnownB.size()>, kKnownA.size()> products{};
  for (size_t a = 0; a < kKnownA.size(); ++a) {
    for (size_t b = 0; b < kKnownB.size(); ++b) {
      int32_t sum = 0;
      for (int64_t k = 0; k < size; ++k)
        sum += static_cast<int32_t>(kKnownA[(a * size + k) % kKnownA.size()] *
                                    kKnownB[(b * size + k) % kKnownB.size()]);
      products[a][b] = static_cast<float>(sum);
    }
  }
  std::array<uint64_t, kKnownA.size()> of_rows{};
  for (size_t a = 0; a < kKnownA.size(); ++a) {
    for (int64_t col = 0; col < size; ++col)
      of_rows[a] += ChecksumTerm(products[a][col % kKnownB.size()], col);
  }
  uint64_t checksum = 0;
  for (int64_t row = 0; row < size; ++row) checksum += of_rows[row % kKnownA.size()];
  return checksum;
}

std::string DescribeBucket(const pb::Plan& plan, const pb::Bucket& bucket) {
  const std::string& first = plan.parameters(static_cast<int>(bucket.pieces(0).parameter())).name();
  return fmt::format("the bucket that starts with `{}`", first);
}

// Only weights that have a whole master beside them are summed on their own.
bool DiffersFromMaster(const uint64_t* row, int expected) {
  return row[Columns::kOwn + 1] > 0 && row[Columns::kOwn] != row[expected];
}

// What a GPU and the host compute to the same bits.
auto ExactFields(const StepState& state) {
  const RateMarks& marks = state.marks;
  return std::tuple(state.step_samples, marks.warmup_end, marks.decay_start, marks.decay_end, marks.reached,
                    state.trained_samples, state.updates, state.loss_scale, state.clean_streak,
                    state.overflow_credit, state.norm_range.steps, state.norm_range.above, state.skipped);
}

// A GPU fuses products with sums, and has a cosine of its own.
bool IsNear(double found, double expected, double size) {
  return found == expected || std::abs(found - expected) <= 1e-6 * size;
}

}  // namespace

CorruptionChecks::CorruptionChecks(const Resources& run)
    : run_(run),
      program_(run.rank.program()),
      tables_(run.executor[FindState(program_, kChecksums)]),
      axes_(ChecksumAxes(program_.buckets())),
      owners_written_(program_.buckets_size()),
      known_product_(KnownProductChecksum(run.rank.plan().training().known_product())) {
  for (uint64_t*& copy : copies_)
    copy = reinterpret_cast<uint64_t*>(run.device.AllocateHost(tables_.bytes()));
  written_ = SumsOfState();
}

// Between steps, the tables are free to work in.
CorruptionChecks::Sums CorruptionChecks::SumsOfState() const {
  uint64_t* const copy = copies_.front();
  std::fill_n(copy, tables_.elements(), 0);
  run_.device.Copy(tables_.data, copy, tables_.bytes());
  const auto cell = [](int bucket, size_t saved) { return size_t{Columns::kCount} * bucket + 2 * saved; };
  for (int bucket = 0; bucket < program_.buckets_size(); ++bucket) {
    const std::vector<TensorId> tensors = SavedTensors(program_.buckets(bucket));
    for (size_t saved = 0; saved < tensors.size(); ++saved)
      run_.device.AddChecksum(run_.executor[tensors[saved]], tables_.As<uint64_t>() + cell(bucket, saved));
    if (run_.executor[tensors.front()].dtype == pb::I16)
      run_.device.AddChecksum(ShareOfWeights(run_.rank, run_.executor, program_.buckets(bucket)),
                              tables_.As<uint64_t>() + cell(bucket, 0));
  }
  run_.device.Copy(copy, tables_.data, tables_.bytes());
  run_.device.Synchronize();
  Sums sums(program_.buckets_size());
  for (int bucket = 0; bucket < program_.buckets_size(); ++bucket) {
    for (int saved = 0; saved <= program_.buckets(bucket).state_size(); ++saved)
      sums[bucket].push_back(copy[cell(bucket, saved)]);
  }
  return sums;
}

void CorruptionChecks::EnqueueFetch(int64_t step) const {
  run_.device.Copy(copies_.at(step % copies_.size()), tables_.data, tables_.bytes());
}

void CorruptionChecks::CheckStep(int64_t step) {
  const uint64_t* const table = copies_.at(step % copies_.size());
  const auto row = [table](int index) { return table + int64_t{Columns::kCount} * index; };
  if (row(program_.buckets_size())[Columns::kWhole] != known_product_)
    Refuse(step, "a matrix product whose answer is known came out wrong");
  for (int bucket = 0; bucket < program_.buckets_size(); ++bucket) {
    if (program_.buckets(bucket).gradients() == kNoTensor) {
      RequireUnchanged(step, bucket, 0, row(bucket)[Columns::kOwn]);
    } else {
      for (size_t saved = 0; saved < written_[bucket].size(); ++saved) {
        RequireUnchanged(step, bucket, saved, row(bucket)[Columns::kRead + saved]);
        written_[bucket][saved] = row(bucket)[Columns::kWritten + saved];
      }
    }
    CheckWeights(step, bucket, table);
  }
}

void CorruptionChecks::CheckWeights(int64_t step, int bucket, const uint64_t* table) {
  const pb::Bucket& held = program_.buckets(bucket);
  const bool is_frozen = held.gradients() == kNoTensor;
  const uint64_t* const own = table + int64_t{Columns::kCount} * bucket;
  const int expected = is_frozen ? Columns::kOwn : Columns::kRounded;
  const auto name = [&] { return DescribeBucket(run_.rank.plan(), held); };
  if (DiffersFromMaster(own, expected))
    Refuse(step, fmt::format("its weights differ from their master copy, in {}", name()));
  if (held.shard_axis() == pb::AXIS_NONE) return;

  const int64_t axis = std::ranges::find(axes_, held.shard_axis()) - axes_.begin();
  const uint64_t* const owners = own + (axis + 1) * (program_.buckets_size() + 1) * Columns::kCount;
  const uint64_t read = owners[is_frozen ? Columns::kOwn : Columns::kRead];
  const std::optional<uint64_t> written =
      std::exchange(owners_written_[bucket], owners[is_frozen ? Columns::kOwn : Columns::kWritten]);
  // Then an owner is at fault, and says so itself.
  if (DiffersFromMaster(owners, expected) || read != written.value_or(read)) return;
  const uint64_t gathers = own[Columns::kWhole + 1];
  if (gathers == 0 || own[Columns::kWhole] != owners[expected] * gathers)
    Refuse(step, fmt::format("the weights that it gathered differ from their owners', in {}", name()));
}

void CorruptionChecks::CheckScalars(int64_t step, StepState before, const StepState& after,
                                    double counted_share) const {
  const UpdateRule rule = MakeUpdateRule(run_.rank.plan().optimizer());
  // The squares are a float, so this gives them back exactly.
  const double scaled_norm = after.gradient_norm * before.loss_scale * counted_share;
  StepState& expected = before;
  PrepareUpdate(rule, static_cast<float>(scaled_norm * scaled_norm), expected, counted_share);
  const NormRange& range = expected.norm_range;
  const double top_rate = std::max({rule.peak_rate, expected.marks.reached, expected.learning_rate});
  if (ExactFields(after) != ExactFields(expected) ||
      !IsNear(after.learning_rate, expected.learning_rate, top_rate) ||
      !IsNear(after.gradient_multiplier, expected.gradient_multiplier, expected.gradient_multiplier) ||
      !IsNear(after.norm_range.mean, range.mean, range.mean) ||
      !IsNear(after.norm_range.variance, range.variance, range.variance))
    Refuse(step, "the counts, the rate or the loss scale changed in memory");
}

void CorruptionChecks::CheckState(int64_t step) const {
  const Sums sums = SumsOfState();
  for (int bucket = 0; bucket < program_.buckets_size(); ++bucket) {
    for (size_t saved = 0; saved < sums[bucket].size(); ++saved)
      RequireUnchanged(step, bucket, saved, sums[bucket][saved]);
  }
}

void CorruptionChecks::RequireUnchanged(int64_t step, int bucket, size_t saved, uint64_t found) const {
  if (found == written_[bucket][saved]) return;
  const pb::Bucket& held = program_.buckets(bucket);
  const std::string what =
      saved > 0 ? fmt::format("the optimizer's `{}`", held.state(static_cast<int>(saved) - 1).name())
      : held.gradients() == kNoTensor ? "the frozen weights"
                                      : "the master weights";
  Refuse(step, fmt::format("{} changed in memory, in {}", what, DescribeBucket(run_.rank.plan(), held)));
}

void CorruptionChecks::Refuse(int64_t step, const std::string& finding) const {
  throw DeviceError("silent corruption at step {} on its {}: {}; nothing from this step on is saved", step,
                    run_.device.Name(), finding);
}

}  // namespace mplan
