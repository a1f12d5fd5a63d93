#include "checkpoint/run/run_folder.hpp"

#include "base/failure.hpp"
#include "checkpoint/copy/checkpoint_copy.hpp"
#include "checkpoint/run/step_index.hpp"
#include "format/checksum.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/parity.hpp"
#include "format/sealed.hpp"
#include "store/folders.hpp"
#include "store/saves.hpp"
#include "store/sealed.hpp"

#include <algorithm>
#include <charconv>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::string_view run_prefix = format::run_mark_prefix;
// Trainer leaves names that start with an underscore out of its uploads to the Hub.
constexpr std::string_view aside_prefix = "_superseded-";
constexpr std::string_view resume_mark_prefix = ".dscheckpoint-resumed-";
constexpr std::size_t serial_digits = 16;

// The name includes the step prefix, because a Manager and a Trainer may share one folder.
std::string start_of_names(std::string_view kind, const Naming& naming) {
  return text(".dscheckpoint-{}-{}", kind, naming.prefix);
}

std::optional<std::uint64_t> parse_aside_name(const Naming& naming, std::string_view name) {
  const std::size_t end = name.find_first_not_of("0123456789", aside_prefix.size());
  if (!name.starts_with(aside_prefix) || end == std::string_view::npos || name[end] != '-') {
    return std::nullopt;
  }
  return naming.parse(name.substr(end + 1));
}

// A framework's steps without a run record count as one lineage, in the order of their numbers.
void take_as_unrecorded(Step& info) {
  info.of_this_run = true;
  info.sequence = info.step;
  info.lineage = {{"", 0, info.step}};
}

void mark_damaged(StepInfo& info, const aio::Path& path, std::string cause) {
  info.status = StepStatus::damaged;
  info.fault = {.kind = ErrorKind::damaged, .cause = std::move(cause), .path = to_utf8(path)};
}

// Sets the status of a step that has no manifest. Returns whether any save has left files there.
bool describe_uncommitted(store::Commits& commits, Step& info) {
  std::string version;
  bool running = false;
  for (const store::SaveTrace& save : commits.saves()) {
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

// Sets `superseded` for each step. A step that was set aside is usually superseded. It is not if it
// is still the latest, because the save that needed its name never committed, or if the run has
// gone back to its lineage.
void mark_superseded(std::vector<Step>& steps, const Step& latest) {
  std::set<std::uint64_t> ancestors_in_place;
  for (const Step& step : steps) {
    if (!step.is_aside && is_in(latest.lineage, step)) ancestors_in_place.insert(step.step);
  }
  for (Step& step : steps) {
    const bool is_ancestor = is_in(latest.lineage, step);
    step.superseded = step.is_aside ? &step != &latest && (!is_ancestor || step.fault ||
                                                           ancestors_in_place.contains(step.step))
                                    : step.of_this_run && &step < &latest && !is_ancestor;
  }
}

std::string version_of(const std::optional<Step>& step) { return step ? step->version : ""; }

void move_in_bucket(aio::Context& context, const store::Place& step, const store::Place& to) {
  try {
    CopyResult unused;
    copy_checkpoint(context, store::open_stored(context, step), to, {}, unused);
  } catch (const Error& error) {
    if (!is_damage(error)) throw;
    return store::commits(context, step)->move_unchecked(to);
  }
  RunFolder::remove(context, step, false);
}

} // namespace

std::optional<Fault> find_wrong_size(aio::Context& context, const store::Place& directory,
                                     const std::vector<ShardInfo>& shards) {
  std::optional<Fault> fault;
  const auto check = [&](std::string_view what, const aio::Path& path, std::uint64_t size_bytes,
                         std::optional<std::uint64_t> found) {
    if (found == size_bytes) return;
    fault = {.kind = ErrorKind::damaged,
             .cause = text("the {} {}", what, found ? "has the wrong size" : "is missing"),
             .path = to_utf8(path)};
  };
  std::vector<std::string> names;
  names.reserve(shards.size());
  for (const ShardInfo& shard : shards) names.push_back(shard.name);
  const auto sizes = store::open(context, directory)->sizes(names);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const ShardInfo& shard = shards[i];
    check("shard", directory / shard.name, format::shard_file_bytes(shard), sizes[i]);
    if (!shard.sealed || shard.sealed->offset > 0) continue;
    check("sealed file", store::sealed_path(directory, *shard.sealed), shard.sealed->file_bytes,
          store::size_in(store::sealed_status(context, directory, *shard.sealed)));
  }
  return fault;
}

