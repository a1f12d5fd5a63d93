#include "checkpoint/run/step_copy.hpp"

#include "base/failure.hpp"
#include "checkpoint/copy/checkpoint_copy.hpp"
#include "checkpoint/read/verify.hpp"
#include "store/folders.hpp"
#include "store/sealed.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

bool is_pruned(const Manifest& manifest) { return manifest.run && !manifest.run->pruned.empty(); }

// A step that has been pruned on one side is still the same save.
bool is_copy_of(const Manifest& one, const Manifest& other) {
  const auto sequence = [](const Manifest& each) {
    return each.run && !each.run->id.empty() ? each.run->sequence : 0;
  };
  if (one.created != other.created || sequence(one) != sequence(other)) return false;
  if (is_pruned(one) || is_pruned(other))
    return one.run.value_or(RunRecord{}).id == other.run.value_or(RunRecord{}).id;
  return one.state == other.state &&
         std::ranges::equal(one.shards, other.shards, {}, &ShardInfo::table_checksum,
                            &ShardInfo::table_checksum);
}

std::optional<store::Stored> open_if_sound(aio::Context& context, const store::Place& path) {
  if (!store::read_stamp(context, path)) return std::nullopt;
  try {
    return store::open_stored(context, path);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::damaged) throw;
    return std::nullopt;
  }
}

// Reads every byte of a copy that is there already. Returns false, with a warning, if it is
// damaged.
bool is_intact_copy(aio::Context& context, const store::Stored& copy, ChangedFiles changed) {
  Verification found = verify_stored(context, copy);
  std::vector<Fault>& faults = found.report.faults;
  for (std::size_t i = 0; i < faults.size(); ++i) {
    if (faults[i].kind != ErrorKind::damaged) throw Error(faults[i]);
    if (changed == ChangedFiles::replace || found.findings[i].part != Finding::Part::shard)
      continue;
    const std::optional<SealedPart>& part = copy.manifest.shards[found.findings[i].shard].sealed;
    if (!part || !store::sealed_status(context, copy.directory, *part)) continue;
    faults[i].advice = "The copy's file is damaged, or somebody has edited it. To copy the step "
                       "again, ask to overwrite";
    throw Error(faults[i]);
  }
  if (faults.empty()) return true;
  faults.front().advice.clear();
  context.warn(text("{} is damaged, and is copied again: {}", to_utf8(copy.directory),
                    faults.front().describe()));
  return false;
}

// What a pruned source lacks may still be saved from a whole copy that is damaged.
void check_whole_copy(aio::Context& context, const store::Stored& copy) {
  std::vector<Fault> faults = verify_stored(context, copy).report.faults;
  if (faults.empty()) return;
  faults.front().advice =
      "The source is pruned, and this copy is not. Repair it, or ask to overwrite";
  throw Error(std::move(faults));
}

// Counts an intact copy as present. Its writer may have been killed after the commit, or may still
// be running, so this first makes the copy durable and gives its sealed files their paths.
bool adopt_if_intact(aio::Context& context, const store::Stored& copy, ChangedFiles changed,
                     CopyResult& result) {
  if (!is_intact_copy(context, copy, changed)) return false;
  store::commits(context, copy.directory)->publish(copy.manifest);
  ++result.present_count;
  return true;
}

} // namespace

Fault another_run_in(const aio::Path& mirror) {
  return {.kind = ErrorKind::exists,
          .cause = "the mirror holds another run, whose steps would mix with these",
          .operation = claiming_mirror,
          .path = to_utf8(mirror),
          .advice =
              "To go on with that run, resume it in a folder that has no step of another. For "
              "a new run, choose another mirror"};
}

void copy_step(aio::Context& context, const store::Place& from, const store::Place& to,
               CopyOptions options, CopyResult& result, ChangedFiles changed,
               const std::function<void()>& before_commit, UploadTeam* team) {
  if (store::open(context, from)->presence() == store::Presence::absent) {
    fail(ErrorKind::incomplete, text("{} has been deleted meanwhile", to_utf8(from)));
  }
  const store::Stored source = store::open_stored(context, from);
  if (const std::optional<store::Stored> there = open_if_sound(context, to)) {
    const bool same = is_copy_of(there->manifest, source.manifest);
    const bool gains = same && is_pruned(there->manifest) && !is_pruned(source.manifest);
    const bool loses = same && is_pruned(source.manifest) && !is_pruned(there->manifest);
    if (gains && !options.overwrite) {
      context.warn(
          text("{} is pruned, and stays so. For the whole step, ask to overwrite", to_utf8(to)));
    }
    if (loses && !options.overwrite) check_whole_copy(context, *there);
    if (same && !(gains && options.overwrite) && adopt_if_intact(context, *there, changed, result))
      return;
    options.overwrite = options.overwrite || same;
  }
  bool is_refused = false;
  bool has_all_objects = false;
  const auto copy_in = [&](const std::optional<CallId>& call) {
    const auto approve = [&] {
      has_all_objects = is_refused = true;
      if (before_commit) before_commit();
      is_refused = false;
    };
    copy_checkpoint(context, source, to, options, result, approve, call);
  };
  try {
    if (const auto call = team != nullptr ? team->take_call(source.manifest.id) : std::nullopt) {
      try {
        return copy_in(call);
      } catch (const Error& error) {
        if (has_all_objects) throw;
        context.report(context.latest_progress()); // throws if it is this rank that was cancelled
        context.warn(text("rank 0 sends {} alone: {}", to_utf8(from), error.fault().cause));
      }
    }
    copy_in(std::nullopt);
  } catch (const Error& error) {
    // Another process, such as a reader that has resumed the run, may have copied the same step.
    if (is_refused || error.kind() != ErrorKind::exists) throw;
    const std::optional<store::Stored> there = open_if_sound(context, to);
    if (!there || !is_copy_of(there->manifest, source.manifest) ||
        !adopt_if_intact(context, *there, changed, result))
      throw;
  }
}

void fetch_step(aio::Context& context, const Step& step, const RunFolder& folder) {
  store::build_folder(context, folder.path_of(step.step), [&](const aio::Path& fetched) {
    CopyResult unused;
    copy_checkpoint(context, store::open_stored(context, step.place()), store::Place(fetched), {},
                    unused);
    // Without its run's mark, the step would count as a copy from another run.
    if (step.of_this_run && !step.run_id.empty() &&
        !folder.read_names(context).run_ids.contains(step.run_id)) {
      folder.mark(context, step.run_id);
    }
    if (const std::optional<Step> there = folder.describe(context, {}, step.step)) {
      folder.set_aside(context, *there);
    }
  });
}

} // namespace dscheckpoint::checkpoint
