#include "schema/host_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "schema/phases.h"
#include "schema/rank.h"
#include "schema/schedule.h"
#include "schema/segments.h"
#include "schema/state.h"
#include "schema/tensor.h"
#include "support/units.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

// Allowances for a rank's code, its plan and its small buffers. On a GPU, that is also CUDA's, cuDNN's and
// NCCL's.
constexpr int64_t kLibraryBytesOnGpu = 4 * kGiB;
constexpr int64_t kLibraryBytesOnCpu = 512 * kMiB;
// These two follow the recorder's ring and the table cache's threads.
constexpr double kCapturedBatches = 3;
constexpr size_t kTablesAtOnce = 2;
// While a table is built. A sample's number is held wide and narrow at once.
constexpr double kTableBytesPerDocument = 4.5;
constexpr double kTableBytesPerSample = 12;
constexpr double kBlendBytesPerSample = 2;
constexpr double kIndexBytesPerDocument = 20;
// For a dataset whose files are out of sight.
constexpr double kAssumedTokensPerDocument = 500;

// Far beyond any node, and small enough to add up.
int64_t AsBytes(double bytes) { return bytes > 0 ? static_cast<int64_t>(std::min(bytes, 1e18)) : 0; }

double ArenaBytesOnHost(const pb::Program& program, bool on_gpus) {
  return static_cast<double>(program.host_arena_bytes() + (on_gpus ? 0 : program.arena_bytes()));
}

// A flag can switch on any hook that the plan holds.
double CaptureBytes(const pb::Plan& plan, const pb::Program& program) {
  double largest = 0;
  double all = 0;
  for (const pb::Block& block : program.blocks()) {
    for (const pb::Op& op : block.ops()) {
      if (!op.has_deliver()) continue;
      const auto bytes = static_cast<double>(SpanBytes(program.tensors(static_cast<int>(op.deliver().x()))));
      largest = std::max(largest, bytes);
      all += bytes;
    }
  }
  if (all == 0 || !plan.has_capture()) return 0;
  const int micro_batches =
      std::max(*TrainingMicroBatchCounts(plan).rbegin(), MicroBatches(plan, plan.training().eval_samples()));
  return std::max(largest, std::min(kCapturedBatches * micro_batches * all,
                                    static_cast<double>(plan.capture().host_bytes())));
}

double SizeOf(fs::path dataset, const char* ending) {
  if (dataset.empty()) return 0;
  if (dataset.extension() == ".bin" || dataset.extension() == ".idx") dataset.replace_extension();
  std::error_code failure;
  const uintmax_t size = file_size(dataset += ending, failure);
  return failure ? 0 : static_cast<double>(size);
}

// Whole epochs are ordered, however few samples the run takes. So the files' sizes matter most.
double TableBytes(const pb::Plan& plan, const fs::path& dataset, double samples) {
  const double length = plan.training().seq_length();
  const double token_bytes = plan.training().vocab() > UINT16_MAX + 1 ? 4 : 2;
  const double tokens = SizeOf(dataset, ".bin") / token_bytes;
  if (tokens == 0)
    return samples * (kTableBytesPerSample + length / kAssumedTokensPerDocument * kTableBytesPerDocument);
  return std::ceil(samples * length / tokens) *
         (SizeOf(dataset, ".idx") / kIndexBytesPerDocument * kTableBytesPerDocument +
          tokens / length * kTableBytesPerSample);
}

// A table that is built becomes a mapped file, which the kernel can drop. So only those being built count.
double SampleOrderBytes(const pb::Plan& plan, int ranks, const PathExpander& expand) {
  const pb::Data& data = plan.data();
  if (data.paths().empty()) return 0;
  const double samples =
      std::accumulate(data.requested_samples().begin(), data.requested_samples().end(), 0.0);
  const double weights = std::accumulate(data.weights().begin(), data.weights().end(), 0.0);
  const bool is_weighted = data.weights_size() == data.paths_size() && weights > 0;
  std::vector<int64_t> tables;
  for (int i = 0; i < data.paths_size(); ++i) {
    const double share = is_weighted ? data.weights(i) / weights : 1.0 / data.paths_size();
    tables.push_back(AsBytes(TableBytes(plan, expand(data.paths(i)), share * samples)));
  }
  std::ranges::sort(tables, std::greater());
  tables.resize(std::min(tables.size(), kTablesAtOnce * ranks));
  return std::accumulate(tables.begin(), tables.end(), samples * kBlendBytesPerSample);
}

double ShareOfCheckpoint(const Rank& rank) {
  double bytes = 0;
  for (const pb::Bucket& bucket : rank.program().buckets()) {
    const auto [begin, end] = SavedRange(rank, bucket);
    bytes += static_cast<double>((end - begin) * SavedBytesPerElement(rank.program(), bucket));
  }
  return bytes;
}

}  // namespace

int64_t HostArenaBytes(const pb::Plan& plan) {
  return static_cast<int64_t>(
      std::ranges::max_element(plan.programs(), {}, &pb::Program::host_arena_bytes)->host_arena_bytes());
}

int64_t HeldHostBytes(const pb::Plan& plan, int first, int count, bool on_gpus) {
  double bytes = 0;
  for (int index = first; index < std::min(first + count, WorldSize(plan)); ++index) {
    const Rank rank(plan, index);
    bytes += ArenaBytesOnHost(rank.program(), on_gpus);
    if (WritesCheckpoints(plan)) bytes += ShareOfCheckpoint(rank);
  }
  return AsBytes(bytes);
}

std::string HostEstimate::Describe() const {
  std::vector<std::string> parts;
  for (const auto& [bytes, use] :
       {std::pair(arenas, "arenas"), std::pair(checkpoint, "a checkpoint"), std::pair(capture, "capture"),
        std::pair(libraries, "libraries"), std::pair(sample_order, "building the sample order")}) {
    if (bytes > 0) parts.push_back(fmt::format("{} for {}", FormatBytes(bytes), use));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

HostEstimate EstimateHostMemory(const pb::Plan& plan, int ranks, bool on_gpus, const PathExpander& expand) {
  double arena = 0;
  double capture = 0;
  for (const pb::Program& program : plan.programs()) {
    arena = std::max(arena, ArenaBytesOnHost(program, on_gpus));
    capture = std::max(capture, CaptureBytes(plan, program));
  }
  const double snapshot = WritesCheckpoints(plan) ? static_cast<double>(SnapshotBytes(plan)) : 0;
  return {.arenas = AsBytes(ranks * arena),
          .checkpoint = AsBytes(ranks * snapshot),
          .capture = AsBytes(ranks * capture),
          .libraries = ranks * (on_gpus ? kLibraryBytesOnGpu : kLibraryBytesOnCpu),
          .sample_order = AsBytes(SampleOrderBytes(plan, ranks, expand))};
}

}  // namespace mplan
