#include "runtime/launch/devices.h"

#include <ATen/Parallel.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "runtime/device/gpu_address.h"
#include "runtime/device/shuffled_streams.h"
#include "runtime/kernels/device_error.h"
#include "runtime/launch/host_limits.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

// What this process already holds once its GPU is open, at most. It is part of the plan's reserve.
constexpr int64_t kOpenContextBytes = kGiB;

int LocalRank(const Rank& rank, const RankInfo& rank_info) {
  return rank_info.local_rank >= 0
             ? rank_info.local_rank
             : rank_info.rank % static_cast<int>(rank.plan().placement().gpus_per_node());
}

int ChooseGpu(const Rank& rank, const RankInfo& rank_info, bool share_gpu) {
  const int visible = GpuCount();
  // A launcher may show each task only its own GPU. With none, opening it gives the reason.
  if (visible <= 1) return 0;
  const int local_rank = LocalRank(rank, rank_info);
  if (share_gpu || local_rank < visible) return local_rank % visible;
  throw DeviceError(
      "this node has more ranks than the {} GPUs that they can see; ask for a GPU for each rank, "
      "or compile with `cluster.gpus_per_node = {}`",
      visible, visible);
}

// The reserve is an estimate, so only an arena that cannot fit is refused.
void CheckGpuMemory(const Rank& rank, const Device& device, int ordinal, bool speaks) {
  const MemoryUse use = *device.Memory();
  const int64_t free = use.total_bytes - use.used_bytes;
  const auto arena = static_cast<int64_t>(rank.program().arena_bytes());
  const auto reserve = static_cast<int64_t>(rank.plan().reserve_bytes());
  if (free + std::min(use.used_bytes, kOpenContextBytes) >= arena + reserve && free >= arena) return;
  const std::string message = fmt::format(
      "GPU {} ({}) has {} of its {} free, and the plan needs an arena of {} and a reserve of {}; {}", ordinal,
      device.Name(), FormatBytes(free), FormatBytes(use.total_bytes), FormatBytes(arena),
      FormatBytes(reserve),
      use.total_bytes >= arena + reserve
          ? "end the other processes on it, which nvidia-smi lists"
          : fmt::format("compile it for this GPU, with `cluster.gpu_memory_gib = {}`",
                        use.total_bytes / kGiB));
  if (free < arena) throw DeviceError("{}", message);
  if (speaks) fmt::print(stderr, "mrun: warning: memory may run out: {}\n", message);
}

int FirstRankOnNode(const Rank& rank, const RankInfo& rank_info) {
  return std::max(0, rank.index() - std::max(0, rank_info.local_rank));
}

void CheckHostMemory(const Rank& rank, const RankInfo& rank_info, bool was_asked_for) {
  const pb::Plan& plan = rank.plan();
  const int first = FirstRankOnNode(rank, rank_info);
  int64_t needed = 0;
  for (int other = first; other < std::min(first + rank_info.local_count, WorldSize(plan)); ++other)
    needed +=
        static_cast<int64_t>(plan.programs(static_cast<int>(plan.placement().programs(other))).arena_bytes());
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (needed <= installed) return;
  throw Error(
      "{}the plan is too large for the CPU: it needs {} on this machine, which has {}{}",
      was_asked_for ? "" : "no GPU was found, and ", FormatBytes(needed), FormatBytes(installed),
      was_asked_for ? "" : "; run it on a node with GPUs (`--device cuda` says why none is found here)");
}

// Over its limit, a job is killed without a word.
void CheckJobMemory(const Rank& rank, const RankInfo& rank_info, bool on_gpus) {
  const std::string warning = CheckMemoryLimit(
      rank.plan(),
      {.first = FirstRankOnNode(rank, rank_info), .count = rank_info.local_count, .on_gpus = on_gpus}, "/");
  if (!warning.empty() && rank.index() == 0)
    fmt::print(stderr, "mrun: warning: host memory may run out: {}\n", warning);
}

