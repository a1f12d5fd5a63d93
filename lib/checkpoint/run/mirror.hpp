// A run's mirror: copying a step there, and its own retention.
#pragma once

#include "checkpoint/run/retention.hpp"

#include <atomic>
#include <mutex>

namespace dscheckpoint::checkpoint {

class Mirror {
public:
  Mirror(const aio::Path& root, const ManagerOptions& options);

  [[nodiscard]] const Retention& rules() const { return rules_; }
  void upload(aio::Context& context, std::uint64_t step); // one thread at a time

  void note_saved(std::uint64_t step); // a Manager that has saved nothing deletes nothing
  void note_damaged(std::uint64_t step);

private:
  void rotate(aio::Context& context, std::uint64_t uploaded);
  bool is_damaged(std::uint64_t step);

  const RunFolder from_;
  const RunFolder to_;
  Retention rules_;
  const bool verify_;
  StepCache cache_;
  std::set<std::uint64_t> warned_of_;

  std::atomic<bool> has_saved_{false};
  std::mutex mutex_;
  std::set<std::uint64_t> found_damaged_;
};

} // namespace dscheckpoint::checkpoint
