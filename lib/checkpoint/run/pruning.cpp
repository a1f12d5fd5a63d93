#include "checkpoint/run/pruning.hpp"

#include "base/failure.hpp"
#include "checkpoint/derive/rewriting.hpp"
#include "checkpoint/run/retention.hpp"
#include "format/checksum.hpp"
#include "format/placeholder.hpp"
#include "store/sealed_keeping.hpp"

#include <algorithm>
#include <cerrno>

namespace dscheckpoint {
namespace checkpoint {
namespace {

store::Stored open_listed(aio::Context& context, const Step& step) {
  store::Stored stored = store::open_stored(context, step.place());
  if (stored.stamp != step.version) {
    fail(ErrorKind::incomplete, text("{} has been replaced meanwhile", to_utf8(step.path)));
  }
  return stored;
}

// A framework resumes in silence without a torch file that is missing, and fails on a placeholder.
void drop_from_step(Derivation& derivation, const std::vector<std::string>& dropped) {
  std::vector<std::string> pickles;
  for (const DerivedFile& file : derivation.files) {
    const auto has_ending = [&](const char* ending) { return file.path.ends_with(ending); };
    if (file.sealed && std::ranges::any_of(std::array{".pt", ".pth", ".bin", ".pkl"}, has_ending)) {
      pickles.push_back(file.path);
    }
  }
  PatternSet patterns(dropped);
  drop(derivation, patterns);
  for (const std::string& path : pickles) {
    if (std::ranges::count(derivation.files, path, &FileData::path) > 0) continue;
    const Data content(format::placeholder_text.data(), format::placeholder_text.size());
    derivation.files.push_back({{.path = path, .data = content, .sealed = true}});
  }
}

std::uint64_t derived_bytes(const Derivation& derivation) {
  const Manifest outline = outline_of(derivation);
  std::uint64_t total = content_bytes(outline); // of the tensors, as an outline has no extents
  for (const FileInfo& file : outline.files) total += own_bytes(outline, file);
  return total;
}

std::optional<std::uint64_t> bytes_to_drop(aio::Context& context, store::Stored stored,
                                           PatternSet& patterns) {
  Derivation derivation = derive(context, stored_tensors(context, std::move(stored)));
  const std::uint64_t before = derived_bytes(derivation);
  if (!drop(derivation, patterns)) return std::nullopt;
  return before - derived_bytes(derivation);
}

// Prunes a run that a job may still be saving to, and deleting from.
class FolderPruning {
public:
  FolderPruning(aio::Context& context, const RunFolder& folder, const Pruning& pruning)
      : context_(context), folder_(folder), pruning_(pruning), patterns_(pruning.drop) {}

  PruneResult run(bool dry_run) {
    find_steps();
    choose();
    check_patterns();
    const auto verify = [&] { check_survivor(context_, *survivor_, "No step was pruned"); };
    if (!dry_run && !chosen_.empty() && survivor_ != nullptr) unless_replaced(*survivor_, verify);
    aio::Path base;
    for (const Step& step : steps_) {
      const auto chosen = chosen_.find(&step);
      if (chosen != chosen_.end()) prune(step, chosen->second, dry_run, base);
      if (is_incremental_ && (chosen != chosen_.end() || !step.pruned.empty())) base = step.path;
    }
    return std::move(result_);
  }

private:
  void find_steps() {
    std::optional<Fault> of_latest;
    for (Step& step : folder_.list(context_)) {
      if (step.status == StepStatus::unreadable) throw Error(step.fault.value());
      // A step without its manifest does not say to which run it belongs.
      const bool is_nameless =
          step.status == StepStatus::damaged && !step.has_manifest() && !step.plain;
      if (step.superseded || step.is_aside || !(step.of_this_run || is_nameless)) continue;
      if (step.status == StepStatus::complete) {
        of_latest.reset();
        steps_.push_back(std::move(step));
      } else if (step.status == StepStatus::damaged) {
        result_.faults.push_back(step.fault.value());
        if (!is_nameless || steps_.empty() || step.step > steps_.back().step)
          of_latest = step.fault;
      }
    }
    if (of_latest) {
      of_latest->advice = "No step was pruned. Repair the latest step, or move it away";
      throw Error(*of_latest);
    }
    if (std::ranges::all_of(steps_, &Step::plain)) {
      refuse("{} holds no step that a Manager or the adapter of Trainer or Accelerate has saved; "
             "name the folder that holds the steps",
             to_utf8(folder_.root()));
    }
  }

  void choose() {
    for (std::size_t left = steps_.size(), whole_count = 0; left-- > 0;) {
      const Step& step = steps_[left];
      const bool stays_whole = step.pruned.empty() && ++whole_count <= pruning_.keep_whole;
      if (stays_whole && survivor_ == nullptr) survivor_ = &step;
      if (!step.plain && step.owned) {
        unless_replaced(step, [&] { examine(step, stays_whole); });
      } else if (!stays_whole) {
        context_.warn(text("{} is left as it is: {}", step.name,
                           step.plain ? "the framework wrote it by itself" : "it is a link"));
      }
    }
  }

