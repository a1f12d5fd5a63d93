// Threads as the ranks of a group, and a key-value store for them.
#pragma once

#include "unit/common.hpp"

#include <atomic>
#include <future>

namespace dscheckpoint::testing {

using Failures = std::vector<std::optional<Error>>;

inline SaveOptions as_rank(std::uint32_t rank, std::uint32_t size, std::string_view job = "job") {
  SaveOptions options = small_blocks();
  options.group = std::make_shared<Group>(rank, size, job, std::chrono::seconds(60));
  return options;
}

inline Failures on_ranks(std::uint32_t size, const std::function<void(std::uint32_t)>& work) {
  std::vector<std::future<std::optional<Error>>> ranks;
  for (std::uint32_t rank = 0; rank < size; ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank]() -> std::optional<Error> {
      try {
        work(rank);
        return std::nullopt;
      } catch (const Error& error) {
        return error;
      }
    }));
  }
  Failures failures;
  for (auto& rank : ranks) failures.push_back(rank.get());
  return failures;
}

inline void check_all_say(const Failures& failures, std::string_view words) {
  for (const std::optional<Error>& failure : failures) {
    const std::string said = failure ? failure->what() : "success";
    INFO(said);
    CHECK(said.find(words) != std::string::npos);
  }
}

// Request number `fails_at` throws, and so does each one after it if the failure is `lasting`.
class MemoryKeys final : public KeyValueStore {
public:
  explicit MemoryKeys(std::uint64_t fails_at = 0, bool lasting = false)
      : fails_at_(fails_at), lasting_(lasting) {}

  void set(const std::string& key, const std::string& value) override {
    const auto lock = admit();
    values_[key] = value;
  }
  void append(const std::string& key, const std::string& value) override {
    const auto lock = admit();
    values_[key] += value;
  }
  std::optional<std::string> get(const std::string& key) override {
    const auto lock = admit();
    return values_.contains(key) ? std::optional(values_[key]) : std::nullopt;
  }
  void remove(const std::string& key) override {
    const auto lock = admit();
    values_.erase(key);
  }

  [[nodiscard]] bool has_failed() const { return count_ >= fails_at_; }
  [[nodiscard]] std::size_t size() {
    const std::lock_guard lock(mutex_);
    return values_.size();
  }

private:
  std::unique_lock<std::mutex> admit() {
    const std::uint64_t number = ++count_;
    if (number == fails_at_ || (lasting_ && number > fails_at_)) throw std::runtime_error("reset");
    return std::unique_lock(mutex_);
  }

  std::uint64_t fails_at_;
  bool lasting_;
  std::atomic<std::uint64_t> count_ = 0;
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

} // namespace dscheckpoint::testing
