// The contents of a run folder: which steps it holds, whose they are, and how one is deleted.
#pragma once

#include "checkpoint/directory.hpp"
#include "dscheckpoint/manager.hpp"

#include <set>

namespace dscheckpoint::checkpoint {

// A run is known by an empty file, run-ID, whose id each of its manifests repeats with the step.
// So neither a checkpoint from another run nor a copy under another name passes for its own.
class RunFolder {
public:
  explicit RunFolder(aio::Path root) : root_(std::move(root)) {}

  [[nodiscard]] const aio::Path& root() const { return root_; }
  [[nodiscard]] aio::Path path_of(std::uint64_t step) const;

  std::vector<StepInfo> list(aio::Context& context); // as list_run()
  std::string claim(aio::Context& context);          // the run's id, made durable if it is new
  Garbage collect(aio::Context& context, bool dry_run, const Spared& spared = {}) const;

private:
  // What listing needs of a manifest. It is kept, so that each is parsed once and not at each save.
  struct Summary {
    std::string seal;
    std::optional<RunRecord> run;
    std::string created;
    std::uint64_t manifest_bytes = 0; // with the spare
    std::vector<ShardInfo> shards;
  };

  struct Names {
    std::set<std::string> run_ids;
    std::vector<std::uint64_t> steps;
    std::vector<std::string> meetings; // of groups that were resuming
  };

  [[nodiscard]] Names read_names(aio::Context& context) const;
  StepInfo describe(aio::Context& context, const Names& names, std::uint64_t step);
  void describe_committed(aio::Context& context, const Names& names, const std::string& seal,
                          StepInfo& info);

  aio::Path root_;
  std::map<std::uint64_t, Summary> summaries_;
};

// The checkpoint stops being one, durably and in one step, before any of its data goes. What a
// crash leaves is an abandoned save. Other people's files stay, and then so does the folder.
void delete_checkpoint(aio::Context& context, const aio::Path& directory);

// The steps to resume from, the latest first.
class Candidates {
public:
  using Warn = std::function<void(const std::string&)>;

  explicit Candidates(std::vector<StepInfo> steps) : steps_(std::move(steps)) {}

  // The next complete one. After the last: null if none was ever committed, and else it throws.
  const StepInfo* next(const aio::Path& root, const Warn& warn);
  void pass_over(std::optional<Fault> fault, const Warn& warn); // the one that next() gave

private:
  std::vector<StepInfo> steps_;
  std::vector<Fault> faults_;
};

std::optional<StepInfo> use_latest(const aio::Path& root, const std::vector<StepInfo>& steps,
                                   const std::function<void(const StepInfo&)>& use,
                                   const std::function<void(const std::string&)>& warn);

} // namespace dscheckpoint::checkpoint
