#include "compiler/cost/pipeline_time.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>

#include "schema/bounds.h"
#include "schema/tensor.h"
#include "support/error.h"

namespace mplan {
namespace {

// A call on a side stream. It holds its processors from its launch on, also while it waits for its peers.
struct Beside {
  double launch = 0;
  double start = 0;
  double end = 0;
  Activity activity{};
};

// One pipeline rank's way through its calls.
struct Progress {
  size_t next = 0;
  size_t posted = 0;                       // Calls before this one have told their peers that they are ready.
  double now = 0;                          // Of the main stream.
  std::array<double, kMaxStreams> free{};  // When each side stream has finished.
  std::vector<Beside> running;             // They end after `now`.
};

// Calls are played in the order of their launches, as the verifier has proved that they can be.
class Simulation {
 public:
  Simulation(const std::vector<RankWork>& work, int micro_batches, const Efficiencies& efficiencies)
      : work_(work),
        efficiencies_(efficiencies),
        ranks_(static_cast<int>(work.size())),
        step_{.micro_batches = micro_batches},
        progress_(ranks_) {
    for (const RankWork& rank : work) step_.ranks.emplace_back().calls.reserve(rank.calls.size());
  }

  StepTime Run() && {
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank = 0; rank < ranks_; ++rank) {
        while (Advance(rank)) moved = true;
      }
    }
    for (int rank = 0; rank < ranks_; ++rank) {
      if (progress_[rank].next + 1 != work_[rank].calls.size())
        throw Error("pipeline rank {} never finishes a step; `mplan verify` says why", rank);
      Await(rank);
    }
    const double backward_end = Latest();
    for (int rank = 0; rank < ranks_; ++rank) {
      WaitUntil(rank, backward_end, Activity::kBubble);
      RunBlock(rank);
    }
    step_.seconds = Latest();
    for (int rank = 0; rank < ranks_; ++rank) {
      WaitUntil(rank, step_.seconds, Activity::kBubble);
      step_.breakdown.Add(step_.ranks[rank].breakdown, 1.0 / ranks_);
    }
    return std::move(step_);
  }

 private:
  double Latest() const { return std::ranges::max_element(progress_, {}, &Progress::now)->now; }

  void WaitUntil(int rank, double time, Activity activity) {
    double& now = progress_[rank].now;
    step_.ranks[rank].breakdown[activity] += std::max(0.0, time - now);
    now = std::max(now, time);
  }

  // Returns whether anything happened.
  bool Advance(int rank) {
    const RankWork& work = work_[rank];
    const size_t next = progress_[rank].next;
    if (next + 1 >= work.calls.size()) return false;
    if (work.messages.contains(work.calls[next].block)) return RunTransfers(rank);
    work.calls[next].stream == 0 ? RunBlock(rank) : RunCollectives(rank);
    return true;
  }

  // For the waits of the rank's next call. Until the peers of a transfer are ready, that is the bubble.
  void Await(int rank) {
    const size_t next = progress_[rank].next;
    for (const int back : work_[rank].calls[next].after) {
      if (back == 0) continue;
      const TimedCall& awaited = step_.ranks[rank].calls[next - back];
      if (awaited.detail == nullptr) WaitUntil(rank, awaited.start, Activity::kBubble);
      WaitUntil(rank, awaited.end, awaited.detail == nullptr ? Activity::kPipeline : Activity::kData);
    }
  }

  const BlockTime& TimeOf(int rank, const Call& call) {
    const Variant variant = call.VariantAmong(step_.micro_batches);
    const auto [entry, is_new] = step_.ranks[rank].blocks.try_emplace({call.block, variant});
    if (is_new) entry->second = work_[rank].time_block(call.block, variant);
    return entry->second;
  }

  const BlockTime& TimeOnMainStream(int rank, size_t index) {
    static const BlockTime no_time;
    const RankWork& work = work_[rank];
    const Call& call = work.calls[index];
    if (work.time_woven && index > 0 && work.calls[index - 1].woven) return no_time;
    if (!work.time_woven || !call.woven) return TimeOf(rank, call);
    const Call& second = work.calls[index + 1];
    const auto [entry, is_new] =
        step_.ranks[rank].woven.try_emplace({call.block, call.VariantAmong(step_.micro_batches), second.block,
                                             second.VariantAmong(step_.micro_batches)});
    if (is_new) entry->second = work.time_woven(call, second);
    return entry->second;
  }

  double InterferenceOf(const BlockTime& time) const {
    const double of_gemms = time.seconds > 0 ? time.breakdown[Activity::kGemm] / time.seconds : 0;
    return efficiencies_.InterferenceWith(of_gemms);
  }

