#include "runtime/telemetry/standard_streams.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>

namespace mplan {
namespace {

template <int kDescriptor>
ssize_t WriteOrDrop(void* /*cookie*/, const char* data, size_t size) {
  for (size_t written = 0; written < size;) {
    const ssize_t count = write(kDescriptor, data + written, size - written);
    if (count < 0 && errno != EINTR) break;
    if (count > 0) written += count;
  }
  return static_cast<ssize_t>(size);
}

template <int kDescriptor>
void Replace(FILE*& stream, int buffering) {
  FILE* const lenient = fopencookie(nullptr, "w", {.write = WriteOrDrop<kDescriptor>});
  if (lenient == nullptr) return;
  std::setvbuf(lenient, nullptr, buffering, 0);
  std::fflush(stream);
  stream = lenient;
}

}  // namespace

// In glibc the standard streams are variables that a program may set.
void DropFailedPrints() {
  std::signal(SIGPIPE, SIG_IGN);
  Replace<STDOUT_FILENO>(stdout, isatty(STDOUT_FILENO) != 0 ? _IOLBF : _IOFBF);
  Replace<STDERR_FILENO>(stderr, _IONBF);
}

}  // namespace mplan
