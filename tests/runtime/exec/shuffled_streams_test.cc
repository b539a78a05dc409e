#include "runtime/device/shuffled_streams.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "runtime/exec/executor.h"
#include "runtime/kernels/step_state.h"
#include "schema/state.h"
#include "tests/compiler/plans.h"

namespace mplan {
namespace {

constexpr uint64_t kSeeds = 12;

// Peers that mirror this rank, so that each result depends on all of its input. They take only fp32.
class Peers final : public Collectives {
 public:
  Kernel Bind(const pb::Collective& /*op*/, View x, View out) override {
    const auto launch = [x, out](Stream) {
      std::vector<float> result(out.elements());
      for (int64_t i = 0; i < std::max(x.elements(), out.elements()); ++i)
        result[i % out.elements()] += x.As<float>()[i % x.elements()];
      std::ranges::copy(result, out.As<float>());
    };
    return {.launch = launch, .capturable = false};
  }
  // What arrives depends on all that was sent before.
  void Exchange(pb::Axis /*axis*/, std::span<const P2pOp> messages, Stream /*stream*/) override {
    for (const P2pOp& message : messages) {
      for (float& value : std::span(message.tensor.As<float>(), message.tensor.elements())) {
        echo_ = std::fmod(echo_ + (message.sends ? value : 0.37F), 1.0F);
        if (!message.sends) value = echo_;
      }
    }
  }
  void Poll() override {}

 private:
  float echo_ = 0;
};

// The bytes of rank 0's gradients after each of two first steps, whose tokens differ.
std::string Gradients(const pb::Plan& plan, const std::unique_ptr<Device>& device) {
  const Rank rank(plan, 0);
  Peers peers;
  const Executor executor(rank, *device, &peers);
  const int micro_batches = *TrainingMicroBatchCounts(plan).begin();
  std::vector<int64_t> ids(size_t{plan.training().micro_batch()} * micro_batches);
  std::vector<int32_t> tokens(ids.size() * (plan.training().seq_length() + 1));
  std::string bytes;
  for (const uint32_t step : {1, 2}) {
    executor.EnqueueSetUp();
    *executor[FindState(rank.program(), kStepState)].As<StepState>() = {.step_samples = std::ssize(ids)};
    std::ranges::generate(tokens, [random = std::mt19937(step)]() mutable { return random() % 50; });
    executor.EnqueueTraining(
        {.micro_batches = micro_batches, .tokens = tokens.data(), .sample_ids = ids.data()});
    for (const pb::Bucket& bucket : rank.program().buckets()) {
      const View gradients = executor[bucket.gradients()];
      bytes.append(reinterpret_cast<const char*>(gradients.data), gradients.bytes());
    }
  }
  return bytes;
}

bool SomeSeedChanges(const pb::Plan& plan, const std::string& expected) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    if (Gradients(plan, OpenShufflingCpu(seed)) != expected) return true;
  }
  return false;
}

TEST(ShuffledStreams, OnlyAMissingWaitChangesTheGradients) {
  pb::Plan plan = TinyPlan(
      "model.layers=1 cluster.gpus_per_node=2 parallel.tensor=2 parallel.tensor_overlap=true "
      "train.precision=fp32 train.global_batch=2 train.micro_batch=2");
  const std::string expected = Gradients(plan, OpenCpu());
  EXPECT_FALSE(SomeSeedChanges(plan, expected));
  int needed = 0;
  for (pb::Block& block : *plan.mutable_programs(0)->mutable_blocks()) {
    for (pb::Op& op : *block.mutable_ops()) {
      const auto waits = std::exchange(*op.mutable_after(), {});
      const std::string fault = waits.empty() ? "" : FaultOf(plan);
      // The head's input is gathered again into the bytes that still hold it, so that race changes no value.
      if (!fault.empty() && fault.find("`logits.tp`") == std::string::npos) {
        ++needed;
        EXPECT_TRUE(SomeSeedChanges(plan, expected)) << fault;
      }
      *op.mutable_after() = waits;
    }
  }
  EXPECT_GT(needed, 10);
}

TEST(ShuffledStreams, SoDoesAWaitThatIsMissingFromACall) {
  pb::Plan plan = TinyPlan(
      "model.layers=4 cluster.gpus_per_node=4 parallel.pipeline=2 parallel.virtual_stages=2 "
      "train.precision=fp32 train.global_batch=4");
  const std::string expected = Gradients(plan, OpenCpu());
  EXPECT_FALSE(SomeSeedChanges(plan, expected));
  pb::Program& program = *plan.mutable_programs(0);
  int needed = 0;
  for (pb::Call& call : UnfoldTraining(plan, program)) {
    // The update's waits are for what no later op of this test reads.
    if (call.after().empty() || RunsOnce(program.blocks(static_cast<int>(call.block())))) continue;
    const auto waits = std::exchange(*call.mutable_after(), {});
    ++needed;
    EXPECT_TRUE(SomeSeedChanges(plan, expected)) << FaultOf(plan);
    *call.mutable_after() = waits;
  }
  EXPECT_GT(needed, 4);
}

TEST(ShuffledStreams, ASeedRepeatsItsOrdersAndKeepsEachWait) {
  const auto orders = [](uint64_t seed) {
    std::string log;
    const auto kernel = [&log](char name, int stream, std::vector<int> after) {
      return StreamedKernel{.kernel = {.launch = [&log, name](Stream) { log += name; }},
                            .stream = stream,
                            .after = std::move(after)};
    };
    const std::function<void()> run =
        ShuffledSequence({kernel('a', 0, {}), kernel('b', 1, {0}), kernel('c', 0, {}), kernel('d', 2, {}),
                          kernel('e', 0, {1})},
                         seed);
    std::vector<std::string> all;
    for (int call = 0; call < 64; ++call) {
      run();
      all.push_back(std::exchange(log, {}));
    }
    return all;
  };
  const std::vector<std::string> all = orders(1);
  EXPECT_EQ(all, orders(1));
  EXPECT_NE(all, orders(2));
  EXPECT_EQ(std::set(all.begin(), all.end()),
            (std::set<std::string>{"acbed", "acdbe", "abced", "dabce", "dacbe"}));
}

}  // namespace
}  // namespace mplan
