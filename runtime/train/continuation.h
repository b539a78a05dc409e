#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/checkpoint/changes.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/data/corpus.h"

namespace mplan {

// What a job starts with, besides its tensors.
struct Beginning {
  Position position;  // The last leg of its history is the one to read, if any step is left.
  PhaseRecord phase;
  std::string origin;
  std::optional<TokenizerRecord> tokenizer;
  double write_seconds = 0;  // Of the checkpoint that it resumes.
  double lowest_loss = 0;    // Of that leg's checkpoints, or 0.
  double loss = 0;           // Of the last step that ran.
  bool resumes = false;
};

// At step 0.
Beginning BeginAfresh(const Corpus& corpus);

// From a checkpoint of the run, or of its parent. Throws unless the plan may do so. It reads no tensor. A
// plan of a later phase than the checkpoint's begins that phase there.
Beginning BeginFrom(const Corpus& corpus, const Checkpoint& checkpoint, Start start);

// The checkpoint that `checkpoint.branch_from` names.
std::filesystem::path FindParent(const pb::Plan& plan);

// The place among the run's phases of the one that wrote the checkpoint, if the run has such a phase.
std::optional<size_t> PhaseOf(const pb::Plan& run, const Manifest& manifest);

// The place of the phase that the run's next job trains first.
size_t NextPhase(const pb::Plan& run);

// What that job starts with, for tools that run beside it. `corpus` is of that phase.
Beginning ForeseeBeginning(const Corpus& corpus);

// What the phase after it starts with. `corpus` is of that one.
Beginning ForeseeNextPhase(const Corpus& corpus, const Corpus& before, Beginning beginning);

// Throws now what the data of the phases after `first` would throw when they begin, as far as that shows
// without their sample order.
void CheckLaterData(const pb::Plan& run, size_t first);

}  // namespace mplan
