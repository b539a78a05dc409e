// The GPU memory that NCCL takes for a communicator. mplan reserves it, and mrun compares it with NCCL's
// count.
#pragma once

#include <cstdint>

#include "schema/traffic.h"

namespace mplan {

// What decides that memory, beside the traffic.
struct CommunicatorSetup {
  int members = 1;
  int most_neighbours = 1;    // The most members on one node.
  int fewest_neighbours = 1;  // The fewest on a node that has any.
  int min_ctas = 0;           // Zero leaves NCCL's own choice.
  int max_ctas = 0;
  bool rings_only = false;  // As in a deterministic run.
  bool multicast = true;    // NVLink's switches may sum and copy.
};

// Of the family's most demanding group.
CommunicatorSetup SetupOf(const pb::Plan& plan, pb::Axis axis);

// It counts every algorithm that NCCL may choose for the traffic, since each connects at its first use.
int64_t CommunicatorBytes(const CommunicatorSetup& setup, const Traffic& traffic);

// The SMs that one of its kernels holds: a large collective, or sends and receives with so many peers.
int CollectiveSms(const CommunicatorSetup& setup);
int MessageSms(const CommunicatorSetup& setup, int peers);

// All the communicators of the rank that needs most.
int64_t NcclBytes(const pb::Plan& plan);

}  // namespace mplan
