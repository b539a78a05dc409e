// Preloaded into a rank on the CPU, it makes all of its work take SLOWDOWN times as long. The rank reads the
// clock around each op, and there this spins for its share of the time since the last reading.
#include <dlfcn.h>

#include <chrono>
#include <cstdlib>

using Clock = std::chrono::steady_clock;

#define STEADY_NOW "_ZNSt6chrono3_V212steady_clock3nowEv"

Clock::time_point Now() asm(STEADY_NOW);

Clock::time_point Now() {
  constexpr auto kLongestOp = std::chrono::milliseconds(20);  // Anything longer was a wait.
  static const auto original = reinterpret_cast<Clock::time_point (*)()>(dlsym(RTLD_NEXT, STEADY_NOW));
  static const char* const given = std::getenv("SLOWDOWN");
  static const double slowdown = given != nullptr ? std::strtod(given, nullptr) : 1;
  thread_local Clock::time_point last;
  Clock::time_point now = original();
  if (now - last < kLongestOp) {
    const auto until = last + (now - last) * slowdown;
    while (now < until) now = original();
  }
  return last = now;
}
