// The code path that every save takes: one rank's side of the save, in a group of any size.
#pragma once

#include "checkpoint/group/coordinator.hpp"
#include "checkpoint/save/planning.hpp"
#include "checkpoint/write/writer.hpp"
#include "format/part_merge.hpp"
#include "store/registry.hpp"

namespace dscheckpoint::checkpoint {

// Hooks that a Manager adds to a save. Only rank 0 runs them, while the other ranks wait.
struct Duties {
  // Runs before anything is written. It may set the options `run` and `overwrite`, and `base`,
  // which then applies to all ranks and must be in the same folder as the checkpoint.
  std::function<void(aio::Context&, SaveOptions&, const store::Spared&)> before;
  // Asked at the commit: whether to replace a checkpoint that has appeared since the save began.
  std::function<bool()> may_replace;
  std::function<void(Manifest&)> amend; // runs when all data is written
  std::function<void(aio::Context&)> after;

  // These two are for every rank.
  std::optional<Venue> farewell;                       // of the Manager; see CallId
  std::function<void(const SaveResult&)> on_committed; // rank 0 runs it before `after`
};

// Constructing a Save counts as the group's next call for the path, and validates the options. From
// then on, any failure is also reported to the other ranks.
class Save {
public:
  Save(const aio::Path& path, SaveOptions options);

  [[nodiscard]] bool is_alone() const { return call_.is_alone(); }
  [[nodiscard]] aio::Context& context() { return context_.value(); } // holds the statistics
  [[nodiscard]] const store::Place& directory() const { return call_.directory; }
  // Whether the save is incremental, and so reads the contents twice. The answer is valid once the
  // first read of the contents has begun.
  [[nodiscard]] bool has_base() const { return has_base_; }

  // Runs `work`, which comes before write(). If it throws, this rank withdraws from the save.
  void prepare(const std::function<void()>& work);
  void set_duties(Duties duties) {
    duties_ = std::move(duties);
    call_.farewell = duties_.farewell;
  }

  SaveResult run(const Contents& contents);
  // The two steps of run(). divide() removes from `contents` what other ranks write, and must be
  // called inside prepare().
  void divide(Contents& contents);
  SaveResult write(const Contents& contents);

private:
  void add_origins(const Contents& contents);
  SaveResult lead(Coordinator& coordinator, const Contents& contents);
  SaveResult transact(Coordinator& coordinator, store::Store& place, const Contents& contents,
                      ManifestBuilder& builder);
  SaveResult follow(Coordinator& coordinator, const Contents& contents);
  [[nodiscard]] Intent intent_of(const ManifestBuilder& builder);
  Plan make_plan(Coordinator& coordinator, const ManifestBuilder& builder);
  void collect_parts(Coordinator& coordinator, format::PartMerger& merger, Written own,
                     bool is_indexed) const;

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  CallId call_;
  SaveOptions options_;
  std::optional<aio::Context> context_; // made in prepare(), because bad options make it throw
  Duties duties_;
  std::optional<Holdings> holdings_;  // set only in a group of several ranks
  std::atomic<bool> has_base_{false}; // rank 0 may choose a base after the capture has begun
  std::atomic<bool> attended_{false}; // set by write() or a withdrawal, whichever comes first
};

} // namespace dscheckpoint::checkpoint
