// One of the datasets that the tasks of an array make of a corpus, and that `mdata merge` joins.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/data/mdata/inputs.h"

namespace mplan {

inline constexpr int kMostParts = 99'999;

struct Part {
  int index = 0;
  int count = 1;
};

struct PartFlags {
  bool array = false;
  std::optional<int> index;
  std::optional<int> count;
};

// Nothing unless a flag asks for a part. Slurm's variables fill in what the flags leave open.
std::optional<Part> ChoosePart(const PartFlags& flags);

// "corpus.part-00003-of-00008"
std::string PartPrefix(const std::string& prefix, Part part);

// The part's stretch of the inputs' bytes, with all laid end to end.
std::vector<Input> InputsOf(Part part, const std::vector<Input>& inputs);

// Of a dataset's ids and of where its sequences and documents end.
class ContentChecksum {
 public:
  void Append(std::span<const int32_t> ids);
  void EndSequence(bool ends_document);
  uint32_t value() const { return value_; }

 private:
  uint32_t value_ = 0;
};

// What a part's .mdata holds beside its tokenizer.
struct PartRecord {
  int index = 0;
  int count = 0;
  // Whatever decides the ids or the cuts, by its name in a message. All parts must agree on it.
  std::map<std::string, std::string> recipe;
  int64_t documents = 0;
  uint32_t checksum = 0;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PartRecord, index, count, recipe, documents, checksum)

}  // namespace mplan
