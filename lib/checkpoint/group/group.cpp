#include "dscheckpoint/group.hpp"

#include "base/failure.hpp"
#include "checkpoint/group/coordinator.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/checksum.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint {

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
  const aio::Path key = store::key_of(path);
  const std::lock_guard lock(mutex_);
  const auto found = call_counts_.find(key);
  return found == call_counts_.end() ? 0 : found->second;
}

void Group::set_store(std::shared_ptr<KeyValueStore> store) {
  const std::lock_guard lock(mutex_);
  store_.swap(store);
}

void Group::withdraw(const std::filesystem::path& path, const Fault& why,
                     const IoOptions& options) {
  checkpoint::withdraw({this, path}, std::make_exception_ptr(Error(why)), options);
}

checkpoint::CallId::CallId(Group* group, aio::Path path) : directory(std::move(path)) {
  if (group == nullptr) return;
  static_cast<Call&>(*this) = {group->rank_, group->size_, group->timeout_, group->job_id_};
  if (!is_alone()) directory = store::locate(directory);
  const aio::Path key = store::key_of(directory);
  const std::lock_guard lock(group->mutex_);
  serial = group->call_counts_[key]++;
  if (is_alone() || !group->store_) return;
  // Keys use only the last path component, as ranks may mount one file system at different paths.
  const aio::Path name = key.filename();
  key_value_store = group->store_;
  key_prefix = text("{}/{}-{}/", job_id, format::to_hex(format::checksum(bytes_of(to_utf8(name)))),
                    group->counts_by_name_[name]++);
}

} // namespace dscheckpoint
