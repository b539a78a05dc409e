#include "compiler/passes/state/owners.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <span>

#include "compiler/ops/ops.h"
#include "schema/owned_matrices.h"

namespace mplan {
namespace {

// Like matrices are multiplied as one batch, whose scratch memory this bounds.
constexpr int64_t kBatchElements = int64_t{1} << 26;

// The ranks that hold a bucket between them. An owner's number has a digit for each axis, in this order.
struct Holders {
  enum Digit : uint8_t { kShards, kCopies, kParts };

  Holders(const Module& module, const BucketClass& kind, pb::Axis shard_axis) {
    const Replicas replicas = ReplicasOf(kind);
    axes = {shard_axis, shard_axis == pb::AXIS_NONE ? replicas.all : replicas.across_instances,
            TensorAxisOf(kind)};
    std::ranges::transform(axes, sizes.begin(), [&](pb::Axis axis) { return GroupSize(module.plan, axis); });
  }

  int64_t count() const { return sizes[kShards] * sizes[kCopies] * sizes[kParts]; }

  std::array<pb::Axis, 3> axes{};
  std::array<int64_t, 3> sizes{};
};

using Matrices = std::vector<pb::OwnedMatrices>;

// One for each matrix. The boxes of a matrix's pieces lie above each other, and the iteration does not depend
// on the order of its rows.
Matrices MatricesOf(const BucketContents& contents, const pb::Bucket& bucket) {
  Matrices matrices;
  auto piece = bucket.pieces().begin();
  for (const Weight* weight : contents.weights) {
    for (size_t index = 0; index < weight->pieces.size(); ++index, ++piece) {
      if (!weight->continues[index]) {
        pb::OwnedMatrices& matrix = matrices.emplace_back();
        matrix.set_offset(piece->offset());
        matrix.set_count(1);
        matrix.set_cols(piece->cols());
        if (piece->row_axis() != pb::AXIS_NONE) matrix.set_split(pb::OwnedMatrices::ROWS);
        if (piece->col_axis() != pb::AXIS_NONE) matrix.set_split(pb::OwnedMatrices::COLUMNS);
      }
      matrices.back().set_rows(matrices.back().rows() + piece->rows());
    }
  }
  return matrices;
}

double FlopsOf(std::span<const pb::OwnedMatrices> matrices, int64_t parts) {
  double flops = 0;
  for (const pb::OwnedMatrices& matrix : matrices) flops += SidesOf(matrix, parts).StepFlops();
  return flops;
}

// What one owner does in a round.
struct Job {
  size_t bucket = 0;  // Its place in the round.
  std::span<const pb::OwnedMatrices> matrices;
  double flops = 0;
};

// Starts with a job for each bucket, and halves the longest while an owner is left.
std::vector<Job> DealJobs(const std::vector<Matrices>& buckets, const Holders& holders) {
  const int64_t parts = holders.sizes[Holders::kParts];
  std::vector<Job> jobs;
  jobs.reserve(buckets.size());
  for (const Matrices& matrices : buckets) jobs.push_back({jobs.size(), matrices, FlopsOf(matrices, parts)});
  while (std::ssize(jobs) < holders.count()) {
    Job& longest = *std::ranges::max_element(jobs, {}, &Job::flops);
    if (longest.matrices.size() == 1) break;
    size_t kept = 1;
    double flops = FlopsOf(longest.matrices.first(1), parts);
    for (; kept + 1 < longest.matrices.size(); ++kept) {
      const double more = FlopsOf(longest.matrices.subspan(kept, 1), parts);
      if (2 * flops + more > longest.flops) break;
      flops += more;
    }
    const Job rest = {longest.bucket, longest.matrices.subspan(kept), longest.flops - flops};
    longest = {longest.bucket, longest.matrices.first(kept), flops};
    jobs.push_back(rest);
  }
  return jobs;
}

void AddJob(pb::Orthogonalize& op, const Job& job, int64_t owner, int64_t shard_elements) {
  pb::OwnedMatrices* batch = nullptr;
  for (const pb::OwnedMatrices& matrix : job.matrices) {
    const auto room = static_cast<uint64_t>(
        std::min(kMostOwnedMatrices, kBatchElements / SidesOf(matrix, op.parts()).elements()));
    if (batch != nullptr && batch->count() < room && batch->rows() == matrix.rows() &&
        batch->cols() == matrix.cols() && batch->split() == matrix.split() &&
        batch->offset() + batch->count() * batch->rows() * batch->cols() == matrix.offset()) {
      batch->set_count(batch->count() + 1);
      continue;
    }
    batch = &(*op.add_matrices() = matrix);
    batch->set_owner(owner);
    batch->set_shard_elements(shard_elements);
  }
}

// From a row for each owner to a row from each holder, by one all-to-all for each axis, or back.
class Exchange {
 public:
  Exchange(Builder& b, const Holders& holders) : b_(b), holders_(holders) {}

