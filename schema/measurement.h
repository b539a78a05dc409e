// What `mrun --calibrate` times and the cost model looks up, and how a profile spells it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "schema/ops/traits.h"

namespace mplan {

// The share of a link's peak rate that a large collective reaches.
inline constexpr double kLinkEfficiency = 0.8;

// All that an op's time mostly depends on. Experts' rows are counted as under even routing.
struct KernelShape {
  std::string op;  // Its definition's name for profiles.
  // What it multiplies, or else what the run computes in. BF16 stands for both 16-bit types, and E4M3 for
  // both of FP8.
  pb::DType type = pb::BF16;
  // So many GEMMs of [rows, depth] and [depth, cols]; in attention, of the queries and the keys. A scan
  // has so many chains, each of `depth` steps. Any other op has no depth, and the rows and columns of its
  // first operand.
  double groups = 1;
  double rows = 0;
  double cols = 0;
  double depth = 0;
  double bytes = 0;                          // Read and written.
  CostClass cost = CostClass::kMemoryBound;  // Follows from `op`.

  auto operator<=>(const KernelShape&) const = default;
};

// An op that communicates has the shape of the copies that stand in for it in a rehearsal.
KernelShape ShapeOf(const pb::Plan& plan, const pb::Program& program, const pb::Op& op, bool accumulates);

// One word for what else decides which code the op runs, such as "transpose_a+add" or "residual+sum".
std::string FlavourOf(const pb::Plan& plan, const pb::Program& program, const pb::Op& op, bool accumulates);

// Nothing if no op of this release has that name in profiles.
std::optional<CostClass> CostClassOfProfileName(std::string_view name);

struct KernelTime {
  KernelShape shape;
  std::string flavour;
  double seconds = 0;
};

// A message from one rank to another. The other kinds are collectives.
inline constexpr std::string_view kSend = "send";

// "all_reduce" and so on.
std::string_view CollectiveName(pb::Collective::Kind kind);
std::optional<pb::Collective::Kind> FindCollective(std::string_view name);

struct CollectiveTime {
  std::string kind;
  int members = 0;
  int nodes = 0;
  double bytes = 0;  // Of the larger operand.
  double seconds = 0;
};

// A line of a profile has these words.
inline constexpr std::string_view kKernelColumns =
    "OP TYPE FLAVOUR GROUPS ROWS COLS DEPTH BYTES MICROSECONDS";
inline constexpr std::string_view kCollectiveColumns = "KIND MEMBERS NODES BYTES MICROSECONDS";

std::string FormatLine(const KernelTime& time);
std::string FormatLine(const CollectiveTime& time);
// A kernel's op may be one that this version does not know.
std::optional<KernelTime> ParseKernelTime(std::string_view line);
std::optional<CollectiveTime> ParseCollectiveTime(std::string_view line);

}  // namespace mplan
