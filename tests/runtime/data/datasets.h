// Small datasets, and plans that read them.
#pragma once

#include <numeric>
#include <string>
#include <vector>

#include "runtime/data/dataset_writer.h"
#include "runtime/data/datasets.h"

namespace mplan {

using Tokens = std::vector<int32_t>;

inline Tokens Counting(int first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

inline std::string WriteDataset(const std::string& prefix, const std::vector<Tokens>& documents,
                                TokenType type) {
  DatasetWriter writer(prefix, type);
  for (const Tokens& document : documents) {
    writer.Append(document);
    writer.EndSequence();
    writer.EndDocument();
  }
  writer.Finish();
  writer.Publish();
  return prefix;
}

// As a run does at step 0.
inline Datasets OpenDatasets(const pb::Plan& plan) {
  const Corpus corpus(plan);
  return OpenDatasets(corpus, {corpus.FirstLeg(Split::kTrain)});
}

}  // namespace mplan
