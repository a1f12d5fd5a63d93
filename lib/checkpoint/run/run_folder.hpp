// The contents of a run folder: which steps it holds, and whose they are.
#pragma once

#include "dscheckpoint/manager.hpp"
#include "store/manifest.hpp"

#include <set>

namespace dscheckpoint::checkpoint {

struct Step : StepInfo {
  bool of_this_run = false; // as `owned`, but also if it was moved elsewhere and linked back
  std::string version;      // it differs after any commit, deletion or new save in the folder
  std::string run_id;
  bool in_mirror = false;

  [[nodiscard]] bool has_manifest() const { return !created.empty(); }
};

// A file of these shards that is missing or has the wrong size, if there is one.
std::optional<Fault> find_wrong_size(aio::Context& context, const aio::Path& directory,
                                     const std::vector<ShardInfo>& shards);

// Whether `one` was saved before `other`. Checkpoints that were copied in come first, and a step
// with no manifest to give its place comes last, where it will be noticed.
bool saved_before(const Step& one, const Step& other);

// A run is known by an empty file, run-ID, whose id each of its manifests repeats with the step.
// So neither a checkpoint from another run nor a copy under another name passes for its own.
class RunFolder {
public:
  struct Names {
    std::set<std::string> run_ids;
    std::vector<std::uint64_t> steps;   // ascending
    std::vector<std::string> leftovers; // of resumes and deletions, which may still be running
  };

  explicit RunFolder(aio::Path root) : root_(std::move(root)) {}

  [[nodiscard]] const aio::Path& root() const { return root_; }
  [[nodiscard]] aio::Path path_of(std::uint64_t step) const;

  [[nodiscard]] Names read_names(aio::Context& context) const;
  [[nodiscard]] std::set<std::string> marks(aio::Context& context, const Names& names) const; // IDs
  [[nodiscard]] bool is_marked(aio::Context& context, const std::string& id) const;
  void mark(aio::Context& context, const std::string& id) const;
  // The run's id. A new one is made durable, and added to `names`.
  std::string claim(aio::Context& context, Names& names) const;
  void collect_leftovers(aio::Context& context, const Names& names,
                         store::Collection& collection) const;

  // None if that name is no step: it is gone, or holds nothing that a save wrote.
  [[nodiscard]] std::optional<Step> describe(aio::Context& context, const Names& names,
                                             std::uint64_t step) const;
  // As list_run(). Even while a writer rotates steps, the list has the step that was the latest
  // when the call began, or a later one.
  [[nodiscard]] std::vector<Step> list(aio::Context& context) const;

  void forget_all_but(const Names& names); // frees what it remembers of steps that are gone

private:
  struct Summary {
    std::string seal;
    std::optional<RunRecord> run;
    std::string created;
    std::uint64_t manifest_bytes = 0; // with the backup
    std::vector<ShardInfo> shards;
  };

  std::optional<Step> look(aio::Context& context, const Names& names, std::uint64_t step) const;
  void describe_committed(aio::Context& context, const Names& names, Step& info) const;

  aio::Path root_;
  mutable std::map<std::uint64_t, Summary> summaries_; // so that each manifest is parsed once
};

} // namespace dscheckpoint::checkpoint
