// A folder holds one run. These tell whether a plan is that run, or may start from it.
#pragma once

#include <filesystem>
#include <optional>

#include "runtime/checkpoint/changes.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/data/corpus.h"

namespace mplan {

// Throws, with the ways forward, if the plan has another seed, split, origin or dataset than the checkpoint
// at `path`. `history` is the checkpoint's, and empty if the plan's data is not what it read. It is
// null where a phase begins, which may have other datasets.
void RequireSameRun(const Corpus& corpus, const Manifest& manifest, const History* history,
                    const std::filesystem::path& path);

// Throws if a branch might evaluate on text that its parent trained on, or the reverse.
void RequireSameSplits(const Corpus& corpus, const History& history, const std::filesystem::path& path);

// The tokenizer of a run that starts from these weights. Throws if its data has another.
std::optional<TokenizerRecord> RequireSameTokenizer(const Corpus& corpus, const WeightSource& source,
                                                    const std::filesystem::path& path);

}  // namespace mplan
