#include "checkpoint/run/run_folder.hpp"

#include "base/failure.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"
#include "format/parity.hpp"
#include "format/sealed.hpp"
#include "store/saves.hpp"
#include "store/sealed.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::string_view run_prefix = "run-";

void mark_damaged(StepInfo& info, const aio::Path& path, std::string cause) {
  info.status = StepStatus::damaged;
  info.fault = {.kind = ErrorKind::damaged, .cause = std::move(cause), .path = to_utf8(path)};
}

// Returns whether any save has left files there.
bool describe_uncommitted(store::Store& place, Step& info) {
  std::string version;
  bool running = false;
  for (const store::SaveTrace& save : place.saves()) {
    version += text("{} {} ", save.id, save.version);
    running = running || save.running;
    if (save.committed) {
      mark_damaged(info, info.path, "it has the shards of a checkpoint, but no manifest.json");
    }
  }
  if (running) {
    info.status = StepStatus::in_progress;
    info.fault.reset();
  }
  info.version = std::move(version);
  return !info.version.empty();
}

std::string version_of(const std::optional<Step>& step) { return step ? step->version : ""; }

} // namespace

std::optional<Fault> find_wrong_size(aio::Context& context, const aio::Path& directory,
                                     const std::vector<ShardInfo>& shards) {
  std::optional<Fault> fault;
  const auto check = [&](std::string_view what, const aio::Path& path, std::uint64_t size_bytes,
                         const std::optional<store::ObjectStatus>& found) {
    if (found && found->size_bytes == size_bytes) return;
    fault = {.kind = ErrorKind::damaged,
             .cause = text("the {} {}", what, found ? "has the wrong size" : "is missing"),
             .path = to_utf8(path)};
  };
  for (const ShardInfo& shard : shards) {
    check("shard", directory / shard.name, format::shard_file_bytes(shard),
          store::object_status(context, directory / shard.name));
    if (!shard.sealed || shard.sealed->offset > 0) continue;
    check("sealed file", store::sealed_path(directory, *shard.sealed), shard.sealed->file_bytes,
          store::sealed_status(context, directory, *shard.sealed));
  }
  return fault;
}

bool saved_before(const Step& one, const Step& other) {
  const auto place = [](const Step& step) {
    return std::tuple(!step.has_manifest(), step.of_this_run, step.sequence, step.step);
  };
  return place(one) < place(other);
}

aio::Path RunFolder::path_of(std::uint64_t step) const { return root_ / format::step_name(step); }

RunFolder::Names RunFolder::read_names(aio::Context& context) const {
  Names names;
  for (const std::string& name : store::open(context, root_)->list()) {
    if (name.starts_with(run_prefix) && format::from_hex(name.substr(run_prefix.size()))) {
      names.run_ids.insert(name.substr(run_prefix.size()));
    } else if (const std::optional<std::uint64_t> step = format::parse_step_name(name)) {
      names.steps.push_back(*step);
    } else if (format::rendezvous_serial(name) || format::parse_tombstone_name(name)) {
      names.leftovers.push_back(name);
    }
  }
  std::ranges::sort(names.steps);
  return names;
}

// Other programs name their runs so too, and the user may remove such a folder.
bool RunFolder::is_marked(aio::Context& context, const std::string& id) const {
  const auto status = store::open(context, root_)->status(text("{}{}", run_prefix, id));
  return status && status->regular && status->size_bytes == 0;
}

std::set<std::string> RunFolder::marks(aio::Context& context, const Names& names) const {
  std::set<std::string> ids = names.run_ids;
  std::erase_if(ids, [&](const std::string& id) { return !is_marked(context, id); });
  return ids;
}

void RunFolder::mark(aio::Context& context, const std::string& id) const {
  const std::unique_ptr<store::Store> root = store::open(context, root_);
  root->create(text("{}{}", run_prefix, id), {})->finish();
  root->persist();
}

std::string RunFolder::claim(aio::Context& context, Names& names) const {
  if (const std::set<std::string> ids = marks(context, names); !ids.empty()) return *ids.begin();
  std::string id = store::new_id();
  mark(context, id);
  names.run_ids.insert(id);
  return id;
}

void RunFolder::collect_leftovers(aio::Context& context, const Names& names,
                                  store::Collection& collection) const {
  const std::unique_ptr<store::Store> root = store::open(context, root_);
  for (const std::string& name : names.leftovers) root->collect_leftover(name, collection);
}

void RunFolder::forget_all_but(const Names& names) {
  std::erase_if(summaries_, [&](const auto& summary) {
    return !std::ranges::binary_search(names.steps, summary.first);
  });
}

void RunFolder::describe_committed(aio::Context& context, const Names& names, Step& info) const {
  Summary& summary = summaries_[info.step];
  if (summary.seal.empty() || summary.seal != info.version) {
    store::Stored stored = store::open_stored(context, info.path);
    summary = {stored.seal, stored.manifest.run, stored.manifest.created,
               stored.manifest_bytes * (stored.manifest.has_spare ? 2 : 1),
               std::move(stored.manifest.shards)};
  }
  info.version = summary.seal;
  info.status = StepStatus::complete;
  info.created = summary.created;
  info.stored_bytes = summary.manifest_bytes;
  if (summary.run) {
    info.of_this_run = names.run_ids.contains(summary.run->id) && summary.run->step == info.step;
    info.run_id = summary.run->id;
    info.sequence = summary.run->sequence;
    info.metric = summary.run->metric;
  }
  for (const ShardInfo& shard : summary.shards) info.stored_bytes += format::stored_bytes(shard);
  info.fault = find_wrong_size(context, info.path, summary.shards);
  if (info.fault) info.status = StepStatus::damaged;
}

