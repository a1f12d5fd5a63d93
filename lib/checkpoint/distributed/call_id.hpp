// A rank's place in one of its group's calls for a path.
#pragma once

#include "aio/os.hpp"
#include "dscheckpoint/group.hpp"

namespace dscheckpoint::checkpoint {

struct CallId {
  CallId(Group& group, const aio::Path& path); // takes the next one

  std::uint32_t rank;
  std::uint32_t size;
  std::chrono::milliseconds timeout;
  std::string job_id;
  aio::Path directory;
  std::uint64_t serial = 0;
};

} // namespace dscheckpoint::checkpoint