  // Leaves the rows in the order of the parts, then the shards, then the copies.
  TensorId ToOwners(TensorId rows) {
    for (const auto digit : {Holders::kShards, Holders::kCopies})
      rows = Transposed(AllToAll(rows, digit), holders_.sizes.at(digit));
    return AllToAll(rows, Holders::kParts);
  }

  TensorId FromOwners(TensorId rows) {
    rows = AllToAll(rows, Holders::kParts);
    for (const auto digit : {Holders::kCopies, Holders::kShards})
      rows = AllToAll(Transposed(rows, holders_.count() / holders_.sizes.at(digit)), digit);
    return rows;
  }

 private:
  TensorId AllToAll(TensorId rows, Holders::Digit digit) {
    return Communicate(b_, pb::Collective::ALL_TO_ALL, holders_.axes.at(digit), rows);
  }

  // The first digit of a row's number, which has so many values, becomes the last.
  TensorId Transposed(TensorId rows, int64_t leading) {
    const int64_t rest = holders_.count() / leading;
    if (leading == 1 || rest == 1) return rows;
    return Rearrange(b_, rows, holders_.count(), {1, b_.TypeOf(rows).cols},
                     [&](int64_t row, int64_t) { return row % leading * rest + row / leading; });
  }

  Builder& b_;
  const Holders& holders_;
};

TensorId StartOfRow(Tensors& tensors, TensorId rows, size_t row, int64_t elements) {
  return tensors.Columns(tensors.Reshaped(rows, 1), static_cast<int64_t>(row) * tensors.TypeOf(rows).cols,
                         elements);
}

// Owners that have no job get zeros.
TensorId RowsForOwners(Builder& b, const std::vector<Job>& jobs, const std::vector<TensorId>& shares,
                       int64_t owners) {
  if (owners == 1) return shares.front();
  Type type = {b.TypeOf(shares.front()).dtype, owners, 0};
  int64_t filled = 0;
  for (const Job& job : jobs) {
    type.cols = std::max(type.cols, b.TypeOf(shares[job.bucket]).cols);
    filled += b.TypeOf(shares[job.bucket]).cols;
  }
  const TensorId rows = b.New(type);
  if (filled < owners * type.cols) Zero(b, rows);
  for (size_t owner = 0; owner < jobs.size(); ++owner) {
    const TensorId share = shares[jobs[owner].bucket];
    CopyInto(b, share, StartOfRow(b.tensors(), rows, owner, b.TypeOf(share).cols));
  }
  return rows;
}

}  // namespace

// Buckets of like cost share a round, so that few owners wait long.
std::vector<Round> UpdateRounds(const Module& module, const std::vector<BucketContents>& contents,
                                const std::vector<pb::Bucket>& buckets) {
  std::vector<Round> rounds;
  std::map<bool, std::vector<std::pair<double, size_t>>> by_holders;
  for (size_t index = 0; index < buckets.size(); ++index) {
    const BucketClass& kind = contents[index].kind;
    if (NeedsWholeMatrices(kind)) {
      const int64_t parts = Holders(module, kind, buckets[index].shard_axis()).sizes[Holders::kParts];
      by_holders[kind.of_experts].emplace_back(FlopsOf(MatricesOf(contents[index], buckets[index]), parts),
                                               index);
    } else if (!kind.frozen) {
      rounds.push_back({index});
    }
  }
  for (auto& [of_experts, costs] : by_holders) {
    std::ranges::sort(costs, std::greater{});
    const size_t first = costs.front().second;
    const int64_t owners = Holders(module, contents[first].kind, buckets[first].shard_axis()).count();
    for (int64_t i = 0; i < std::ssize(costs); ++i) {
      if (i % owners == 0) rounds.emplace_back();
      rounds.back().push_back(costs[i].second);
    }
  }
  return rounds;
}

std::vector<TensorId> OrthogonalizeOnOwners(Builder& b, const Round& round,
                                            const std::vector<BucketContents>& contents,
                                            const std::vector<pb::Bucket>& buckets,
                                            const std::vector<TensorId>& directions) {
  Tensors& tensors = b.tensors();
  const BucketClass& kind = contents[round.front()].kind;
  const Holders holders(b.module(), kind, buckets[round.front()].shard_axis());
  // Ranks with the same shard each send a part of it.
  const pb::Axis copies = holders.axes[Holders::kCopies];
  std::vector<TensorId> shares;
  std::vector<Matrices> matrices;
  for (size_t i = 0; i < round.size(); ++i) {
    shares.push_back(tensors.ColumnShare(directions[i], copies, holders.sizes[Holders::kCopies]));
    matrices.push_back(MatricesOf(contents[round[i]], buckets[round[i]]));
  }
  const std::vector<Job> jobs = DealJobs(matrices, holders);
  Exchange exchange(b, holders);
  b.Named(NameInBucket(round.front(), "to_owners"));

  pb::Orthogonalize op;
  op.set_x(exchange.ToOwners(RowsForOwners(b, jobs, shares, holders.count())));
  for (const pb::Axis axis : holders.axes) {
    if (b.Members(axis) > 1) op.add_axes(axis);
  }
  op.set_parts(holders.sizes[Holders::kParts]);
  for (size_t owner = 0; owner < jobs.size(); ++owner)
    AddJob(op, jobs[owner], static_cast<int64_t>(owner), b.TypeOf(shares[jobs[owner].bucket]).cols);
  kind.group->optimizer.orthogonalize(op);
  const Type type = b.TypeOf(op.x());
  int64_t bytes = 0;
  for (const pb::OwnedMatrices& batch : op.matrices())
    bytes = std::max(bytes, NewtonSchulzWorkspace(batch, op.parts(), ElementBytes(type.dtype)).bytes);
  op.set_out(b.Named(NameInBucket(round.front(), "orthogonalize")).New(type));
  op.set_workspace(b.Workspace(bytes));
  *b.Emit().mutable_orthogonalize() = op;

  b.Named(NameInBucket(round.front(), "from_owners"));
  const TensorId rows = exchange.FromOwners(op.out());
  // An owner leaves zeros for the others' matrices, so the sum of a bucket's rows is exact.
  std::vector<TensorId> results(round.size(), kNoTensor);
  for (size_t owner = 0; owner < jobs.size(); ++owner) {
    TensorId& sum = results[jobs[owner].bucket];
    const TensorId row = StartOfRow(tensors, rows, owner, b.TypeOf(shares[jobs[owner].bucket]).cols);
    sum = sum == kNoTensor ? row : Add(b, sum, row);
  }
  for (TensorId& result : results)
    result = tensors.Reshaped(Communicate(b, pb::Collective::ALL_GATHER, copies, result), 1);
  return results;
}

}  // namespace mplan
