#include "runtime/telemetry/wording.h"

#include <fmt/format.h>

#include <cmath>

#include "support/units.h"

namespace mplan {

std::string FormatDuration(double seconds) {
  const int64_t whole = std::llround(seconds);
  const int64_t minutes = whole / 60;
  const int64_t hours = minutes / 60;
  if (minutes == 0) return fmt::format("{}s", whole);
  if (hours == 0) return fmt::format("{}m{:02}s", minutes, whole % 60);
  if (hours < 24) return fmt::format("{}h{:02}m", hours, minutes % 60);
  return fmt::format("{}d{:02}h", hours / 24, hours % 24);
}

std::string FormatThroughput(double tokens_per_s) {
  return (std::isfinite(tokens_per_s) ? FormatCount(std::llround(tokens_per_s)) : "?") + " tokens/s";
}

std::string FormatMfu(double mfu) { return fmt::format("MFU {:.1f}%", 100 * mfu); }

std::string FormatDropped(double fraction) { return fmt::format("dropped {:.3g}%", 100 * fraction); }

std::string FormatEvaluation(const EvaluationRecord& record) {
  return fmt::format("{} after step {} | loss {:.4f} | perplexity {:.6g}{}", record.split, record.step,
                     record.loss, std::exp(record.loss), record.is_whole ? "" : " | " + record.source);
}

}  // namespace mplan
