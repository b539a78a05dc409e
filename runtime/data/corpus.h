#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/history.h"
#include "runtime/data/indexed_dataset.h"
#include "runtime/data/split.h"
#include "runtime/data/tokenizer_record.h"
#include "schema/plan.pb.h"

namespace mplan {

// The datasets that a plan names. Opening them takes a few reads each, whatever their size.
class Corpus {
 public:
  // Throws unless they suit the plan and each other.
  explicit Corpus(const pb::Plan& plan);

  const pb::Plan& plan() const { return *plan_; }
  // Equal on ranks that see the same data.
  uint64_t Fingerprint() const;
  // If any of them records it.
  const std::optional<TokenizerRecord>& tokenizer() const { return tokenizer_; }
  // A line for each dataset whose sequences do not seem to end with the plan's end token.
  std::vector<std::string> CheckEndToken() const;

  // The split of a run that starts with this plan.
  Leg FirstLeg(Split split) const;
  bool EvaluatesBySource() const { return !evaluated_.empty(); }
  // What an evaluation of the split reads: a leg for each dataset, or one for the blend. None if there is
  // none.
  std::vector<Leg> HeldOutLegs(Split split) const;
  // One that the plan does not name is opened where it was last seen.
  std::shared_ptr<const IndexedDataset> DatasetOf(const Source& source) const;

 private:
  void OpenEvaluated();
  void CheckSplit(Split split, const Leg& leg) const;
  void FindTokenizer();

  const pb::Plan* plan_;
  std::vector<std::shared_ptr<const IndexedDataset>> datasets_;
  std::vector<std::shared_ptr<const IndexedDataset>> evaluated_;  // As the plan lists them.
  std::optional<TokenizerRecord> tokenizer_;
};

}  // namespace mplan
