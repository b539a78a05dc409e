#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace mplan {

// Owns a TCP socket. Addresses are numeric, in either family.
class Socket {
 public:
  Socket() = default;
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(other.Release()) {}
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  // An empty address means all of this machine's, and port 0 any free one. The result is not open
  // if the port is taken.
  static Socket Listen(const std::string& address, int port);
  // The result is not open if nothing answers in time.
  static Socket Connect(const std::string& address, int port, std::chrono::milliseconds patience);
  // The result is not open if no connection is waiting, or no descriptor is free for it yet.
  Socket Accept() const;
  // Closes the port, even where other processes have inherited the socket.
  void StopListening();

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  int Release() { return std::exchange(descriptor_, -1); }

  // Of this end.
  std::string Address() const;
  int Port() const;
  // Empty once the peer is gone.
  std::string PeerAddress() const;

  // Never blocks. A peer that is gone shows in Receive.
  void Send(std::string_view bytes) const;
  // What has arrived, which may be nothing, or no value once the peer is gone.
  std::optional<std::string> Receive() const;
  void AwaitInput(std::chrono::milliseconds patience) const;

 private:
  int descriptor_ = -1;
};

// Waits for input on many sockets. Closing one ends its watch.
class Poller {
 public:
  enum class Wake : uint8_t { kWhileUnread, kOnArrival };

  Poller();

  // False, with errno set, if the kernel refuses.
  [[nodiscard]] bool Watch(const Socket& socket, Wake wake) const;
  // The descriptors that have input.
  std::vector<int> Wait(std::chrono::milliseconds patience) const;

 private:
  Socket epoll_;
};

// How many descriptors this process may have open.
int64_t DescriptorLimit();
// To the hard limit. Rank 0 keeps a socket for each rank, and NCCL one for each InfiniBand connection.
void RaiseDescriptorLimit();

// A host's addresses, IPv4 first. Throws if it has none.
std::vector<std::string> Resolve(const std::string& host);

bool IsLoopback(std::string_view address);
std::string HostName();

}  // namespace mplan
