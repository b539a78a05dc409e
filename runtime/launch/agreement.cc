#include "runtime/launch/agreement.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "runtime/launch/stop_signals.h"
#include "schema/error.h"

namespace mplan {
namespace {

int64_t NumberIn(const Note& note, size_t field, int64_t most = INT64_MAX) {
  const std::string text = note[field];
  int64_t number = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, number).ptr == end && number >= 0 && number <= most) return number;
  throw Error("a message between the ranks is garbled; give all ranks the same release of mrun");
}

}  // namespace

std::string Agreement::FirstWord(Topic topic, const std::string& word) {
  if (!send_) return word;
  const auto index = static_cast<size_t>(topic);
  send_({.kind = Note::Kind::kWord, .fields = {std::to_string(index), word}});
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return answers_.at(index).has_value(); });
  return *std::exchange(answers_.at(index), std::nullopt);
}

void Agreement::ProposeStop(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(proposed_, true)) return;
  if (send_) return send_({.kind = Note::Kind::kStop, .fields = {reason}});
  last_piece_ = begun_;
  reason_ = reason;
}

void Agreement::ProposeStopIfSignalled() {
  if (const std::optional<std::string> signal = CaughtStopSignal()) ProposeStop("it received " + *signal);
}

std::optional<std::string> Agreement::Objection(int64_t piece) {
  ProposeStopIfSignalled();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return last_piece_ || !(held_ || proposed_); });
  if (last_piece_ && piece > *last_piece_) return reason_;
  begun_ = piece;
  return std::nullopt;
}

void Agreement::Hear(const Note& note) {
  const std::scoped_lock lock(mutex_);
  if (note.kind == Note::Kind::kWord) {
    answers_.at(NumberIn(note, 0, kTopics - 1)) = note[1];
  } else if (note.kind == Note::Kind::kHold) {
    held_ = true;
    send_({.kind = Note::Kind::kHold, .fields = {std::to_string(begun_)}});
  } else if (note.kind == Note::Kind::kStop) {
    reason_ = note[0];
    last_piece_ = NumberIn(note, 1);
  }
  changed_.notify_all();
}

std::optional<Note> Tally::Count(int rank, const Note& note) {
  if (note.kind == Note::Kind::kWord) {
    std::map<int, std::string>& words = words_[note[0]];
    words[rank] = note[1];
    if (std::ssize(words) < world_) return std::nullopt;
    const auto first = std::ranges::find_if(words, [](const auto& entry) { return !entry.second.empty(); });
    Note answer{.kind = Note::Kind::kWord, .fields = {note[0], first != words.end() ? first->second : ""}};
    words.clear();
    return answer;
  }
  if (note.kind == Note::Kind::kStop && !reason_) {
    reason_ = note[0];
    return Note{.kind = Note::Kind::kHold};
  }
  if (note.kind == Note::Kind::kHold && reason_) {
    latest_ = std::max(latest_, NumberIn(note, 0));
    if (++held_ == world_)
      return Note{.kind = Note::Kind::kStop, .fields = {*reason_, std::to_string(latest_)}};
  }
  return std::nullopt;
}

}  // namespace mplan
