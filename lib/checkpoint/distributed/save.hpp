// The one path of every save: one rank's side of it, in a group of any size.
#pragma once

#include "checkpoint/distributed/coordinator.hpp"
#include "checkpoint/distributed/replica_assignment.hpp"
#include "checkpoint/write/writer.hpp"

namespace dscheckpoint::checkpoint {

// What a Manager adds to a save. Rank 0 alone does it, while the others wait.
struct Duties {
  // It may set `run`, `overwrite`, and for all ranks a `base` that lies beside the checkpoint.
  std::function<void(aio::Context&, SaveOptions&, const store::Spared&)> before;
  std::function<bool()> may_replace; // a checkpoint that has come since; asked at the commit
  std::function<void(aio::Context&)> after;
};

// Making one counts as the group's next call for the path, and refuses bad options. However it
// fails from then on, the other ranks are told.
class Save {
public:
  Save(const aio::Path& path, SaveOptions options);

  [[nodiscard]] bool is_alone() const { return call_.is_alone(); }
  [[nodiscard]] aio::Context& context() { return context_.value(); } // it keeps the statistics
  [[nodiscard]] const aio::Path& directory() const { return call_.directory; }
  // Whether the contents are read twice. It is known once the first read has begun.
  [[nodiscard]] bool has_base() const { return has_base_; }

  // Runs `work`, which comes before write(). If it throws, this rank withdraws from the save.
  void prepare(const std::function<void()>& work);
  void set_duties(Duties duties) { duties_ = std::move(duties); }

  SaveResult run(const Contents& contents);
  // Its two steps. The first, inside prepare(), removes what other ranks write.
  void divide(Contents& contents);
  SaveResult write(const Contents& contents);

private:
  void add_origins(const Contents& contents);
  SaveResult lead(Coordinator& coordinator, const Contents& contents);
  SaveResult transact(Coordinator& coordinator, store::Store& place, const Contents& contents,
                      ManifestBuilder& builder);
  SaveResult follow(Coordinator& coordinator, const Contents& contents);
  void merge_parts(Coordinator& coordinator, store::Store& place, Written& written);

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  CallId call_;
  SaveOptions options_;
  std::optional<aio::Context> context_; // made in prepare(), as it refuses bad options
  Duties duties_;
  std::optional<Holdings> holdings_;  // only with other ranks
  std::atomic<bool> has_base_{false}; // rank 0 may name one after the capture has begun
  std::atomic<bool> attended_{false}; // by the writer or by a withdrawal, whichever came first
};

} // namespace dscheckpoint::checkpoint
