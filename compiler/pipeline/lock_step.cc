// All ranks play their steps in lock step, one a tick, and the two passes of a step take half a tick each.
// Both ends of a message go into the group of transfers of one moment, so the ranks agree on one order of all
// transfers.

#include "compiler/pipeline/lock_step.h"

#include <algorithm>
#include <stdexcept>

namespace mplan {
namespace {

constexpr int kHalves = 2;
constexpr int kNever = -1;

class LockStep {
 public:
  LockStep(const ParallelSpec& parallel, const Order& order, const std::vector<StageBlocks>& stages,
           int micro_batches)
      : parallel_(parallel),
        order_(order),
        stages_(stages),
        ranks_(static_cast<int>(order.size())),
        micro_batches_(micro_batches),
        next_(ranks_),
        latest_start_(ranks_, kNever),
        made_(2 * stages.size() * micro_batches, kNever),
        timed_(ranks_) {}

  std::vector<std::vector<Launch>> Play() && {
    for (int rank = 0; rank < ranks_; ++rank) Gather(rank);
    for (bool moved = true; moved; now_ += kHalves) {
      moved = false;
      for (int rank = 0; rank < ranks_; ++rank) {
        if (!IsReady(rank)) continue;
        TakeStep(rank);
        moved = true;
      }
    }
    std::vector<std::vector<Launch>> launches(ranks_);
    for (int rank = 0; rank < ranks_; ++rank) {
      if (next_[rank] < order_[rank].size()) throw std::logic_error("the pipeline's order cannot be played");
      launches[rank] = InOrder(timed_[rank]);
    }
    return launches;
  }

 private:
  // At each moment, the transfers come before the pass.
  struct Timed {
    int place = 0;
    Launch launch;
  };
  static int BeforePass(int moment) { return 2 * moment; }
  static int AtPass(int moment) { return 2 * moment + 1; }

  static std::vector<Launch> InOrder(std::vector<Timed>& timed) {
    std::ranges::stable_sort(timed, {}, &Timed::place);
    std::vector<Launch> launches;
    launches.reserve(timed.size());
    for (size_t i = 0; i < timed.size(); ++i) {
      launches.push_back(timed[i].launch);
      launches.back().with_next &= i + 1 < timed.size() && timed[i + 1].place == timed[i].place;
    }
    return launches;
  }

  int StageOf(int rank, int chunk) const { return parallel_.StageOf(rank, chunk); }
  int RankOf(int stage) const { return parallel_.RankOf(stage); }
  const PhaseBlocks& BlocksOf(int stage, const Task& task) const { return stages_[stage].Of(task.phase); }
  static int Sender(int stage, const Task& task) {
    return task.phase == Phase::kForward ? stage - 1 : stage + 1;
  }
  size_t Key(int stage, const Task& task) const {
    return (static_cast<size_t>(stage) * micro_batches_ + task.micro_batch) * 2 +
           (task.phase == Phase::kForward ? 0 : 1);
  }

  // The first stage has nothing to wait for, so the others' gathers would only hold up its own.
  void Gather(int rank) {
    for (int chunk = 0; chunk < std::ssize(stages_) / ranks_; ++chunk) {
      const int block = stages_[StageOf(rank, chunk)].gather;
      const bool waits = rank == 0 && chunk > 0;
      if (block != kNoBlock)
        timed_[rank].push_back({waits ? BeforePass(1) : kNever, {Launch::kGather, block, 0, chunk}});
    }
  }

  bool IsReady(int rank) const {
    const auto has_input = [&](const Task& task) {
      const int stage = StageOf(rank, task.chunk);
      if (BlocksOf(stage, task).receive.empty()) return true;
      const int made = made_[Key(Sender(stage, task), task)];
      return made != kNever && made <= now_;
    };
    return next_[rank] < order_[rank].size() && std::ranges::all_of(order_[rank][next_[rank]], has_input);
  }

  // An input takes a slot, so it comes as late as lets the receiver's pass before hide it. A gradient has
  // its slot, and comes at once. A message that nothing can hide moves with the others of its tick.
  void Receive(int stage, const Task& task) {
    const int rank = RankOf(stage);
    const int sender = Sender(stage, task);
    const int made = made_[Key(sender, task)];
    int moment = now_;
    if (made <= latest_start_[rank]) moment = task.phase == Phase::kForward ? latest_start_[rank] : made;
    for (const int block : BlocksOf(sender, task).send)
      timed_[RankOf(sender)].push_back(
          {BeforePass(moment),
           {Launch::kSend, block, task.micro_batch, sender / ranks_, /*with_next=*/true}});
    for (const int block : BlocksOf(stage, task).receive)
      timed_[rank].push_back(
          {BeforePass(moment), {Launch::kReceive, block, task.micro_batch, task.chunk, /*with_next=*/true}});
  }

  void TakeStep(int rank) {
    const ScheduleStep& step = order_[rank][next_[rank]++];
    const auto computes = [&](const Task& task) {
      return BlocksOf(StageOf(rank, task.chunk), task).compute != kNoBlock;
    };
    const int length = std::ranges::count_if(step, computes) > 1 ? 1 : kHalves;
    int start = now_ - length;
    for (const Task& task : step) {
      const int stage = StageOf(rank, task.chunk);
      const PhaseBlocks& blocks = BlocksOf(stage, task);
      const bool is_last = task.micro_batch == micro_batches_ - 1;
      if (!blocks.receive.empty()) Receive(stage, task);
      if (computes(task)) {
        latest_start_[rank] = start += length;
        timed_[rank].push_back({AtPass(start),
                                {.block = blocks.compute,
                                 .micro_batch = task.micro_batch,
                                 .chunk = task.chunk,
                                 .uses_data = is_last && blocks.uses_data}});
      }
      if (is_last && blocks.reduce != kNoBlock)
        timed_[rank].push_back(
            {AtPass(start), {Launch::kReduce, blocks.reduce, task.micro_batch, task.chunk}});
      if (task.phase != Phase::kWeights) made_[Key(stage, task)] = start + length;
    }
  }

  const ParallelSpec& parallel_;
  const Order& order_;
  const std::vector<StageBlocks>& stages_;
  int ranks_;
  int micro_batches_;
  std::vector<size_t> next_;
  int now_ = 0;                    // In half ticks, as are the next two.
  std::vector<int> latest_start_;  // Of each rank's passes so far.
  std::vector<int> made_;          // When a pass's result is there.
  std::vector<std::vector<Timed>> timed_;
};

}  // namespace

std::vector<std::vector<Launch>> PlayInLockStep(const ParallelSpec& parallel, const Order& order,
                                                const std::vector<StageBlocks>& stages, int micro_batches) {
  return LockStep(parallel, order, stages, micro_batches).Play();
}

}  // namespace mplan
