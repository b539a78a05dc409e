#include "runtime/data/mdata/output.h"

#include <filesystem>

#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

void RefuseToReplace(const std::string& prefix) {
  for (const std::string& output : DatasetWriter::Paths(prefix)) {
    std::error_code ignored;
    if (exists(fs::symlink_status(output, ignored)))
      throw Error("{} exists already; choose another `-o`, or replace it with `--force`", output);
  }
}

std::string Prepared(const fs::path& prefix, bool force) {
  if (!force) RefuseToReplace(prefix);
  RequireFileName(prefix);
  std::error_code failure;
  if (prefix.has_parent_path()) create_directories(prefix.parent_path(), failure);
  if (failure)
    throw Error("cannot create the folder {}: {}", prefix.parent_path().string(), failure.message());
  return prefix;
}

}  // namespace

void RequireFileName(const std::string& prefix) {
  const fs::path path = prefix;
  if (path.has_filename() && path.filename() != "." && path.filename() != "..") return;
  throw Error("`-o {}` names a folder; add the name that the two files share, as in {}", prefix,
              (path / "corpus").string());
}

Output::Output(const std::string& prefix, TokenType type, bool force)
    : prefix_(Prepared(prefix, force)),
      force_(force),
      cleanup_(DatasetWriter::PartialPaths(prefix)),
      writer_(prefix, type) {}

void Output::Publish(const TokenizerRecord& tokenizer, const nlohmann::json& part) {
  writer_.Record(tokenizer, part);
  writer_.Finish();
  if (!force_) RefuseToReplace(prefix_);  // Another job may have written there meanwhile.
  cleanup_.Postpone();
  writer_.Publish();
}

std::string Output::Summary() const {
  return fmt::format("wrote {0}.bin and {0}.idx: {1} document{2}, {3} tokens", prefix_,
                     FormatCount(writer_.documents()), writer_.documents() == 1 ? "" : "s",
                     FormatCount(writer_.tokens()));
}

}  // namespace mplan
