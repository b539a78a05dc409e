#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/launch/heartbeat_link.h"
#include "runtime/launch/stragglers.h"

namespace mplan {

// Each has its own thread, so a save in the background does not hold up the training.
enum class Topic : uint8_t { kStart, kSave };
inline constexpr size_t kTopics = 2;

// How all ranks come to one decision, outside the plan's collectives and at no cost to a step.
//
// To stop: rank 0 holds every rank at the piece of work that it has begun, and all then finish the
// latest of those pieces.
class Agreement {
 public:
  using Send = std::function<void(const ControlMessage&)>;

  // Without a way to rank 0, the rank is alone.
  explicit Agreement(Send send = nullptr) : send_(std::move(send)) {}

  // Waits for all ranks, and returns the word of the first that has one.
  std::string FirstWord(Topic topic, const std::string& word);

  void ProposeStop(const std::string& reason);
  void ProposeStopIfSignalled();
  // The reason not to begin a piece of work, which is the same on all ranks. Pieces are numbered in order.
  std::optional<std::string> StopReason(int64_t piece);

  // Neither waits. Only rank 0 hears of stragglers.
  void Tell(const ComputeTime& time) const;
  std::vector<Straggler> TakeStragglers();

  // Takes a message from rank 0, and ignores one that is not its own.
  void Hear(const ControlMessage& message);

 private:
  const Send send_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<std::optional<std::string>, kTopics> answers_;
  bool proposed_ = false;
  bool held_ = false;
  int64_t begun_ = 0;
  std::optional<int64_t> last_piece_;
  std::string reason_;
  std::vector<Straggler> stragglers_;
};

// Rank 0's end of it.
class Tally {
 public:
  explicit Tally(int world) : world_(world) {}

  // Returns what to tell all ranks, if this message settles something.
  std::optional<ControlMessage> Count(int rank, const ControlMessage& message);

 private:
  int world_;
  std::map<std::string, std::map<int, std::string>> words_;  // By topic and rank.
  std::optional<std::string> reason_;
  int held_ = 0;
  int64_t latest_ = 0;
};

}  // namespace mplan
