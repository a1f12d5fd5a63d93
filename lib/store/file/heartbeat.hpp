// Signs of life, which tell a slow rank from a dead one. No two machines' clocks are compared.
#pragma once

#include "aio/file.hpp"
#include "aio/ticker.hpp"

namespace dscheckpoint::store {

// Creates a file, holds its lock, and adds a byte to it several times in each `timeout`. Others go
// by its size, as they cannot read it where locks are mandatory.
// It has a thread of its own, so it goes on while the rank is blocked in a sync.
class Heartbeat {
public:
  Heartbeat(aio::Context& context, const aio::Path& path, std::chrono::milliseconds timeout);

private:
  aio::File file_;
  std::uint64_t count_ = 0;
  bool warned_ = false;
  std::optional<aio::Ticker> ticker_;
};

} // namespace dscheckpoint::store
