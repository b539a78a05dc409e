#include "schema/plan_file.h"

#include <cerrno>
#include <cstring>
#include <fstream>

#include "schema/bounds.h"
#include "schema/phases.h"
#include "support/error.h"
#include "support/files.h"
#include "support/hash.h"
#include "support/json_nesting.h"
#include "support/shell_quote.h"
#include "support/units.h"

namespace mplan {
namespace {

constexpr std::string_view kMagic = "mplan";
// How Protobuf encodes the magic field, which is the file's first.
constexpr std::string_view kFilePrefix = "\x0a\x05mplan";
// Half of what Protobuf can parse.
constexpr int64_t kLargestPlan = kGiB;

void CheckSize(uintmax_t bytes, std::string_view source) {
  if (bytes > kLargestPlan)
    throw Error("{} is larger than a plan's limit of {} GiB", source, kLargestPlan / kGiB);
}

[[noreturn]] void RefuseAltered(std::string_view source) {
  throw Error("{} is truncated or altered: its bytes do not match its hash; copy or compile it again",
              source);
}

// The new plan gets another name, so that the release which wrote the old one can still run that.
std::string MigrationCommand(std::string_view source) {
  const std::filesystem::path old_plan = fmt::format("{}{}", source.starts_with('-') ? "./" : "", source);
  std::filesystem::path new_plan = old_plan;
  new_plan.replace_extension(fmt::format("v{}{}", kPlanFormatVersion, old_plan.extension().string()));
  return fmt::format("mplan compile {} -o {}", ShellQuote(old_plan.string()), ShellQuote(new_plan.string()));
}

}  // namespace

std::string EncodePlan(const pb::Plan& plan) {
  pb::PlanFile file;
  file.set_magic(std::string(kMagic));
  file.set_format_version(kPlanFormatVersion);
  file.set_plan(plan.SerializeAsString());
  file.set_hash(Hash(file.plan()));
  CheckSize(file.ByteSizeLong(), plan.name());
  return file.SerializeAsString();
}

pb::PlanFile DecodePlanFile(std::string_view bytes, std::string_view source) {
  if (!bytes.starts_with(kFilePrefix)) {
    throw Error("{} is not a plan; make one with `mplan compile CONFIG -o plan.pb`", source);
  }
  CheckSize(bytes.size(), source);
  pb::PlanFile file;
  const bool parsed = file.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
  if (parsed && file.format_version() > kPlanFormatVersion) {
    throw Error("{} has plan format {}, and this release reads up to {}; upgrade, or compile it again",
                source, file.format_version(), kPlanFormatVersion);
  }
  if (!parsed || file.format_version() == 0 || Hash(file.plan()) != file.hash()) RefuseAltered(source);
  return file;
}

StoredPlan PlanIn(const pb::PlanFile& file, std::string_view source) {
  if (file.format_version() < kPlanFormatVersion) {
    throw Error(
        "{} has plan format {}, and this release runs format {}. Migrate it with `{}`, and run the new plan, "
        "which resumes the same checkpoints. If a job script names the old file, move the new one into its "
        "place",
        source, file.format_version(), kPlanFormatVersion, MigrationCommand(source));
  }
  StoredPlan stored;
  stored.hash = file.hash();
  if (!stored.plan.ParseFromString(file.plan())) RefuseAltered(source);
  try {
    for (const pb::Plan* phase : PhasesOf(stored.plan)) {
      if (NestsTooDeeply(phase->config_json())) throw Error("{}", kNestsTooDeeply);
      CheckBounds(*phase);
    }
    CheckPhases(stored.plan);
  } catch (const Error& error) {
    throw Error("{} cannot be used: {}", source, error.what());
  }
  return stored;
}

StoredPlan DecodePlan(std::string_view bytes, std::string_view source) {
  return PlanIn(DecodePlanFile(bytes, source), source);
}

bool LooksLikePlan(const std::filesystem::path& path) {
  // Reading a pipe here would eat the start of a config.
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(kFilePrefix.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), static_cast<std::streamsize>(start.size()));
  return start == kFilePrefix;
}

pb::PlanFile LoadPlanFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot read {}: {}", path.string(), std::strerror(errno));
  std::string start(kFilePrefix.size(), '\0');
  file.read(start.data(), std::ssize(start));
  // A dataset given by mistake may be larger than the memory.
  if (start != kFilePrefix) return DecodePlanFile(start, path.string());
  std::error_code unknown;  // As of a pipe.
  if (const uintmax_t size = std::filesystem::file_size(path, unknown); !unknown)
    CheckSize(size, path.string());
  std::string bytes = start;
  for (std::string block(kMiB, '\0'); file;) {
    file.read(block.data(), std::ssize(block));
    CheckSize(bytes.size() + file.gcount(), path.string());
    bytes.append(block, 0, file.gcount());
  }
  return DecodePlanFile(bytes, path.string());
}

StoredPlan LoadPlan(const std::filesystem::path& path) { return PlanIn(LoadPlanFile(path), path.string()); }

void SavePlan(const pb::Plan& plan, const std::filesystem::path& path) { SaveFile(EncodePlan(plan), path); }

}  // namespace mplan
