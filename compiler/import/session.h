#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compiler/import/report.h"
#include "compiler/import/request.h"
#include "compiler/import/unknowns.h"

namespace mplan::importer {

// What the stages of one import share. The input is the report's file 0.
struct Session {
  const ImportRequest& request;
  Report report;
  Unknowns unknowns{report};
};

// What the job's scheduler puts in the environment.
struct JobEnvironment {
  std::map<std::string, std::string> variables;
  std::set<std::string> prefixes;  // Of those whose values are not known.
};

// Options for a scheduler, after its name: "SBATCH", "PBS" or "COBALT".
struct Directive {
  std::vector<std::string> words;
  Place place;
};

// What a job asks of its scheduler.
struct JobRequest {
  std::vector<Directive> directives;
  std::optional<Directive> command_line;  // Of `sbatch`, which overrides them.
};

// One start of Megatron-LM. Any of its texts may hold unknowns.
struct Launch {
  Place place;
  JobRequest job;
  std::string renamed_entry_point;     // Empty for pretrain_gpt.py.
  std::vector<std::string> launcher;   // The words before the entry point, outermost first.
  std::vector<std::string> arguments;  // Those after it.
  std::map<std::string, Place> flag_places;
  std::map<std::string, std::string> environment;
  std::string folder;
  bool follows_unread_file = false;  // Which might have set any variable.
  bool is_from_log = false;          // Which lists defaults like all else.
  std::string logged_vocabulary;
  std::string logged_world_size;
};

// A path as it is from `folder`. One that starts with an unknown is taken to be absolute.
inline std::string InFolder(const std::string& folder, const std::string& path) {
  return folder.empty() || path.starts_with('/') || MarkerSize(path) > 0 ? path : folder + "/" + path;
}

}  // namespace mplan::importer
