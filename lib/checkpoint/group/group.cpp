#include "dscheckpoint/group.hpp"

#include "base/failure.hpp"
#include "checkpoint/group/coordinator.hpp"
#include "checkpoint/group/exchange.hpp"
#include "checkpoint/group/job_name.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/checksum.hpp"
#include "store/manifest.hpp"
#include "store/saves.hpp"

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

Group::Group(std::uint32_t rank, std::uint32_t size, std::shared_ptr<KeyValueStore> store,
             std::chrono::milliseconds timeout, const IoOptions& options)
    : Group(rank, size, store::new_id(), timeout) {
  using checkpoint::CallId;
  if (!store) refuse("a group without a job name needs a key-value store");
  store_ = std::move(store);
  if (size == 1) return;
  const checkpoint::Topic topic = checkpoint::Topic::exchange;
  if (rank != 0) job_id_ = ask_for_job_id(CallId(this, {}, topic, CallId::Turn::peek), options);
  confirm_job_id(CallId(this, {}, topic), options);
}

std::vector<std::string> Group::gather(const std::filesystem::path& place, const Work& work,
                                       const IoOptions& options) {
  return checkpoint::split_results(checkpoint::exchange({this, place, checkpoint::Topic::exchange},
                                                        work, checkpoint::join_results, options));
}

std::string Group::broadcast(const std::filesystem::path& place, const Work& work,
                             const IoOptions& options) {
  return checkpoint::exchange(
      {this, place, checkpoint::Topic::exchange}, nullptr,
      [&](const std::vector<std::string>& /*arrivals*/) { return work(); }, options);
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

checkpoint::CallId::CallId(Group* group, aio::Path path, Topic topic, Turn turn)
    : directory(std::move(path)) {
  if (group == nullptr) return;
  static_cast<Call&>(*this) = {group->rank_, group->size_, group->timeout_, group->job_id_};
  if (!is_alone() && !directory.empty()) directory = store::locate(directory);
  const bool counts_by_path = topic == Topic::path || topic == Topic::farewell;
  const aio::Path key = counts_by_path ? store::key_of(directory) : aio::Path();
  const auto next = [&](std::uint64_t& count) { return turn == Turn::take ? count++ : count; };
  const std::lock_guard lock(group->mutex_);
  if (!is_alone()) key_value_store = group->store_;
  // Keys use only the last path component, as ranks may mount one file system at different paths.
  const aio::Path name = key.filename();
  const auto name_hash = [&] { return format::to_hex(format::checksum(bytes_of(to_utf8(name)))); };
  if (topic != Topic::path) {
    // These serials are above those of any path, so the job's own clean-up spares their boards.
    const auto number = static_cast<std::uint32_t>(topic);
    serial = (std::uint64_t{number} << 40U) + next(group->counts_by_topic_[{number, name}]);
    key_prefix = text("{}/{}{}/", job_id, name.empty() ? "" : name_hash() + '.', serial);
    return;
  }
  serial = next(group->call_counts_[key]);
  if (key_value_store) {
    key_prefix = text("{}/{}-{}/", job_id, name_hash(), next(group->counts_by_name_[name]));
  }
}

void checkpoint::CallId::name_by(std::uint64_t number) {
  serial = (number >> 2U) | (std::uint64_t{1} << 62U); // above those of any topic
  key_prefix = text("{}/{}/", job_id, serial);
}

checkpoint::CallId checkpoint::CallId::at(const Venue& venue) const {
  CallId other = *this;
  other.directory = venue.directory;
  other.serial = venue.serial;
  other.key_prefix = venue.key_prefix;
  other.farewell.reset();
  return other;
}

} // namespace dscheckpoint