std::optional<Step> RunFolder::look(aio::Context& context, const Names& names,
                                    std::uint64_t step) const {
  Step info{{step, path_of(step)}};
  try {
    using store::Presence;
    const std::unique_ptr<store::Store> place = store::open(context, info.path);
    const Presence presence = place->presence();
    if (presence == Presence::dangling) {
      info.version = "dangling";
      mark_damaged(info, info.path, "it is a link to a folder that is not there");
      return info;
    }
    if (presence == Presence::absent || presence == Presence::other) return std::nullopt;
    const std::optional<std::string> seal = store::read_seal(context, info.path);
    if (!seal) return describe_uncommitted(*place, info) ? std::optional(info) : std::nullopt;
    info.version = *seal;
    describe_committed(context, names, info);
    info.owned = info.of_this_run && presence != Presence::linked;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    info.status = error.kind() == ErrorKind::damaged ? StepStatus::damaged : StepStatus::unreadable;
    info.fault = error.fault();
    // The words of a failed request differ every time, with its ID.
    info.version += error.kind() == ErrorKind::io ? text("{} {} {}", info.fault->operation,
                                                         info.fault->path, info.fault->os_code)
                                                  : error.what();
  }
  return info;
}

// A commit or a deletion in the middle of a look can pass for damage, or for nothing at all. So
// any other finding than a complete step counts only when the next look finds the same.
std::optional<Step> RunFolder::describe(aio::Context& context, const Names& names,
                                        std::uint64_t step) const {
  constexpr unsigned most_looks = 16;
  std::optional<Step> found = look(context, names, step);
  for (unsigned looks = 1; looks < most_looks; ++looks) {
    if (found && found->status == StepStatus::complete) break;
    const std::optional<Step> earlier = std::exchange(found, look(context, names, step));
    if (version_of(found) == version_of(earlier)) break;
  }
  return found;
}

// A writer may commit a step just after the names were read, and delete the one before it before
// that is looked at. So the names are read again while any of them seems to be on its way out.
std::vector<Step> RunFolder::list(aio::Context& context) const {
  constexpr unsigned most_rounds = 1000;
  std::map<std::uint64_t, Step> complete;
  std::optional<std::map<std::uint64_t, std::string>> earlier_doubts;
  for (unsigned round = 0; round < most_rounds; ++round) {
    const Names names = read_names(context);
    std::vector<Step> steps;
    std::map<std::uint64_t, std::string> doubts; // the versions of the steps that are not complete
    bool any_complete = false;
    bool any_ending = false;
    for (auto number = names.steps.rbegin(); number != names.steps.rend(); ++number) {
      const auto known = complete.find(*number);
      std::optional<Step> step =
          known != complete.end() ? known->second : describe(context, names, *number);
      if (step && step->status == StepStatus::complete) {
        any_complete = true;
        complete.try_emplace(*number, *step);
      } else {
        doubts[*number] = version_of(step);
        any_ending = any_ending || !step || step->status != StepStatus::in_progress;
      }
      if (step) steps.push_back(std::move(*step));
    }
    if ((any_complete && !any_ending) || doubts == earlier_doubts) {
      std::ranges::sort(steps, saved_before);
      return steps;
    }
    earlier_doubts = std::move(doubts);
  }
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = "its steps are deleted faster than they can be listed",
                    .operation = "list",
                    .path = to_utf8(root_),
                    .advice = "Try again, or have the run keep more steps"});
}

} // namespace dscheckpoint::checkpoint

namespace dscheckpoint {

std::string_view to_string(StepStatus status) {
  switch (status) {
  case StepStatus::complete: return "complete";
  case StepStatus::in_progress: return "in_progress";
  case StepStatus::abandoned: return "abandoned";
  case StepStatus::damaged: return "damaged";
  case StepStatus::unreadable: return "unreadable";
  }
  return "unknown";
}

Garbage collect_garbage(const std::filesystem::path& root, bool dry_run, const IoOptions& options) {
  aio::Context context(options);
  const checkpoint::RunFolder folder(store::locate(context, root));
  const checkpoint::RunFolder::Names names = folder.read_names(context);
  store::Collection collection{dry_run};
  folder.collect_leftovers(context, names, collection);
  for (const std::uint64_t step : names.steps) {
    store::open(context, folder.path_of(step))->collect_saves(collection);
  }
  collection.garbage.statistics = context.statistics();
  return std::move(collection.garbage);
}

std::vector<StepInfo> list_run(const std::filesystem::path& root, const IoOptions& options) {
  aio::Context context(options);
  const auto steps = checkpoint::RunFolder(store::locate(context, root)).list(context);
  return {steps.begin(), steps.end()};
}

} // namespace dscheckpoint
