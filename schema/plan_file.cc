#include "schema/plan_file.h"

#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "schema/bounds.h"
#include "schema/error.h"
#include "schema/json_nesting.h"
#include "schema/plan_upgrade.h"
#include "schema/secrets.h"
#include "schema/units.h"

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

void WriteFile(std::string_view bytes, const std::filesystem::path& path,
               const std::filesystem::path& shown) {
  std::ofstream file(path, std::ios::binary);
  file << bytes;
  file.close();
  if (!file) throw Error("cannot write {}: {}", shown.string(), std::strerror(errno));
}

}  // namespace

uint64_t Hash(std::string_view bytes, uint64_t seed) { return XXH64(bytes.data(), bytes.size(), seed); }

std::string EncodePlan(const pb::Plan& plan) {
  pb::PlanFile file;
  file.set_magic(std::string(kMagic));
  file.set_format_version(kPlanFormatVersion);
  file.set_plan(plan.SerializeAsString());
  file.set_hash(Hash(file.plan()));
  CheckSize(file.ByteSizeLong(), plan.name());
  return file.SerializeAsString();
}

StoredPlan DecodePlan(std::string_view bytes, std::string_view source) {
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
  StoredPlan stored;
  stored.hash = file.hash();
  if (!parsed || file.format_version() == 0 || Hash(file.plan()) != file.hash() ||
      !stored.plan.ParseFromString(file.plan())) {
    throw Error("{} is truncated or altered: its bytes do not match its hash; copy or compile it again",
                source);
  }
  try {
    if (NestsTooDeeply(stored.plan.config_json())) throw Error("{}", kNestsTooDeeply);
    UpgradePlan(stored.plan);
    CheckBounds(stored.plan);
  } catch (const Error& error) {
    throw Error("{} cannot be used: {}", source, error.what());
  }
  MaskStoredConfig(stored.plan);
  return stored;
}

bool LooksLikePlan(const std::filesystem::path& path) {
  // Reading a pipe here would eat the start of a config.
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(kFilePrefix.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), static_cast<std::streamsize>(start.size()));
  return start == kFilePrefix;
}

StoredPlan LoadPlan(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot read {}: {}", path.string(), std::strerror(errno));
  std::string start(kFilePrefix.size(), '\0');
  file.read(start.data(), std::ssize(start));
  // A dataset given by mistake may be larger than the memory.
  if (start != kFilePrefix) return DecodePlan(start, path.string());
  std::error_code unknown;  // As of a pipe.
  if (const uintmax_t size = std::filesystem::file_size(path, unknown); !unknown)
    CheckSize(size, path.string());
  std::string bytes = start;
  for (std::string block(kMiB, '\0'); file;) {
    file.read(block.data(), std::ssize(block));
    CheckSize(bytes.size() + file.gcount(), path.string());
    bytes.append(block, 0, file.gcount());
  }
  return DecodePlan(bytes, path.string());
}

void SavePlan(const pb::Plan& plan, const std::filesystem::path& path) { SaveFile(EncodePlan(plan), path); }

void RequireWritableFolder(std::string_view what, const std::filesystem::path& path) {
  if (access((path.parent_path() / ".").c_str(), W_OK) != 0)
    throw Error("cannot write the {} {}: {}", what, path.string(), std::generic_category().message(errno));
}

void SaveFile(std::string_view bytes, const std::filesystem::path& path) {
  std::error_code ignored;
  const auto status = std::filesystem::status(path, ignored);
  // Renaming over a device or a pipe would replace it.
  if (exists(status) && !is_regular_file(status)) {
    WriteFile(bytes, path, path);
    return;
  }
  const std::filesystem::path target = exists(status) ? canonical(path) : path;
  const std::filesystem::path partial = fmt::format("{}.{}.partial", target.string(), getpid());
  try {
    WriteFile(bytes, partial, path);
    std::filesystem::rename(partial, target);
  } catch (...) {
    std::filesystem::remove(partial, ignored);
    throw;
  }
}

}  // namespace mplan
