#include "checkpoint/run_folder.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "checkpoint/attempt.hpp"
#include "checkpoint/meeting_folder.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"
#include "format/parity.hpp"

#include "aio/location.hpp"
#include <algorithm>
#include <charconv>

namespace dscheckpoint::checkpoint {
namespace {

using format::Role;

constexpr std::string_view run_prefix = "run-";
constexpr std::string_view step_prefix = "step-";

std::string step_name(std::uint64_t step) { return text("{}{:08}", step_prefix, step); }

std::optional<std::uint64_t> parse_step_name(std::string_view name) {
  if (!name.starts_with(step_prefix)) return std::nullopt;
  std::uint64_t step = 0;
  std::from_chars(name.data() + step_prefix.size(), name.data() + name.size(), step);
  return step_name(step) == name ? std::optional(step) : std::nullopt;
}

bool is_running(aio::Context& context, const aio::Path& directory, const std::string& id,
                const SaveFiles& files) {
  const auto locked = [&](Role role) {
    try {
      return may_be_running(context, directory / format::marker_name(id, role));
    } catch (const Error&) {
      return true; // as on a read-only mount, where the lock cannot be tried
    }
  };
  return (files.starting && locked(Role::starting)) || (files.pending && locked(Role::pending));
}

void mark_damaged(StepInfo& info, const aio::Path& path, std::string cause) {
  info.status = StepStatus::damaged;
  info.fault = {.kind = ErrorKind::damaged, .cause = std::move(cause), .path = to_utf8(path)};
}

void describe_uncommitted(aio::Context& context, StepInfo& info) {
  for (const auto& [id, files] : list_saves(context, info.path)) {
    if (is_running(context, info.path, id, files)) {
      info.status = StepStatus::in_progress;
      info.fault.reset();
      return;
    }
    // A save's marker goes last, so shards without one have been committed.
    if (!files.pending && !files.dead && !files.shards.empty()) {
      mark_damaged(info, info.path, "it has the shards of a checkpoint, but no manifest.json");
    }
  }
}

// The files of a step folder that no checkpoint needs and no running save owns.
std::vector<aio::Path> find_garbage(aio::Context& context, const aio::Path& directory,
                                    const std::map<std::string, SaveFiles>& saves) {
  const bool has_markers = std::ranges::any_of(saves, [](const auto& save) {
    return save.second.starting || save.second.pending || save.second.dead;
  });
  if (!has_markers) return {};
  const std::string committed =
      read_seal(context, directory) ? open_stored(context, directory).manifest.id : "";
  std::vector<aio::Path> garbage;
  for (const auto& [id, files] : saves) {
    if (is_running(context, directory, id, files)) continue;
    if (files.starting) garbage.push_back(directory / format::marker_name(id, Role::starting));
    if (files.pending) garbage.push_back(directory / format::marker_name(id, Role::pending));
    if (files.dead) garbage.push_back(directory / format::marker_name(id, Role::dead));
    if (id == committed || !(files.pending || files.dead)) continue;
    for (const std::string& shard : files.shards) garbage.push_back(directory / shard);
  }
  return garbage;
}

// Removes the shards of deleted checkpoints, in an order that holds through a power cut: while the
// manifest may come back they must all stay, and without their marker they would look like damage.
void remove_dead_shards(aio::Context& context, const aio::Path& directory) {
  std::map<std::string, SaveFiles> saves = list_saves(context, directory);
  std::erase_if(saves, [](const auto& save) { return !save.second.dead; });
  if (saves.empty() || read_seal(context, directory)) return;
  aio::sync_directory(context, directory);
  for (const auto& [id, files] : saves) {
    for (const std::string& shard : files.shards) aio::discard_file(context, directory / shard);
  }
  aio::sync_directory(context, directory);
}

void collect_meeting(aio::Context& context, const aio::Path& path, bool dry_run,
                     const Spared& spared, Garbage& out) {
  const MeetingFolder meeting(context, path);
  if (spared.covers(to_utf8(path.filename())) || !meeting.is_abandoned()) return;
  std::uint64_t size_bytes = 0;
  for (const aio::Path& file : meeting.files()) {
    size_bytes += aio::status_if_present(context, file).value_or(aio::FileStatus{}).size_bytes;
  }
  if (!dry_run) meeting.remove();
  if (!dry_run && aio::status_if_present(context, path, aio::Links::keep)) return;
  out.files.push_back(path);
  out.size_bytes += size_bytes;
}

void collect_step(aio::Context& context, const aio::Path& directory, bool dry_run,
                  const Spared& spared, Garbage& out) {
  const auto status = aio::status_if_present(context, directory, aio::Links::keep);
  if (!status || status->type != aio::FileType::directory) return;
  const std::map<std::string, SaveFiles> saves = list_saves(context, directory);
  for (const auto& save : saves) {
    for (const std::string& name : save.second.meetings) {
      collect_meeting(context, directory / name, dry_run, spared, out);
    }
  }
  std::map<aio::Path, std::uint64_t> sizes;
  for (const aio::Path& path : find_garbage(context, directory, saves)) {
    if (const auto file = aio::status_if_present(context, path)) sizes[path] = file->size_bytes;
  }
  if (!dry_run && !sizes.empty()) {
    remove_dead_shards(context, directory);
    clear_abandoned(context, directory, {}, spared);
  }
  for (const auto& [path, size] : sizes) {
    if (!dry_run && aio::status_if_present(context, path)) continue;
    out.files.push_back(path);
    out.size_bytes += size;
  }
  if (!dry_run && aio::list_directory(context, directory).empty()) {
    aio::discard_directory(context, directory);
  }
}

} // namespace

aio::Path RunFolder::path_of(std::uint64_t step) const { return root_ / step_name(step); }

RunFolder::Names RunFolder::read_names(aio::Context& context) const {
  Names names;
  for (const std::string& name : aio::list_directory(context, root_)) {
    if (name.starts_with(run_prefix) && format::from_hex(name.substr(run_prefix.size()))) {
      names.run_ids.insert(name.substr(run_prefix.size()));
    } else if (const std::optional<std::uint64_t> step = parse_step_name(name)) {
      names.steps.push_back(*step);
    } else if (format::meeting_serial(name)) {
      names.meetings.push_back(name);
    }
  }
  std::ranges::sort(names.steps);
  return names;
}

std::string RunFolder::claim(aio::Context& context) {
  const Names names = read_names(context);
  if (!names.run_ids.empty()) return *names.run_ids.begin();
  std::string id = new_id();
  aio::File marker(context, root_ / text("{}{}", run_prefix, id), aio::Access::create);
  marker.close();
  aio::sync_directory(context, root_);
  return id;
}

void RunFolder::describe_committed(aio::Context& context, const Names& names,
                                   const std::string& seal, StepInfo& info) {
  Summary& summary = summaries_[info.step];
  if (summary.seal.empty() || summary.seal != seal) {
    Stored stored = open_stored(context, info.path);
    summary = {stored.seal, stored.manifest.run, stored.manifest.created,
               stored.manifest_bytes * (stored.manifest.has_spare ? 2 : 1),
               std::move(stored.manifest.shards)};
  }
  info.status = StepStatus::complete;
  info.created = summary.created;
  info.stored_bytes = summary.manifest_bytes;
  if (summary.run) {
    const auto place = aio::status_if_present(context, info.path, aio::Links::keep);
    info.owned = names.run_ids.contains(summary.run->id) && summary.run->step == info.step &&
                 place && place->type == aio::FileType::directory;
    info.sequence = summary.run->sequence;
    info.metric = summary.run->metric;
  }
  for (const ShardInfo& shard : summary.shards) {
    info.stored_bytes += format::stored_bytes(shard);
    const auto found = aio::status_if_present(context, info.path / shard.name);
    if (found && found->size_bytes == shard.size_bytes) continue;
    mark_damaged(info, info.path / shard.name,
                 found ? "the shard has the wrong size" : "the shard is missing");
  }
}

// A commit or a deletion between two looks passes for damage, so bad news needs a steady manifest.
StepInfo RunFolder::describe(aio::Context& context, const Names& names, std::uint64_t step) {
  constexpr unsigned most_looks = 8;
  std::optional<std::string> seal = read_seal(context, path_of(step));
  for (unsigned looks = 1;; ++looks) {
    StepInfo info{step, path_of(step)};
    seal ? describe_committed(context, names, *seal, info) : describe_uncommitted(context, info);
    if (info.status == StepStatus::complete || looks == most_looks) return info;
    const std::optional<std::string> earlier = std::exchange(seal, read_seal(context, info.path));
    if (seal == earlier) return info;
  }
}

std::vector<StepInfo> RunFolder::list(aio::Context& context) {
  const Names names = read_names(context);
  std::erase_if(summaries_, [&](const auto& summary) {
    return !std::ranges::binary_search(names.steps, summary.first);
  });
  std::vector<StepInfo> steps;
  for (const std::uint64_t step : names.steps) {
    StepInfo info{step, path_of(step)};
    const auto is_folder = [&] {
      const auto status = aio::status_if_present(context, info.path);
      return status && status->type == aio::FileType::directory;
    };
    if (!is_folder()) continue;
    try {
      info = describe(context, names, step);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::incomplete || !is_folder()) continue; // deleted meanwhile
      // Passing over what merely cannot be read now, or by this release, would lose progress.
      if (error.kind() != ErrorKind::damaged) throw;
      info.status = StepStatus::damaged;
      info.fault = error.fault();
    }
    steps.push_back(std::move(info));
  }
  // A step with no manifest to give its place in the order goes last, where it will be noticed.
  std::ranges::stable_sort(steps, {}, [](const StepInfo& info) {
    return std::tuple(info.created.empty(), info.owned, info.sequence);
  });
  return steps;
}

