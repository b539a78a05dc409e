#pragma once

#include <memory>
#include <span>
#include <string>

#include "runtime/device/device.h"
#include "runtime/kernels/binding.h"

namespace mplan {

class Store;

inline View ViewOfBytes(std::byte* data, int64_t count) {
  return {.data = data, .dtype = pb::U8, .rows = 1, .cols = count, .stride = count};
}

// One end of a message between two members of a group.
struct P2pOp {
  View tensor;
  int peer = 0;  // Its coordinate.
  bool sends = false;
  float seconds = 0;  // Its share of the time that the plan expects of its direction.
};

// One rank's communicators. They are all connected before anything is bound, and must outlive
// what is bound. No call times out: the launch layer watches for hangs.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual Kernel Bind(const pb::Collective& op, View x, View out) = 0;
  // Enqueues messages that start together. Those between the same two ranks pair up in order.
  virtual void Exchange(pb::Axis axis, std::span<const P2pOp> messages, Stream stream) = 0;

  // The rank's arena, if its peers have mapped it. Otherwise null.
  virtual std::byte* SharedArena() const { return nullptr; }

  // Throws if communication has failed. The host calls it while it waits for the device.
  virtual void Poll() = 0;
};

// For ranks on CPUs. The others reach this one at the numeric `address`.
std::unique_ptr<Collectives> ConnectGloo(const Rank& rank, Store& store, const std::string& address);

// Stands in for all other ranks, with values that keep this one's tensors finite. With `links`, each also
// takes the time that the plan expects, and holds the SMs or the copy engine that NCCL would. An all-gather
// by copy engines writes nothing, as that would take SMs.
std::unique_ptr<Collectives> MakeFakeCollectives(const Rank& rank, Device& device, bool links = false);

}  // namespace mplan
