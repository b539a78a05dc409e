#include "runtime/launch/lifeline_store.h"

#include <charconv>
#include <iterator>
#include <utility>

#include "schema/error.h"

namespace mplan {
namespace {

std::string Encode(const std::string& bytes) {
  std::string text;
  for (const char byte : bytes)
    fmt::format_to(std::back_inserter(text), "{:02x}", static_cast<uint8_t>(byte));
  return text;
}

std::string Decode(const std::string& text) {
  std::string bytes;
  for (size_t i = 0; i < text.size(); i += 2) {
    uint8_t byte = 0;
    if (i + 1 == text.size() || std::from_chars(&text[i], &text[i + 2], byte, 16).ptr != &text[i + 2])
      throw Error("a value in the ranks' store is garbled; give all ranks the same release of mrun");
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

const char* Flag(bool is_set) { return is_set ? "1" : ""; }

}  // namespace

void LifelineStore::Set(const std::string& key, const std::string& value) {
  const std::scoped_lock turn(turn_);
  const std::string text = Encode(value);
  for (size_t sent = 0; sent == 0 || sent < text.size(); sent += kLongestField) {
    Ask({.kind = Note::Kind::kSet,
         .fields = {text.substr(sent, kLongestField), Flag(sent + kLongestField < text.size()), key}});
  }
}

std::string LifelineStore::Get(const std::string& key) { return Fetch(key, /*waits=*/true).value(); }

std::optional<std::string> LifelineStore::Find(const std::string& key) { return Fetch(key, /*waits=*/false); }

std::optional<std::string> LifelineStore::Fetch(const std::string& key, bool waits) {
  const std::scoped_lock turn(turn_);
  Note piece = Ask({.kind = Note::Kind::kGet, .fields = {key, Flag(waits)}});
  if (piece.fields.empty()) return std::nullopt;
  std::string text = piece[0];
  while (!piece[1].empty()) {
    piece = Ask({.kind = Note::Kind::kNext});
    text += piece[0];
  }
  return Decode(text);
}

Note LifelineStore::Ask(const Note& request) {
  send_(request);
  std::unique_lock lock(mutex_);
  answered_.wait(lock, [this] { return answer_.has_value(); });
  return *std::exchange(answer_, std::nullopt);
}

void LifelineStore::Hear(const Note& note) {
  if (note.kind != Note::Kind::kPiece) return;
  const std::scoped_lock lock(mutex_);
  answer_ = note;
  answered_.notify_all();
}

void StoreServer::Hear(int client, const Note& note) {
  if (note.kind == Note::Kind::kSet) {
    Take(client, note);
  } else if (note.kind == Note::Kind::kNext) {
    if (auto entry = downloads_.extract(client)) SendPiece(client, std::move(entry.mapped()));
  } else if (note.kind == Note::Kind::kGet) {
    if (const auto found = values_.find(note[0]); found != values_.end()) {
      SendPiece(client, {.value = found->second});
    } else if (note[1].empty()) {
      send_(client, {.kind = Note::Kind::kPiece});
    } else {
      waiting_[note[0]].push_back(client);
    }
  }
}

void StoreServer::Take(int client, const Note& piece) {
  uploads_[client] += piece[0];
  if (piece[1].empty()) {
    const auto value = std::make_shared<const std::string>(std::move(uploads_.extract(client).mapped()));
    values_[piece[2]] = value;
    if (const auto entry = waiting_.extract(piece[2])) {
      for (const int waiter : entry.mapped()) SendPiece(waiter, {.value = value});
    }
  }
  send_(client, {.kind = Note::Kind::kPiece});
}

void StoreServer::SendPiece(int client, Download download) {
  const std::string piece = download.value->substr(download.sent, kLongestField);
  download.sent += piece.size();
  const bool has_more = download.sent < download.value->size();
  if (has_more) downloads_[client] = std::move(download);
  send_(client, {.kind = Note::Kind::kPiece, .fields = {piece, Flag(has_more)}});
}

}  // namespace mplan