  void examine(const Step& step, bool stays_whole) {
    store::Stored stored = open_listed(context_, step);
    for (const ShardInfo& shard : stored.manifest.shards) {
      const auto [user, is_new] = users_.try_emplace(format::to_hex(shard.table_checksum), &step);
      is_incremental_ = is_incremental_ || (!shard.sealed && user->second != &step);
    }
    const std::optional<std::uint64_t> size_bytes =
        bytes_to_drop(context_, std::move(stored), patterns_);
    if (size_bytes && !stays_whole) chosen_.emplace(&step, *size_bytes);
  }

  void check_patterns() const {
    for (const std::string& pattern : pruning_.drop) {
      const auto has_lost_it = [&](const Step& step) { return is_pruned_of(step, {pattern}); };
      if (users_.empty() && has_replaced_) continue;
      if (patterns_.has_matched(pattern) || std::ranges::any_of(steps_, has_lost_it)) continue;
      refuse("the pattern {} matches nothing in any step; inspect one for its names. The tensors "
             "of a safetensors file go only with that file",
             quote(pattern));
    }
  }

  void prune(const Step& step, std::uint64_t size_bytes, bool dry_run, const aio::Path& base) {
    try {
      unless_replaced(step, [&] {
        if (!dry_run) prune_step(context_, step, pruning_.drop, Compression::automatic, base);
        result_.steps.push_back({step.step, step.path, size_bytes});
      });
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      result_.faults.insert(result_.faults.end(), error.faults().begin(), error.faults().end());
    }
  }

  // A failure does not count if the job has meanwhile deleted the step, or saved it again.
  void unless_replaced(const Step& step, const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      const bool may_be_gone = is_damage(error) || error.fault().os_code == ENOENT;
      if (!may_be_gone || store::read_stamp(context_, step.place()) == step.version) throw;
      has_replaced_ = true;
    }
  }

  aio::Context& context_;
  const RunFolder& folder_;
  const Pruning& pruning_;
  PatternSet patterns_;
  std::vector<Step> steps_; // the sound ones, from the oldest save to the latest
  std::map<const Step*, std::uint64_t> chosen_; // with the bytes that each loses
  const Step* survivor_ = nullptr;              // the latest whole step
  std::map<std::string, const Step*> users_;    // of each shard, by its checksum
  bool is_incremental_ = false;
  bool has_replaced_ = false;
  PruneResult result_;
};

} // namespace

void check_pruning(const Pruning& pruning) {
  if (pruning.keep_whole == 0)
    refuse("at least one step must stay whole, or the run could not resume");
  for (const std::string& pattern : pruning.drop) {
    if (pattern.empty() || !is_utf8(pattern)) refuse("{} is no pattern to drop", quote(pattern));
  }
}

bool is_pruned_of(const Step& step, const std::vector<std::string>& drop) {
  return std::ranges::all_of(drop, [&](const std::string& pattern) {
    return std::ranges::count(step.pruned, pattern) > 0;
  });
}

bool has_prunable(aio::Context& context, const Step& step, PatternSet& patterns) {
  return bytes_to_drop(context, open_listed(context, step), patterns).has_value();
}

void prune_step(aio::Context& context, const Step& step, const std::vector<std::string>& drop,
                Compression compression, const aio::Path& base) {
  const store::Stored stored = open_listed(context, step);
  RunRecord record =
      stored.manifest.run.value_or(RunRecord{.step = step.step, .sequence = step.sequence});
  for (const std::string& pattern : drop) {
    if (std::ranges::count(record.pruned, pattern) == 0) record.pruned.push_back(pattern);
  }
  const bool has_base = !base.empty() && store::read_stamp(context, store::Place(base));
  const Rewrite how{.io = context.options(),
                    .compression = compression,
                    .run = std::move(record),
                    .is_same_save = true,
                    .change = [&](Derivation& derivation) { drop_from_step(derivation, drop); },
                    .base = has_base ? base : aio::Path()};
  SaveResult saved;
  try {
    saved = rewrite(stored, how);
  } catch (const Error&) {
    store::clear_if_deleted(context, stored);
    throw;
  }
  store::clear_if_deleted(context, stored);
  for (const std::string& warning : saved.statistics.warnings) context.warn(warning);
  for (const std::string& fallback : saved.statistics.fallbacks) context.note_fallback(fallback);
}

} // namespace checkpoint

PruneResult prune_run(const std::filesystem::path& root, const Pruning& pruning, bool dry_run,
                      const IoOptions& options) {
  checkpoint::check_pruning(pruning);
  if (pruning.drop.empty()) refuse("name the values to drop");
  aio::Context context(options);
  return context.with_statistics([&] {
    const auto folder = checkpoint::RunFolder::detect(context, store::locate(context, root));
    return checkpoint::FolderPruning(context, folder, pruning).run(dry_run);
  });
}

} // namespace dscheckpoint