const Step* latest_own(const std::vector<Step>& steps) {
  const auto found =
      std::find_if(steps.rbegin(), steps.rend(), std::mem_fn(&Step::is_own_and_complete));
  return found == steps.rend() ? nullptr : &*found;
}

RunFolder RunFolder::detect(aio::Context& context, const store::Place& root) {
  const std::vector<std::string> names = store::open(context, root)->list();
  for (const Naming& naming : namings) {
    const auto is_step = [&](const std::string& name) {
      return naming.parse(name) || parse_aside_name(naming, name);
    };
    if (std::ranges::any_of(names, is_step)) return RunFolder(root, naming);
  }
  return RunFolder(root);
}

store::Place RunFolder::path_of(std::uint64_t step) const { return root_ / naming_.name_of(step); }

bool RunFolder::exists(aio::Context& context) const {
  return store::open(context, root_)->presence() != store::Presence::absent;
}

RunFolder::Names RunFolder::read_names(aio::Context& context) const {
  const std::string writer_start = start_of_names("writer", naming_);
  const std::string index_start = start_of_names("index", naming_);
  Names names;
  for (const std::string& name : store::open(context, root_)->list()) {
    if (name.starts_with(run_prefix) && format::from_hex(name.substr(run_prefix.size()))) {
      names.run_ids.insert(name.substr(run_prefix.size()));
    } else if (const std::optional<std::uint64_t> step = naming_.parse(name)) {
      names.steps.push_back(*step);
    } else if (format::rendezvous_serial(name) || format::parse_tombstone_name(name)) {
      names.leftovers.push_back(name);
    } else if (is_aside_name(name)) {
      names.asides.push_back(name);
    } else if (name.starts_with(writer_start)) {
      names.writers.push_back(name);
    } else if (name.starts_with(index_start)) {
      names.indexes.push_back(name);
    } else if (name.starts_with(resume_mark_prefix)) {
      const std::string marked = name.substr(resume_mark_prefix.size());
      if (naming_.parse(marked) || is_aside_name(marked)) names.resumed.push_back(marked);
    }
  }
  std::ranges::sort(names.steps);
  return names;
}

std::string RunFolder::next_name(std::string_view kind,
                                 const std::vector<std::string>& present) const {
  const std::string start = start_of_names(kind, naming_);
  std::uint64_t serial = 0;
  if (!present.empty()) {
    const std::string digits = present.back().substr(start.size(), serial_digits);
    std::from_chars(digits.data(), digits.data() + digits.size(), serial, 16);
  }
  return text("{}{:0{}x}{}", start, serial + 1, serial_digits, store::new_id());
}

// Other programs also create folders named run-ID, so only an empty regular file counts as a mark.
std::set<std::string> RunFolder::marks(aio::Context& context, const Names& names) const {
  std::set<std::string> ids = names.run_ids;
  std::erase_if(ids, [&](const std::string& id) {
    const auto status = store::open(context, root_)->status(text("{}{}", run_prefix, id));
    return !status || !status->regular || status->size_bytes != 0;
  });
  return ids;
}

void RunFolder::mark(aio::Context& context, const std::string& id) const {
  const std::unique_ptr<store::Store> root = store::open(context, root_);
  try {
    root->create(text("{}{}", run_prefix, id), {})->finish();
  } catch (const Error& error) {
    // Another process that copies the same run may have been first.
    if (error.kind() != ErrorKind::exists || marks(context, {.run_ids = {id}}).empty()) throw;
  }
  root->persist();
}

void RunFolder::unmark(aio::Context& context, const std::string& id) const {
  store::open(context, root_)->remove(text("{}{}", run_prefix, id));
}

std::string RunFolder::resume_mark_of(std::string_view step_name) {
  return text("{}{}", resume_mark_prefix, step_name);
}

void RunFolder::mark_resumed(aio::Context& context, const std::string& step_name,
                             const std::function<void(const std::string&)>& warn) const {
  try {
    const std::unique_ptr<store::Store> root = store::open(context, root_);
    const std::string name = resume_mark_of(step_name);
    if (!root->status(name)) root->create(name, {})->finish();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    if (error.kind() == ErrorKind::exists) return;
    warn(text("{} is superseded, and could not be marked as in use for `dscheckpoint gc`: {}",
              step_name, error.what()));
  }
}