// Before the GPU is opened, because pinned memory comes from the socket of the thread that asks for it.
void BindBesideGpu(const RankInfo& rank_info, int ordinal) {
  const int visible = GpuCount();
  if (visible == 0) return;
  std::vector<std::string> gpus(std::min(visible, std::max(rank_info.local_count, ordinal + 1)));
  for (int gpu = 0; gpu < std::ssize(gpus); ++gpu) gpus[gpu] = GpuAddress(gpu);
  if (const std::optional<Cpus> cpus = CpusBesideGpu(gpus, ordinal, AllowedCpus(), "/"))
    return BindToCpus(*cpus);
  // Calibration opens the device again and again.
  static bool has_warned = false;
  const bool launcher_binds = rank_info.launcher == Launcher::kSlurm || rank_info.launcher == Launcher::kMpi;
  if (!launcher_binds || rank_info.rank >= kMostSpeakers || std::exchange(has_warned, true)) return;
  fmt::print(
      stderr,
      "mrun: warning: rank {} may use too few of the cores beside GPU {}, which slows its copies; raise "
      "`job.cpus_per_task`, or start it with `srun --cpu-bind=none` or `mpirun --bind-to none`\n",
      rank_info.rank, ordinal);
}

// A machine with a driver has GPUs, and its user will be expecting one.
void WarnOfUnusableGpu() {
  if (access("/dev/nvidiactl", F_OK) != 0) return;
  try {
    GpuUuid(0);
  } catch (const Error& error) {
    fmt::print(stderr, "mrun: warning: training on the CPU: {}\n", error.what());
  }
}

// More threads than cores make every rank spin.
void ShareCores(const RankInfo& rank_info) {
  cpu_set_t allowed;
  if (rank_info.local_count == 1 || std::getenv("OMP_NUM_THREADS") != nullptr ||
      sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return;
  // Other launchers may have bound each rank to its share already.
  const int64_t shared =
      rank_info.launcher == Launcher::kLocal ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
  at::set_num_threads(
      static_cast<int>(std::clamp<int64_t>(shared / rank_info.local_count, 1, CPU_COUNT(&allowed))));
}

}  // namespace

ChosenDevice ChooseDevice(const Rank& rank, const RankInfo& rank_info, const DeviceRequest& request) {
  if (request.kind.empty() ? GpuCount() == 0 && !request.share_gpu : request.kind == "cpu") {
    CheckHostMemory(rank, rank_info, !request.kind.empty());
    CheckJobMemory(rank, rank_info, /*on_gpus=*/false);
    if (request.kind.empty() && rank_info.rank == 0) WarnOfUnusableGpu();
    ShareCores(rank_info);
    return {.device = request.stream_seed ? OpenShufflingCpu(*request.stream_seed) : OpenCpu()};
  }
  const int ordinal = ChooseGpu(rank, rank_info, request.share_gpu);
  BindBesideGpu(rank_info, ordinal);
  ChosenDevice chosen{.device = OpenGpu(ordinal), .gpu_uuid = GpuUuid(ordinal)};
  CheckGpuMemory(rank, *chosen.device, ordinal, /*speaks=*/rank_info.rank < kMostSpeakers);
  CheckJobMemory(rank, rank_info, /*on_gpus=*/true);
  return chosen;
}

void WarnOfHiddenGpus(const RankInfo& rank_info) {
  if (rank_info.launcher != Launcher::kSlurm || rank_info.local_count == 1 || GpuCount() > 1) return;
  fmt::print(
      stderr,
      "mrun: warning: each task sees only its own GPU, so NCCL may fail or leave NVLink unused; ask for "
      "`--gpus-per-node={}` instead of `--gpus-per-task`, or give srun `--gpu-bind=none` or "
      "`--gres-flags=allow-task-sharing`\n",
      rank_info.local_count);
}

}  // namespace mplan
