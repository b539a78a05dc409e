// Files that the script changes. What this machine has in them is then from an earlier run.
#include <algorithm>
#include <utility>

#include "compiler/import/files.h"
#include "compiler/import/shell/shell.h"

namespace mplan::importer {
namespace {

bool IsOutputOption(const std::string& word) {
  return IsAmong(word, "-o -O") || word.starts_with("--out") || word.starts_with("of=");
}

bool EditsInPlace(const std::string& word) {
  return word.starts_with("--in-place") ||
         (word.starts_with('-') && !word.starts_with("--") && word.find('i') != std::string::npos);
}

// The files that a program writes or removes, as far as its words show.
Fields TargetsOf(const Fields& words) {
  const std::string name = BaseName(words[0]);
  Fields targets;
  Fields operands;
  for (size_t i = 1; i < words.size(); ++i) {
    const size_t equals = words[i].find('=');
    if (!words[i].starts_with('-')) operands.push_back(words[i]);
    if (!IsOutputOption(words[i]) || IsAmong(name, "grep bash sh")) continue;
    if (equals != std::string::npos) targets.push_back(words[i].substr(equals + 1));
    if (equals == std::string::npos && i + 1 < words.size()) targets.push_back(words[i + 1]);
  }
  if (IsAmong(name, "tee rm mv truncate patch") ||
      (IsAmong(name, "sed perl") && std::ranges::any_of(words, EditsInPlace)))
    targets.insert(targets.end(), operands.begin(), operands.end());
  if (IsAmong(name, "cp mv ln install rsync scp") && operands.size() > 1) {
    targets.push_back(operands.back());
    for (size_t i = 0; i + 1 < operands.size(); ++i)
      targets.push_back(operands.back() + "/" + BaseName(operands[i]));
  }
  return targets;
}

}  // namespace

// The same for each way to spell its path. Empty if this machine has no such file.
std::string Shell::FileIdentity(const std::string& path) {
  Spend(200);
  SpendOnText(8 * path.size());
  const auto file = FindFile(unknowns_.Show(Absolute(path)), session_.request);
  std::error_code ignored;
  return file && !is_directory(*file) ? std::filesystem::canonical(*file, ignored).string() : "";
}

void Shell::NoteWrite(const std::string& path) {
  if (path == "/dev/null") return;
  state_.written_scripts.erase(Absolute(path));
  if (std::string identity = FileIdentity(path); !identity.empty()) written_.insert(std::move(identity));
}

// What is printed to a file is kept if it starts as a job script must, since `sbatch` may be given that file.
void Shell::RunRedirected(const Command& command) {
  const Truth status = state_.status;
  const bool noted_flags = std::exchange(notes_flags_, false);
  Fields targets;
  for (const Word& target : command.outputs) targets.push_back(ExpandText(target));
  notes_flags_ = noted_flags;
  state_.status = status;

  const std::string path = command.output_file ? Absolute(targets[*command.output_file]) : "";
  const auto earlier = state_.written_scripts.find(path);
  std::string text = command.appends_output && earlier != state_.written_scripts.end() ? earlier->second : "";
  for (const std::string& target : targets) NoteWrite(target);
  if (path.empty() || path.starts_with("/dev/") || (command.appends_output && text.empty())) {
    Dispatch(command);
    return;
  }
  text += OutputOf([&] { Dispatch(command); });
  if (text.starts_with("#!")) state_.written_scripts[path] = std::move(text);
}

void Shell::NoteWrites(const Fields& words) {
  for (const std::string& target : TargetsOf(words)) NoteWrite(target);
}

bool Shell::IsWritten(const std::string& path) {
  return !written_.empty() && written_.contains(FileIdentity(path));
}

}  // namespace mplan::importer
