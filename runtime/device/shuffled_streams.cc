#include "runtime/device/shuffled_streams.h"

#include <algorithm>
#include <deque>
#include <map>
#include <random>

#include "schema/operands.h"
#include "support/hash.h"
#include "support/units.h"

namespace mplan {
namespace {

// For each stream, the places of its kernels.
std::vector<std::deque<int>> Queues(const std::vector<StreamedKernel>& kernels) {
  std::map<int, std::deque<int>> by_stream;
  for (int index = 0; index < std::ssize(kernels); ++index) by_stream[kernels[index].stream].push_back(index);
  std::vector<std::deque<int>> queues;
  queues.reserve(by_stream.size());
  for (auto& entry : by_stream) queues.push_back(std::move(entry.second));
  return queues;
}

// A kernel awaits only earlier ones, so some queue can always go on.
void RunByPriority(const std::vector<StreamedKernel>& kernels, std::vector<std::deque<int>> queues) {
  std::vector<bool> done(kernels.size());
  const auto can_go_on = [&](const std::deque<int>& queue) {
    return !queue.empty() &&
           std::ranges::all_of(kernels[queue.front()].after, [&](int awaited) { return done[awaited]; });
  };
  for (size_t count = 0; count < kernels.size(); ++count) {
    std::deque<int>& queue = *std::ranges::find_if(queues, can_go_on);
    kernels[queue.front()].kernel.launch(nullptr);
    done[queue.front()] = true;
    queue.pop_front();
  }
}

class Lagging final : public SideStream {
 public:
  explicit Lagging(uint64_t seed) : random_(seed) {}

  void Enqueue(const Kernel& kernel) override {
    constexpr uint64_t kCatchesUpOneIn = 4;
    waiting_.push_back(&kernel);
    if (random_() % kCatchesUpOneIn == 0) AwaitAllBut(0);
  }

  void AwaitAllBut(int latest) override {
    for (; std::ssize(waiting_) > latest; waiting_.pop_front()) waiting_.front()->launch(nullptr);
  }

 private:
  std::mt19937_64 random_;
  std::deque<const Kernel*> waiting_;
};

}  // namespace

void SpoilWorkspace(const pb::Op& op, const Binding& binding, Kernel& kernel) {
  // All of a GEMM's would take longer than a small model's GEMM.
  static constexpr int64_t kMostBytes = kMiB / 4;
  for (const Operand& operand : Operands(op)) {
    if (operand.name() != "workspace") continue;
    kernel.launch = [workspace = binding[operand.tensor], launch = kernel.launch](Stream stream) {
      std::fill_n(workspace.data, std::min(workspace.bytes(), kMostBytes), std::byte{0xFF});
      launch(stream);
    };
  }
}

std::unique_ptr<SideStream> LaggingStream(uint64_t seed) { return std::make_unique<Lagging>(seed); }

std::function<void()> ShuffledSequence(std::vector<StreamedKernel> kernels, uint64_t seed) {
  for (const StreamedKernel& kernel : kernels) seed = Hash(kernel.name, seed);
  return [kernels = std::move(kernels), random = std::mt19937_64(seed)]() mutable {
    std::vector<std::deque<int>> queues = Queues(kernels);
    std::ranges::shuffle(queues, random);
    RunByPriority(kernels, std::move(queues));
  };
}

}  // namespace mplan
