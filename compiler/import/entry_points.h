// Which word of a command is the Python program that trains.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace mplan::importer {

// By its name, which starts with pretrain_gpt.
bool IsGptEntryPoint(const std::string& word);

struct EntryPoint {
  enum class Kind : uint8_t {
    kRenamed,       // It gets the flags of a training run.
    kOtherModel,    // Megatron-LM's own for BERT, Mamba and the like, which take those flags too.
    kUnknown,       // The flags are there, but only a real run would know its name.
    kUnrecognised,  // A launcher starts it without those flags.
  };

  Kind kind{};
  size_t position = 0;
};

// For a command without pretrain_gpt.py.
std::optional<EntryPoint> FindEntryPoint(const std::vector<std::string>& words);

}  // namespace mplan::importer