Garbage RunFolder::collect(aio::Context& context, bool dry_run, const Spared& spared) const {
  Garbage garbage;
  const Names names = read_names(context);
  for (const std::string& name : names.meetings) {
    tidying(context, [&] { collect_meeting(context, root_ / name, dry_run, spared, garbage); });
  }
  for (const std::uint64_t step : names.steps) {
    tidying(context, [&] { collect_step(context, path_of(step), dry_run, spared, garbage); });
  }
  return garbage;
}

void delete_checkpoint(aio::Context& context, const aio::Path& directory) {
  const std::string id = open_stored(context, directory).manifest.id;
  const aio::Path manifest = manifest_path(directory);
  const aio::Path marker = directory / format::marker_name(id, Role::dead);
  // Shards of a replaced generation, left by a kill, would later look like a lost checkpoint.
  clear_replaced(context, directory, id, read_seal(context, directory).value_or(""));
  aio::check(aio::rename_path(context, manifest, marker, true), manifest);
  remove_dead_shards(context, directory);
  clear_abandoned(context, directory, {});
  aio::discard_directory(context, directory);
}

const StepInfo* Candidates::next(const aio::Path& root, const Warn& warn) {
  while (!steps_.empty()) {
    if (steps_.back().status == StepStatus::complete) return &steps_.back();
    pass_over(steps_.back().fault, warn);
  }
  if (faults_.empty()) return nullptr;
  faults_.insert(
      faults_.begin(),
      {.kind = ErrorKind::damaged,
       .cause = text("every checkpoint of this run is damaged ({} in all)", faults_.size()),
       .operation = "resume",
       .path = to_utf8(root),
       .advice = "Bring back a good copy, or move these away to start afresh"});
  throw Error(std::move(faults_));
}

