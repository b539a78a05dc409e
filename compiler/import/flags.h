#pragma once

#include <map>
#include <string>
#include <vector>

#include "compiler/import/flag_table.h"
#include "compiler/import/session.h"

namespace mplan::importer {

struct GivenFlag {
  std::string name;  // With its dashes.
  std::vector<std::string> values;
  Place place;
  bool is_variable = false;  // It comes from DMI's variable for the flag.
};

// The flags of a launch that have an effect. The last use of each counts.
class Flags {
 public:
  // Reports those that are unknown, malformed or unsupported, unless the user drops them.
  Flags(Session& session, const Launch& launch, const std::map<std::string, std::string>& environment);

  const GivenFlag* Find(std::string_view name) const;
  bool Has(std::string_view name) const { return Find(name) != nullptr; }
  const std::vector<std::string>& dropped() const { return dropped_; }

  // Reports that a flag, or its value, asks for something that mrun cannot do.
  void Refuse(const GivenFlag& flag, std::string_view feature) const;

 private:
  size_t ReadFlag(size_t at);
  void ReadStray(const std::string& word);
  void ReadCaptureVariables(const std::map<std::string, std::string>& environment);
  bool Drops(const std::string& name);

  Session& session_;
  const Launch& launch_;
  std::map<std::string, GivenFlag> given_;
  std::vector<std::string> dropped_;
  Place last_place_;
};

}  // namespace mplan::importer
