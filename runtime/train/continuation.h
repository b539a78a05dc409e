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
  std::string origin;
  std::optional<TokenizerRecord> tokenizer;
  double write_seconds = 0;  // Of the checkpoint that it resumes.
  double lowest_loss = 0;    // Of that leg's checkpoints, or 0.
  bool resumes = false;
};

// At step 0.
Beginning BeginAfresh(const Corpus& corpus);

// From a checkpoint of the run, or of its parent. Throws unless the plan may do so. It reads no tensor.
Beginning BeginFrom(const Corpus& corpus, const Checkpoint& checkpoint, Start start);

// The checkpoint that `checkpoint.branch_from` names.
std::filesystem::path FindParent(const pb::Plan& plan);

// What the plan's next job will have read by its end, for tools that run beside it.
History ForeseeHistory(const Corpus& corpus);

}  // namespace mplan
