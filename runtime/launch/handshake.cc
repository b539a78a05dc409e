#include "runtime/launch/handshake.h"

#include <fmt/format.h>

namespace mplan {
namespace {

// No field of a note holds the separator.
std::string Statement(Note::Kind kind, int port, const std::string& host_nonce,
                      const std::string& rank_nonce) {
  return fmt::format("mrun {} {}\x1f{}\x1f{}", static_cast<char>(kind), port, host_nonce, rank_nonce);
}

// Lets a rank know its own job, without naming the job to every caller.
std::string JobMark(const std::string& nonce, const std::string& job) {
  return Hmac("mrun job " + nonce, job);
}

}  // namespace

Note Handshake::Challenge(const std::string& job) const {
  return {.kind = Note::Kind::kChallenge, .fields = {nonce_, JobMark(nonce_, job)}};
}

std::optional<Note> Handshake::Welcome(const Note& proof) const {
  if (!secret_.HasSigned(Statement(Note::Kind::kProof, port_, nonce_, proof[0]), proof[1]))
    return std::nullopt;
  return Note{.kind = Note::Kind::kWelcome,
              .fields = {secret_.Sign(Statement(Note::Kind::kWelcome, port_, nonce_, proof[0]))}};
}

bool Handshake::IsOfJob(const Note& challenge, const std::string& job) {
  return challenge[1] == JobMark(challenge[0], job);
}

Note Handshake::Proof(const Note& challenge) const {
  return {.kind = Note::Kind::kProof,
          .fields = {nonce_, secret_.Sign(Statement(Note::Kind::kProof, port_, challenge[0], nonce_))}};
}

bool Handshake::IsWelcome(const Note& challenge, const Note& answer) const {
  return secret_.HasSigned(Statement(Note::Kind::kWelcome, port_, challenge[0], nonce_), answer[0]);
}

}  // namespace mplan