void Candidates::pass_over(std::optional<Fault> fault, const Warn& warn) {
  const StepInfo& info = steps_.back();
  warn(text("passing over step {}: {}", info.step,
            fault ? fault->describe() : text("{} was not committed", to_utf8(info.path))));
  if (fault) faults_.push_back(std::move(*fault));
  steps_.pop_back();
}

std::optional<StepInfo> use_latest(const aio::Path& root, const std::vector<StepInfo>& steps,
                                   const std::function<void(const StepInfo&)>& use,
                                   const std::function<void(const std::string&)>& warn) {
  Candidates candidates(steps);
  while (const StepInfo* info = candidates.next(root, warn)) {
    try {
      use(*info);
      return *info;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::incomplete) throw;
      candidates.pass_over(error.fault(), warn);
    }
  }
  return std::nullopt;
}

} // namespace dscheckpoint::checkpoint

namespace dscheckpoint {

std::string_view to_string(StepStatus status) {
  switch (status) {
  case StepStatus::complete: return "complete";
  case StepStatus::in_progress: return "in_progress";
  case StepStatus::abandoned: return "abandoned";
  case StepStatus::damaged: return "damaged";
  }
  return "unknown";
}

std::vector<StepInfo> list_run(const std::filesystem::path& root, const IoOptions& options) {
  aio::Context context(options);
  return checkpoint::RunFolder(aio::locate(context, root)).list(context);
}

std::optional<StepInfo> find_latest(const std::filesystem::path& root,
                                    const std::function<void(const StepInfo&)>& use,
                                    const std::function<void(const std::string&)>& warn,
                                    const IoOptions& options) {
  return checkpoint::use_latest(root, list_run(root, options), use, warn);
}

Garbage collect_garbage(const std::filesystem::path& root, bool dry_run, const IoOptions& options) {
  aio::Context context(options);
  Garbage garbage = checkpoint::RunFolder(aio::locate(context, root)).collect(context, dry_run);
  garbage.statistics = context.statistics();
  return garbage;
}

} // namespace dscheckpoint
