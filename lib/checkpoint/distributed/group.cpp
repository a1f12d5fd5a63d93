#include "dscheckpoint/group.hpp"

#include "aio/location.hpp"
#include "base/failure.hpp"
#include "checkpoint/distributed/rendezvous.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/checksum.hpp"

namespace dscheckpoint {
namespace {

aio::Path counted_path(const aio::Path& path) {
  return aio::tidy_path(aio::locate(path).lexically_normal());
}

} // namespace

Group::Group(std::uint32_t rank, std::uint32_t size, std::string_view job,
             std::chrono::milliseconds timeout)
    : rank_(rank), size_(size), job_id_(format::to_hex(format::checksum(bytes_of(job)))),
      timeout_(timeout) {
  check_limit("the size of the group", size, limits::max_group_size);
  if (rank >= size) refuse("there is no rank {} in a group of {}", rank, size);
  if (job.empty()) refuse("the job needs a name that is the same on all ranks, and new");
  if (timeout.count() <= 0 || timeout > std::chrono::hours(24 * 365)) {
    refuse("the timeout must be from a millisecond to a year, not {} ms", timeout.count());
  }
}

std::uint64_t Group::call_count(const std::filesystem::path& path) const {
  const aio::Path key = counted_path(path);
  const std::lock_guard lock(mutex_);
  const auto found = call_counts_.find(key);
  return found == call_counts_.end() ? 0 : found->second;
}

void Group::withdraw(const std::filesystem::path& path, const Fault& why,
                     const IoOptions& options) {
  checkpoint::withdraw(checkpoint::CallId(*this, path), std::make_exception_ptr(Error(why)),
                       options);
}

checkpoint::CallId::CallId(Group& group, const aio::Path& path)
    : rank(group.rank_), size(group.size_), timeout(group.timeout_), job_id(group.job_id_),
      directory(aio::locate(path)) {
  const aio::Path key = counted_path(directory);
  const std::lock_guard lock(group.mutex_);
  serial = group.call_counts_[key]++;
}

} // namespace dscheckpoint
