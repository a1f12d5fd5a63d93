#include "checkpoint/run/pruning.hpp"

#include "base/failure.hpp"
#include "checkpoint/derive/rewriting.hpp"
#include "checkpoint/run/retention.hpp"
#include "format/placeholder.hpp"

#include <algorithm>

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

// The steps that may be pruned, from the oldest save to the latest.
std::vector<const Step*> prunable_steps(aio::Context& context, const std::vector<Step>& steps) {
  std::vector<const Step*> own;
  for (const Step& step : steps) {
    if (step.superseded || step.is_aside || !step.of_this_run) continue;
    if (step.status == StepStatus::complete) {
      own.push_back(&step);
    } else if (step.fault) {
      context.warn(text("step {} is left as it is: {}", step.step, step.fault->describe()));
    }
  }
  return own;
}

PruneResult prune_folder(aio::Context& context, const RunFolder& folder, const Pruning& pruning,
                         bool dry_run) {
  const std::vector<Step> listed = folder.list(context);
  const std::vector<const Step*> steps = prunable_steps(context, listed);
  if (steps.empty()) refuse("{} holds no step of a run", to_utf8(folder.root()));
  PatternSet patterns(pruning.drop);
  std::vector<std::pair<const Step*, std::uint64_t>> chosen;
  const Step* survivor = nullptr;
  for (std::size_t left = steps.size(), whole_count = 0; left-- > 0;) {
    const Step& step = *steps[left];
    const bool stays_whole = step.pruned.empty() && ++whole_count <= pruning.keep_whole;
    if (stays_whole && survivor == nullptr) survivor = &step;
    if (!step.plain && step.owned) {
      const std::optional<std::uint64_t> size_bytes = find_prunable(context, step, patterns);
      if (size_bytes && !stays_whole) chosen.emplace_back(&step, *size_bytes);
    } else if (!stays_whole) {
      context.warn(text("{} is left as it is: {}", step.name,
                        step.plain ? "the framework wrote it by itself" : "it is a link"));
    }
  }
  for (const std::string& pattern : pruning.drop) {
    const auto has_lost_it = [&](const Step* step) { return is_pruned_of(*step, {pattern}); };
    if (patterns.has_matched(pattern) || std::ranges::any_of(steps, has_lost_it)) continue;
    refuse("the pattern {} matches nothing in any step that dscheckpoint has saved; inspect one "
           "for its names",
           quote(pattern));
  }
  if (!dry_run && !chosen.empty() && survivor != nullptr)
    check_survivor(context, *survivor, "No step was pruned");
  PruneResult result;
  std::ranges::reverse(chosen);
  for (const auto& [step, size_bytes] : chosen) {
    try {
      if (!dry_run) prune_step(context, *step, pruning.drop, Compression::automatic);
      result.steps.push_back({step->step, step->path, size_bytes});
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      result.faults.insert(result.faults.end(), error.faults().begin(), error.faults().end());
    }
  }
  return result;
}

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

std::optional<std::uint64_t> find_prunable(aio::Context& context, const Step& step,
                                           PatternSet& patterns) {
  Derivation derivation = derive(context, stored_tensors(context, open_listed(context, step)));
  const std::uint64_t before = derived_bytes(derivation);
  if (!drop(derivation, patterns)) return std::nullopt;
  return before - derived_bytes(derivation);
}

void prune_step(aio::Context& context, const Step& step, const std::vector<std::string>& drop,
                Compression compression) {
  const store::Stored stored = open_listed(context, step);
  RunRecord record =
      stored.manifest.run.value_or(RunRecord{.step = step.step, .sequence = step.sequence});
  for (const std::string& pattern : drop) {
    if (std::ranges::count(record.pruned, pattern) == 0) record.pruned.push_back(pattern);
  }
  const SaveResult saved = rewrite(
      stored, {.io = context.options(),
               .compression = compression,
               .run = std::move(record),
               .is_same_save = true,
               .change = [&](Derivation& derivation) { drop_from_step(derivation, drop); }});
  for (const std::string& warning : saved.statistics.warnings) context.warn(warning);
}

} // namespace checkpoint

PruneResult prune_run(const std::filesystem::path& root, const Pruning& pruning, bool dry_run,
                      const IoOptions& options) {
  checkpoint::check_pruning(pruning);
  if (pruning.drop.empty()) refuse("name the values to drop");
  aio::Context context(options);
  return context.with_statistics([&] {
    const auto folder = checkpoint::RunFolder::detect(context, store::locate(context, root));
    return checkpoint::prune_folder(context, folder, pruning, dry_run);
  });
}

} // namespace dscheckpoint
