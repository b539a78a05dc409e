#include "runtime/launch/agreement.h"

#include <algorithm>
#include <utility>

#include "runtime/launch/stop_signals.h"

namespace mplan {

std::string Agreement::FirstWord(Topic topic, const std::string& word) {
  if (!send_) return word;
  const auto index = static_cast<size_t>(topic);
  send_({.kind = ControlMessage::Kind::kWord, .fields = {std::to_string(index), word}});
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return answers_.at(index).has_value(); });
  return *std::exchange(answers_.at(index), std::nullopt);
}

void Agreement::ProposeStop(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(proposed_, true)) return;
  if (send_) return send_({.kind = ControlMessage::Kind::kStop, .fields = {reason}});
  last_piece_ = begun_;
  reason_ = reason;
}

void Agreement::ProposeStopIfSignalled() {
  if (const std::optional<std::string> signal = CaughtStopSignal()) ProposeStop("it received " + *signal);
}

std::optional<std::string> Agreement::StopReason(int64_t piece) {
  ProposeStopIfSignalled();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return last_piece_ || !(held_ || proposed_); });
  if (last_piece_ && piece > *last_piece_) return reason_;
  begun_ = piece;
  return std::nullopt;
}

void Agreement::Tell(const ComputeTime& time) const {
  if (send_) send_(time.AsMessage());
}

std::vector<Straggler> Agreement::TakeStragglers() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(stragglers_, {});
}

void Agreement::Hear(const ControlMessage& message) {
  const std::scoped_lock lock(mutex_);
  if (message.kind == ControlMessage::Kind::kWord) {
    answers_.at(message.Number(0, kTopics - 1)) = message[1];
  } else if (message.kind == ControlMessage::Kind::kHold) {
    held_ = true;
    send_({.kind = ControlMessage::Kind::kHold, .fields = {std::to_string(begun_)}});
  } else if (message.kind == ControlMessage::Kind::kStop) {
    reason_ = message[0];
    last_piece_ = message.Number(1);
  } else if (message.kind == ControlMessage::Kind::kStraggler) {
    stragglers_.push_back(StragglerIn(message));
  }
  changed_.notify_all();
}

std::optional<ControlMessage> Tally::Count(int rank, const ControlMessage& message) {
  if (message.kind == ControlMessage::Kind::kWord) {
    std::map<int, std::string>& words = words_[message[0]];
    words[rank] = message[1];
    if (std::ssize(words) < world_) return std::nullopt;
    const auto first = std::ranges::find_if(words, [](const auto& entry) { return !entry.second.empty(); });
    ControlMessage answer{.kind = ControlMessage::Kind::kWord,
                          .fields = {message[0], first != words.end() ? first->second : ""}};
    words.clear();
    return answer;
  }
  if (message.kind == ControlMessage::Kind::kStop && !reason_) {
    reason_ = message[0];
    return ControlMessage{.kind = ControlMessage::Kind::kHold};
  }
  if (message.kind == ControlMessage::Kind::kHold && reason_) {
    latest_ = std::max(latest_, message.Number(0));
    if (++held_ == world_)
      return ControlMessage{.kind = ControlMessage::Kind::kStop,
                            .fields = {*reason_, std::to_string(latest_)}};
  }
  return std::nullopt;
}

}  // namespace mplan
