#include "runtime/telemetry/wording.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>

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

std::string FormatSpike(const StepRecord& record) {
  constexpr int64_t kMostDocuments = 12;
  const Spike& spike = record.spike.value();
  std::string text = fmt::format("spike at step {}: ", record.step);
  text += spike.usual_loss ? fmt::format("the loss is {:.4f}, where recent steps have {:.4f}", record.loss,
                                         *spike.usual_loss)
                           : fmt::format("the gradient's norm is {:.3f}", record.grad_norm);
  if (record.skipped) text += ", and the step was skipped";
  text +=
      fmt::format("; it read samples {} to {}", spike.first_sample, spike.first_sample + record.batch - 1);
  for (const auto& [path, share] : spike.datasets) {
    const int64_t shown = std::min(std::ssize(share.documents), kMostDocuments);
    text += fmt::format("\n  {} of {}, from documents {}", share.samples, path,
                        fmt::join(share.documents.begin(), std::next(share.documents.begin(), shown), ", "));
    if (const int64_t more = std::ssize(share.documents) - shown; more > 0)
      text += fmt::format(" and {} more", FormatCount(more));
  }
  return text;
}

std::string FormatStraggler(const Straggler& straggler, int64_t step) {
  return fmt::format(
      "straggler at step {}: rank {} on {}{} takes {:.0f}% longer to compute than its like ranks", step,
      straggler.rank, straggler.node, straggler.gpu.empty() ? "" : fmt::format(" ({})", straggler.gpu),
      100 * (straggler.slowdown - 1));
}

}  // namespace mplan
