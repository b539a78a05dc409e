#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "compiler/config/keys.h"
#include "compiler/import/session.h"

namespace mplan::importer {

// Why a key has its value.
struct Reason {
  Place place;
  std::string flag;  // Empty for a default, or what the job asks for.
  std::string comment;
};

// The config that is being written. The user's `--set` keys are there from the start, and stay.
class Draft {
 public:
  explicit Draft(Session& session);

  // Reads the text as `--set` would, and reports a fault at the reason's place.
  void Parse(const std::string& key, const std::string& text, const Reason& reason);
  void Set(const std::string& key, Value value, const Reason& reason);
  // A `[[phase]]` with another batch. Its faults are placed where `train.global_batch` came from.
  void AddBatchPhase(int64_t samples, int64_t batch) { batch_phases_.emplace_back(samples, batch); }
  void Erase(const std::string& key);
  void EraseRivals(const std::string& key);

  bool Has(const std::string& key) const { return entries_.contains(key); }
  bool IsOverridden(const std::string& key) const;  // Or one of its rivals is.
  Reason ReasonFor(const std::string& key) const { return Has(key) ? entries_.at(key).reason : Reason{}; }
  int64_t Integer(const std::string& key, int64_t otherwise = 1) const;
  bool Is(const std::string& key, const Value& value) const {
    return Has(key) && entries_.at(key).value == value;
  }

  struct Text {
    std::string toml;
    std::map<int, std::string> keys;  // By line.
  };
  Text Write(const std::vector<std::string>& heading) const;

 private:
  struct Entry {
    Value value;
    Reason reason;
    bool is_override = false;
  };

  Session& session_;
  KeyTable table_;
  std::map<std::string, Entry> entries_;
  std::vector<std::pair<int64_t, int64_t>> batch_phases_;
};

// As a string of TOML, or of JSON.
std::string Quoted(std::string_view text);

}  // namespace mplan::importer