bool RunFolder::is_aside_name(std::string_view name) const {
  return parse_aside_name(naming_, name).has_value();
}

void RunFolder::collect_leftovers(aio::Context& context, const Names& names,
                                  store::Collection& collection) const {
  const std::unique_ptr<store::Commits> root = store::commits(context, root_);
  for (const std::string& name : names.leftovers) root->collect_leftover(name, collection);
}

void RunFolder::forget_all_but(const Names& names) {
  std::erase_if(summaries_, [&](const auto& summary) {
    return !std::ranges::binary_search(names.steps, summary.first);
  });
}

void RunFolder::describe_committed(aio::Context& context, const Names& names, Step& info) const {
  Summary& summary = summaries_[info.step];
  if (summary.stamp.empty() || summary.stamp != info.version) {
    store::Stored stored = store::open_stored(context, info.place());
    summary = {stored.stamp, stored.manifest.run, stored.manifest.created,
               stored.manifest_bytes * (stored.manifest.has_spare ? 2 : 1),
               std::move(stored.manifest.shards)};
  }
  info.version = summary.stamp;
  info.status = StepStatus::complete;
  info.created = summary.created;
  info.stored_bytes = summary.manifest_bytes;
  if (summary.run) info.pruned = summary.run->pruned;
  if (summary.run && !summary.run->id.empty()) { // pruning gives an empty ID to a step without one
    info.higher_is_better = summary.run->higher_is_better;
    info.of_this_run = names.run_ids.contains(summary.run->id) && summary.run->step == info.step;
    info.run_id = summary.run->id;
    info.sequence = summary.run->sequence;
    info.metric = summary.run->metric;
    info.lineage = summary.run->lineage;
    if (info.lineage.empty()) info.lineage = {{"", 0, info.sequence}};
    info.launch = info.lineage.back().launch;
  } else if (naming_.is_frameworks()) {
    take_as_unrecorded(info);
  }
  for (const ShardInfo& shard : summary.shards) info.stored_bytes += format::stored_bytes(shard);
  info.fault = find_wrong_size(context, info.place(), summary.shards);
  if (info.fault) info.status = StepStatus::damaged;
}

// Returns whether the folder counts as a step that the framework wrote by itself.
bool RunFolder::describe_plain(store::Store& place, Step& info) const {
  if (naming_.last_file.empty() || place.list().empty()) return false;
  take_as_unrecorded(info);
  info.plain = true;
  info.version = "plain";
  info.status = StepStatus::complete;
  if (!place.status(naming_.last_file)) {
    mark_damaged(info, info.path, text("it lacks {}, so its save did not end", naming_.last_file));
  }
  return true;
}

std::optional<Step> RunFolder::look(aio::Context& context, const Names& names, Step info) const {
  try {
    using store::Presence;
    const std::unique_ptr<store::Store> place = store::open(context, info.place());
    // A bucket has no links, and asking would cost a request.
    const Presence presence = root_.is_local() ? place->presence() : Presence::present;
    if (presence == Presence::dangling) {
      info.version = "dangling";
      mark_damaged(info, info.path, "it is a link to a folder that is not there");
      return info;
    }
    if (presence == Presence::absent || presence == Presence::other) return std::nullopt;
    const std::optional<std::string> stamp = store::read_stamp(context, info.place());
    // A framework's own folder may hold some other program's manifest.json.
    const bool may_be_plain =
        !naming_.last_file.empty() && stamp && !stamp->starts_with(format::manifest_opening);
    const std::unique_ptr<store::Commits> commits = store::commits(context, info.place());
    if (!stamp || (may_be_plain && commits->saves().empty())) {
      if (!describe_uncommitted(*commits, info) && !describe_plain(*place, info))
        return std::nullopt;
    } else {
      info.version = *stamp;
      describe_committed(context, names, info);
    }
    info.owned = info.of_this_run && presence != Presence::linked;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    info.status = error.kind() == ErrorKind::damaged ? StepStatus::damaged : StepStatus::unreadable;
    info.fault = error.fault();
    // The message of a failed request includes the request's ID, so it cannot serve as a version.
    info.version += error.kind() == ErrorKind::io ? text("{} {} {}", info.fault->operation,
                                                         info.fault->path, info.fault->os_code)
                                                  : error.what();
  }
  return info;
}