  void RunBlock(int rank) {
    Await(rank);
    Progress& progress = progress_[rank];
    RankTime& timeline = step_.ranks[rank];
    const BlockTime& time = TimeOnMainStream(rank, progress.next);
    const Call& call = work_[rank].calls[progress.next++];
    const double start = progress.now;
    timeline.breakdown.Add(time.breakdown);
    progress.now += time.seconds;
    // Where several run at once, the first to start counts.
    std::ranges::sort(progress.running, {}, &Beside::launch);
    double counted = start;
    for (const Beside& beside : progress.running) {
      const double share =
          beside.activity == Activity::kPipeline ? efficiencies_.transfer_interference : InterferenceOf(time);
      const double from = std::max(counted, beside.launch);
      const double shared = std::max(0.0, std::min(beside.end - from, (progress.now - from) / (1 - share)));
      WaitUntil(rank, progress.now + share * shared, beside.activity);
      counted = std::max(counted, beside.end);
    }
    std::erase_if(progress.running, [&progress](const Beside& beside) { return beside.end <= progress.now; });
    timeline.calls.push_back({call, start, progress.now, &time});
  }

  double LaunchTime(int rank) const {
    const Progress& progress = progress_[rank];
    return std::max(progress.now, progress.free.at(work_[rank].calls[progress.next].stream));
  }

  // The rank's calls up to `end` are one piece of work on their stream.
  void RunBeside(int rank, size_t end, const Beside& beside, const BlockTime* detail) {
    Progress& progress = progress_[rank];
    progress.free.at(work_[rank].calls[progress.next].stream) = beside.end;
    progress.running.push_back(beside);
    for (; progress.next < end; ++progress.next)
      step_.ranks[rank].calls.push_back({work_[rank].calls[progress.next], beside.start, beside.end, detail});
  }

  void RunCollectives(int rank) {
    const size_t next = progress_[rank].next;
    const BlockTime& time = TimeOf(rank, work_[rank].calls[next]);
    const double start = LaunchTime(rank);
    RunBeside(rank, next + 1, {start, start, start + time.seconds, Activity::kData}, &time);
  }

  // A group of transfers moves once all its peers are ready. Sending and receiving go side by side.
  bool RunTransfers(int rank) {
    Progress& progress = progress_[rank];
    const std::vector<Call>& calls = work_[rank].calls;
    size_t end = progress.next + 1;
    while (calls[end - 1].with_next && end < calls.size()) ++end;
    const bool is_new = progress.posted < end;
    progress.posted = end;
    const double launch = LaunchTime(rank);
    std::map<std::deque<double>*, size_t> awaited;
    double sending = 0;
    double receiving = 0;
    for (size_t i = progress.next; i < end; ++i) {
      const Message& message = work_[rank].messages.at(calls[i].block);
      (message.sends ? sending : receiving) += message.seconds;
      if (message.peer == Message::kAlwaysReady) continue;
      if (is_new) postings_[{rank, message.peer, message.sends}].push_back(launch);
      ++awaited[&postings_[{message.peer, rank, !message.sends}]];
    }
    if (std::ranges::any_of(awaited, [](const auto& entry) { return entry.first->size() < entry.second; }))
      return is_new;
    double start = launch;
    for (const auto& [times, count] : awaited) {
      start = std::max(start, (*times)[count - 1]);
      times->erase(times->begin(), times->begin() + static_cast<std::ptrdiff_t>(count));
    }
    RunBeside(rank, end, {launch, start, start + std::max(sending, receiving), Activity::kPipeline}, nullptr);
    return true;
  }

  const std::vector<RankWork>& work_;
  const Efficiencies& efficiencies_;
  int ranks_;
  StepTime step_;
  std::vector<Progress> progress_;
  // When each end of the messages between two ranks became ready, oldest first.
  std::map<std::tuple<int, int, bool>, std::deque<double>> postings_;
};

}  // namespace

std::map<int, Message> MessagesOf(const pb::Program& table, const pb::Program& program, int rank,
                                  const Network& network) {
  std::map<int, Message> messages;
  for (int block = 0; block < program.blocks_size(); ++block) {
    if (!IsTransfer(program.blocks(block))) continue;
    const pb::Transfer& transfer = program.blocks(block).ops(0).transfer();
    messages[block] = {.peer = static_cast<int>(transfer.peer()),
                       .sends = transfer.sent() != kNoTensor,
                       .seconds = network.TransferSeconds(table, rank, transfer)};
  }
  return messages;
}

StepTime PlayStep(const std::vector<RankWork>& ranks, int micro_batches, const Efficiencies& efficiencies) {
  return Simulation(ranks, micro_batches, efficiencies).Run();
}

}  // namespace mplan
