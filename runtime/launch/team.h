#pragma once

#include <condition_variable>
#include <exception>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "runtime/exec/progress.h"
#include "runtime/launch/agreement.h"
#include "runtime/launch/lifeline_store.h"
#include "runtime/launch/roster.h"
#include "runtime/launch/secret.h"
#include "schema/plan_file.h"

namespace mplan {

// A rank's membership of a run of several. A thread of its own finds rank 0, reports progress, and
// ends the process when the run fails anywhere, whatever the main thread is blocked in.
//
// It ends through Finish or Fail.
class Team {
 public:
  // `plan` is null if it could not be read. It and `progress` must outlive this.
  Team(Seat seat, Secret secret, const std::filesystem::path& plan_path, const StoredPlan* plan,
       const Progress& progress);
  ~Team();

  // Returns once all ranks have arrived and are found alike. The three below it are valid from then on.
  void Agree(const Kit& kit);
  Store& store() { return store_; }
  Agreement& agreement() { return agreement_; }
  // Where the others can reach this rank.
  std::string Address() const;

  void Barrier();
  // The last barrier. After it the process ends with this status, even if tearing it down should hang.
  void Finish(int status);
  // Tells every rank, and ends the process.
  [[noreturn]] void Fail(const std::exception& error);

 private:
  // Who knows why the run ends.
  enum class KnownTo : uint8_t { kRankZero, kAllOthers, kThisRank };

  void Watch();
  void Join();
  void Listen();
  // False after the last barrier.
  bool Handle(const Note& note);
  void Beat();
  void Send(const Note& note);
  void SendAndWait(const Note& note);
  [[noreturn]] void Leave(const std::string& why, KnownTo known_to) const;

  Seat seat_;
  const Secret secret_;
  const Card card_;
  const Seconds timeout_;
  const int ranks_per_node_;
  const Progress& progress_;
  uint64_t stamp_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Lifeline> lifeline_;
  bool joined_ = false;
  int barriers_ = 0;
  bool finishing_ = false;
  bool destroyed_ = false;
  int status_ = 0;
  std::string public_address_;
  Agreement agreement_;
  LifelineStore store_;

  std::thread coordinator_;  // On rank 0.
  std::thread watchdog_;
};

}  // namespace mplan
