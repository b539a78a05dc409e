#include "runtime/train/continuation.h"

#include <fmt/ranges.h>

#include "runtime/checkpoint/folder.h"
#include "runtime/data/datasets.h"
#include "runtime/data/expand_path.h"
#include "runtime/train/course.h"
#include "runtime/train/identity.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// The plan that wrote a checkpoint of format 1, as far as its order goes.
pb::Plan PlanBehind(const Manifest& manifest, const pb::Plan& plan) {
  const json& config = manifest.config;
  const json data = config.value("data", json::object());
  pb::Plan behind = plan;
  behind.mutable_training()->set_seq_length(config.at("model").at("seq_length"));
  pb::Data& stored = *behind.mutable_data();
  stored.set_seed(config.at("train").at("seed"));
  stored.clear_paths();
  stored.clear_weights();
  stored.clear_split();
  for (const json& path : data.value("paths", json::array())) stored.add_paths(path.get<std::string>());
  for (const json& weight : data.value("weights", json::array())) stored.add_weights(weight);
  for (const json& share : data.value("split", json::array())) stored.add_split(share);
  stored.set_cyclic(data.value("order", "") == "cyclic" && !stored.paths().empty());

  const json planned = ConfigOf(plan);
  bool is_as_long = behind.training().seq_length() == plan.training().seq_length();
  for (const char* key : {"steps", "samples", "tokens", "global_batch", "ramp_up"})
    is_as_long &= config.at("train").value(key, json()) == planned.at("train").value(key, json());
  stored.clear_requested_samples();
  stored.add_requested_samples(is_as_long ? plan.data().requested_samples(0)
                                          : manifest.first_order.value().requested);
  return behind;
}

// Empty unless that plan's order gives the sample that the checkpoint read last.
History Retrace(const pb::Plan& behind, const Manifest& manifest) {
  const int64_t consumed = manifest.position.consumed_samples;
  const Corpus corpus(behind);
  History history = {corpus.FirstLeg(Split::kTrain)};
  const std::unique_ptr<Samples> samples = OpenSamples(corpus, history, Split::kTrain);
  if (consumed > samples->size()) return {};
  std::vector<int32_t> tokens(size_t{behind.training().seq_length()} + 1);
  samples->Read(consumed - 1, tokens);
  if (Checksum(std::as_bytes(std::span(tokens))) != manifest.first_order.value().last_sample) return {};
  Advance(history, *samples, consumed);
  return history;
}

// Format 1 names its datasets only by their paths. They may have moved to those that the plan gives.
History FindHistory(const Corpus& corpus, const Manifest& manifest) {
  if (!manifest.first_order) return manifest.position.history;
  const pb::Plan named = PlanBehind(manifest, corpus.plan());
  pb::Plan moved = named;
  *moved.mutable_data()->mutable_paths() = corpus.plan().data().paths();
  for (const pb::Plan* behind : {&named, &std::as_const(moved)}) {
    try {
      if (behind->data().paths_size() != named.data().paths_size()) continue;
      if (History history = Retrace(*behind, manifest); !history.empty()) return history;
    } catch (const Error&) {
      continue;  // They are not there, or are others.
    }
  }
  return {};
}

void RequireNoNewSettings(const pb::Plan& plan, const Checkpoint& checkpoint) {
  const std::vector<std::string> changes =
      DescribeChanges(checkpoint.manifest().config, plan, pb::ConfigKey::TRAINING);
  if (changes.empty()) return;
  throw Error(
      "{} is already at the plan's end, so nothing would be trained with the plan's settings ({}). To train "
      "them from the start, give the run its own `checkpoint.dir`. To train on, raise its length",
      checkpoint.path().string(), fmt::join(changes, "; "));
}

}  // namespace

Beginning BeginAfresh(const Corpus& corpus) {
  return {.position = {.history = {corpus.FirstLeg(Split::kTrain)}}, .tokenizer = corpus.tokenizer()};
}

Beginning BeginFrom(const Corpus& corpus, const Checkpoint& checkpoint, Start start) {
  const pb::Plan& plan = corpus.plan();
  const Manifest& manifest = checkpoint.manifest();
  const fs::path& path = checkpoint.path();
  const bool is_branch = start == Start::kBranch;
  RequireSameModel(plan, checkpoint, path, start);
  if (!manifest.has_optimizer) {
    if (is_branch)
      throw Error("{} holds only weights, so no run can branch from it; name it in `checkpoint.init_from`",
                  path.string());
    Beginning beginning = BeginAfresh(corpus);
    beginning.origin = absolute(path).string();
    beginning.tokenizer = RequireSameTokenizer(corpus, checkpoint, path);
    return beginning;
  }

  History history = FindHistory(corpus, manifest);
  is_branch ? RequireSameSplits(corpus, history, path) : RequireSameRun(corpus, manifest, history, path);
  Beginning beginning{.position = manifest.position,
                      .origin = manifest.origin,
                      .tokenizer = RequireSameTokenizer(corpus, checkpoint, path),
                      .write_seconds = manifest.write_seconds};
  const Position& position = manifest.position;
  // The parent's data is out of reach, so all of the branch's counts as new.
  if (history.empty()) history = {{.seq_length = 1, .consumed = position.consumed_samples}};
  const size_t legs = history.size();
  if (const Course course(plan, position); course.last_step() > position.step) {
    history = Continue(std::move(history), corpus.FirstLeg(Split::kTrain), course.final_samples(), is_branch);
  } else if (is_branch) {
    throw Error(
        "{} is at step {}, after {} tokens, which leaves the branch nothing to train; its length counts from "
        "the parent's start, so raise it, or branch from an earlier checkpoint",
        path.string(), position.step, position.consumed_tokens);
  } else {
    RequireNoNewSettings(plan, checkpoint);
  }
  if (history.size() == legs && !is_branch) beginning.lowest_loss = manifest.retention.lowest_loss;
  beginning.position.history = std::move(history);
  return beginning;
}

fs::path FindParent(const pb::Plan& plan) {
  try {
    return absolute(FindCheckpoint(ExpandPath(plan.checkpointing().branch_from())));
  } catch (const Error& error) {
    throw Error("cannot start from `checkpoint.branch_from`: {}", error.what());
  }
}

History ForeseeHistory(const Corpus& corpus) {
  const pb::Checkpointing& settings = corpus.plan().checkpointing();
  const std::vector<fs::path> own =
      settings.dir().empty() ? std::vector<fs::path>() : PublishedIn(ExpandPath(settings.dir()));
  for (const fs::path& path : own) {
    try {
      return BeginFrom(corpus, Checkpoint(path), Start::kResume).position.history;
    } catch (const Damage&) {
      if (path == own.back()) throw;
    }
  }
  if (settings.branch_from().empty()) return BeginAfresh(corpus).position.history;
  return BeginFrom(corpus, Checkpoint(FindParent(corpus.plan())), Start::kBranch).position.history;
}

}  // namespace mplan
