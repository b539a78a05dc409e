// The commands that show a run before it is queued.
#pragma once

#include <string>
#include <vector>

#include "compiler/config/config.h"

namespace mplan {

struct ExplainOptions {
  bool as_json = false;
  std::string html;  // Files to write, if not empty.
  std::string trace;
  std::string phase;  // The only one to show, if not empty.
  bool force = false;
};

int RunExplain(const ConfigSource& source, const ExplainOptions& options);

// Without `second`, compares a config with what its overrides make of it.
int RunDiff(const ConfigSource& first, const std::string& second);

struct TuneOptions {
  std::string output;
  size_t top = 5;
  double seconds = 30;  // 0: no limit.
  std::vector<std::string> pins;
  bool fewest_nodes = false;
  bool force = false;
};

int RunTune(const ConfigSource& source, const TuneOptions& options);

}  // namespace mplan