// A commit or a deletion during look() can make a sound step seem damaged or absent. So any result
// other than a complete step counts only when two looks in a row agree.
std::optional<Step> RunFolder::describe(aio::Context& context, const Names& names,
                                        std::uint64_t step, std::string name) const {
  constexpr unsigned most_looks = 16;
  if (name.empty()) name = naming_.name_of(step);
  Step blank{{.step = step, .path = root_ / name, .name = name}};
  blank.is_aside = name.starts_with(aside_prefix);
  std::optional<Step> found = look(context, names, blank);
  for (unsigned looks = 1; looks < most_looks; ++looks) {
    if (found && found->status == StepStatus::complete) break;
    const std::optional<Step> earlier = std::exchange(found, look(context, names, blank));
    if (version_of(found) == version_of(earlier)) break;
  }
  return found;
}

// Lists the steps that were not set aside. A writer may commit a step just after the names were
// read, and delete the previous step before it is examined. So the names are read again while any
// step seems to be in the middle of a deletion.
std::vector<Step> RunFolder::list_in_place(aio::Context& context, Names& names,
                                           bool use_index) const {
  constexpr unsigned most_rounds = 1000;
  std::map<std::uint64_t, Step> complete;
  std::optional<std::map<std::uint64_t, std::string>> earlier_doubts;
  for (unsigned round = 0; round < most_rounds; ++round) {
    names = read_names(context);
    if (use_index && round == 0) complete = read_index(context, *this, names);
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
    if ((any_complete && !any_ending) || doubts == earlier_doubts) return steps;
    earlier_doubts = std::move(doubts);
  }
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = "its steps are deleted faster than they can be listed",
                    .operation = "list",
                    .path = to_utf8(root_),
                    .advice = "Try again, or have the run keep more steps"});
}

std::vector<Step> RunFolder::list(aio::Context& context, bool use_index) const {
  Names names;
  std::vector<Step> steps = list_in_place(context, names, use_index);
  for (const std::string& name : names.asides) {
    const std::uint64_t number = parse_aside_name(naming_, name).value();
    if (auto step = describe(context, names, number, name)) steps.push_back(std::move(*step));
  }
  // The sort is stable, and a step must come after its own copy that was set aside.
  std::ranges::reverse(steps);
  std::ranges::stable_sort(steps, saved_before);
  const Step* latest = latest_own(steps);
  if (latest != nullptr && latest->is_hint) return list(context);
  if (latest != nullptr) mark_superseded(steps, *latest);
  return steps;
}

bool RunFolder::make_way(aio::Context& context, const Step& there, const Lineage& lineage) const {
  if (there.status == StepStatus::unreadable) throw Error(there.fault.value());
  if (there.status == StepStatus::in_progress) return false;
  if (there.status == StepStatus::abandoned) return true;
  if (!naming_.is_frameworks() && there.has_manifest() && !there.owned) {
    throw Error(Fault{.kind = ErrorKind::exists,
                      .cause = "it is a link, or a checkpoint that was copied into this run",
                      .operation = "save",
                      .path = to_utf8(there.path),
                      .advice = "Move it away, or save under another step"});
  }
  if (is_in(lineage, there) && !there.plain) return true;
  set_aside(context, there);
  return false;
}

void RunFolder::set_aside(aio::Context& context, const Step& step) const {
  store::Place aside;
  for (std::uint64_t number = 1; aside.empty(); ++number) {
    aside = root_ / text("{}{}-{}", aside_prefix, number, step.name);
    if (store::open(context, aside)->presence() != store::Presence::absent) aside = {};
  }
  if (root_.is_local()) {
    store::rename_folder(context, step.path, aside);
  } else {
    move_in_bucket(context, step.place(), aside);
  }
  context.warn(text("{} is now {}, as another save of step {} needs its name", to_utf8(step.path),
                    to_utf8(aside.filename()), step.step));
}

void RunFolder::remove(aio::Context& context, const store::Place& step, bool whole) {
  if (whole && step.is_local()) return store::remove_folder(context, step);
  try {
    store::commits(context, step)->delete_checkpoint();
  } catch (const Error& error) {
    if (!whole || !is_damage(error)) throw;
    store::commits(context, step)->delete_unchecked();
  }
}

} // namespace dscheckpoint::checkpoint
