#include "runtime/train/saver.h"

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <set>

#include "runtime/capture/recorder.h"
#include "runtime/checkpoint/changes.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/data/expand_path.h"
#include "runtime/launch/requeue.h"
#include "runtime/train/disk_room.h"
#include "schema/segments.h"
#include "schema/state.h"

namespace mplan {
namespace {

using Clock = std::chrono::steady_clock;

// A full disk may soon have room again, but a run that cannot save only wastes its allocation.
constexpr int kMostFailures = 3;
// In the folder from a save that fails until one succeeds.
constexpr std::string_view kFailureMark = "save-failed";

double SecondsSince(Clock::time_point start) { return Seconds(Clock::now() - start).count(); }

// What went wrong, or nothing.
std::string Attempt(const auto& work) {
  try {
    work();
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}

// That of all master weights, or else the one that holds any.
pb::DType MasterType(const pb::Plan& plan) {
  std::set<pb::DType> types;
  for (const pb::Program& program : plan.programs()) {
    for (const pb::Bucket& bucket : program.buckets())
      types.insert(SavedType(program.tensors(static_cast<int>(bucket.master())).dtype()));
  }
  return types.size() == 1 ? *types.begin() : pb::F32;
}

std::string ShareToken(const Resources& run, const std::filesystem::path& folder) {
  if (run.lock != nullptr) run.lock->Confirm();
  std::string token = run.agreement.FirstWord(Topic::kStart, run.lock != nullptr ? run.lock->token() : "");
  if (FolderLock::TokenIn(folder) == token) return token;
  throw Error(
      "{} is not the folder that rank 0 sees; `checkpoint.dir` must be on a file system that all nodes share",
      folder.string());
}

}  // namespace

void CompleteCheckpoint(const pb::Plan& plan, Manifest manifest, const std::filesystem::path& checkpoint) {
  manifest.has_optimizer = true;
  manifest.config = ConfigOf(plan);
  manifest.shapes = ShapesOf(plan);
  manifest.weight_type = MasterType(plan);
  WriteManifest(std::move(manifest), WorldSize(plan), checkpoint);
}

Saver::Saver(const Resources& run)
    : run_(run),
      folder_(ExpandPath(run.rank.plan().checkpointing().dir())),
      token_(ShareToken(run, folder_)),
      snapshot_(run.rank, run.device, run.executor) {
  // A limit on file size then fails the write, instead of ending the process.
  std::signal(SIGXFSZ, SIG_IGN);
}

void Saver::Expect(int64_t step, int64_t last_step) {
  last_step_ = last_step;
  std::error_code ignored;
  const bool has_failed = run_.lock != nullptr && exists(folder_ / kFailureMark, ignored);
  if (run_.lock != nullptr) {
    const pb::Plan& plan = run_.rank.plan();
    RequireRoomForRun(plan, folder_, step, last_step,
                      keeper_.emplace(folder_, plan.checkpointing()).CountPassing());
  }
  must_try_first_ = !run_.agreement.FirstWord(Topic::kStart, has_failed ? "failed" : "").empty();
}

void Saver::Save(Manifest manifest, const std::function<void()>& check) {
  const Clock::time_point start = Clock::now();
  Collect(/*is_last=*/false);
  snapshot_.EnqueueCopies();
  run_.device.Synchronize();
  check();
  shard_written_ = false;
  pending_ = std::async(std::launch::async, &Saver::Write, this, std::move(manifest), SecondsSince(start));
}

// No rank goes on before the end, so a slow disk keeps all waiting here, and none in a collective.
Saver::Outcome Saver::Write(Manifest manifest, double stall_seconds) {
  const Clock::time_point start = Clock::now();
  const int64_t step = manifest.position.step;
  const std::filesystem::path unfinished = UnfinishedPath(folder_, step, token_);
  std::string failure = Attempt([&] {
    CreateFolders(unfinished);
    snapshot_.Write(unfinished / ShardName(run_.rank.index()));
    // The steps up to a checkpoint never run again.
    if (run_.recorder != nullptr) run_.recorder->Flush();
  });
  shard_written_ = true;
  shard_written_.notify_all();
  failure = run_.agreement.FirstWord(Topic::kSave, failure);
  std::string shortage;
  if (run_.lock != nullptr) {
    manifest.write_seconds = SecondsSince(start);
    if (failure.empty()) failure = Attempt([&] { Publish(manifest, unfinished); });
    shortage = Tidy(manifest, failure);
  }
  failure = run_.agreement.FirstWord(Topic::kSave, failure);
  shortage = run_.agreement.FirstWord(Topic::kSave, shortage);
  return {.record = {.step = step,
                     .path = PublishedPath(folder_, step),
                     .bytes = CheckpointBytes(run_.rank.plan()),
                     .stall_seconds = stall_seconds,
                     .write_seconds = SecondsSince(start)},
          .failure = failure,
          .shortage = shortage};
}

// Returns why the next save would fail, if it would.
std::string Saver::Tidy(const Manifest& manifest, const std::string& failure) {
  const std::string untidy = Attempt([&] {
    run_.lock->Confirm();
    RemoveUnfinished(folder_);
    if (!failure.empty()) return void(Attempt([&] { WriteDurably(folder_ / kFailureMark, ""); }));
    remove(folder_ / kFailureMark);
    keeper_.value().Add(manifest);
    keeper_.value().Prune();
  });
  if (!untidy.empty() && untidy != failure) fmt::print(stderr, "mrun: warning: {}\n", untidy);
  if (manifest.position.step >= last_step_) return "";
  return Attempt([&] { RequireRoomForOne(run_.rank.plan(), folder_); });
}

void Saver::Publish(const Manifest& manifest, const std::filesystem::path& unfinished) const {
  CompleteCheckpoint(run_.rank.plan(), manifest, unfinished);
  run_.lock->Confirm();
  Rename(unfinished, PublishedPath(folder_, manifest.position.step));
  NoteCheckpoint();
  if (const char* mark = std::getenv("MRUN_SAVED_MARK"); mark != nullptr && *mark != '\0')
    Attempt([mark] { WriteDurably(mark, ""); });
}

void Saver::Poll() {
  if (pending_.valid() && pending_.wait_for(Seconds(0)) == std::future_status::ready)
    Collect(/*is_last=*/false);
}

void Saver::Finish() { Collect(/*is_last=*/true); }

void Saver::Collect(bool is_last) {
  if (!pending_.valid()) return;
  // A warning of a stalled run then names the ranks whose disks hold it up.
  run_.progress.Enter({.activity = "writing its shard of a checkpoint"});
  shard_written_.wait(false);
  run_.progress.Enter({.activity = "waiting for the rest of a checkpoint"});
  const Outcome outcome = pending_.get();
  run_.progress.Enter({.activity = std::string(kBetweenSteps)});
  const bool was_test = std::exchange(must_try_first_, false);
  if (outcome.failure.empty()) {
    failures_ = 0;
    latest_ = outcome.record;
    if (run_.reporter != nullptr) run_.reporter->Report(outcome.record);
    if (!outcome.shortage.empty() && !is_last) throw Error("{}", outcome.shortage);
    return;
  }
  if (run_.lock != nullptr) run_.lock->Confirm();
  const std::string message = fmt::format("step {} was not saved, and earlier checkpoints are untouched: {}",
                                          outcome.record.step, outcome.failure);
  if (is_last || was_test || !outcome.shortage.empty()) throw Error("{}", message);
  if (++failures_ == kMostFailures) throw Error("{} saves in a row have failed; {}", kMostFailures, message);
  if (run_.reporter != nullptr) fmt::print(stderr, "mrun: warning: {}\n", message);
}

}  // namespace mplan
