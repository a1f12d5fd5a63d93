#include "dscheckpoint/copy.hpp"

#include "base/failure.hpp"
#include "checkpoint/copy/checkpoint_copy.hpp"
#include "checkpoint/run/run_folder.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {
namespace {

bool is_copy_of(const Manifest& one, const Manifest& other) {
  const auto sequence = [](const Manifest& each) {
    return each.run.value_or(RunRecord{}).sequence;
  };
  return one.created == other.created && sequence(one) == sequence(other) &&
         one.state == other.state &&
         std::ranges::equal(one.shards, other.shards, {}, &ShardInfo::table_checksum,
                            &ShardInfo::table_checksum);
}

bool is_earlier_save(const Manifest& one, const Manifest& other) {
  return one.run && other.run && one.run->id == other.run->id && one.run->step == other.run->step &&
         one.run->sequence < other.run->sequence;
}

class RunCopy {
public:
  RunCopy(aio::Context& context, const aio::Path& source, const aio::Path& destination,
          const CopyOptions& options)
      : context_(context), from_(source), to_(destination), options_(options) {}

  CopyResult run(const RunFolder::Names& names) {
    const std::vector<Step> steps = from_.list(context_);
    store::open(context_, to_.root())->with_place([&] { copy_marks(names); });
    std::vector<Fault> faults;
    for (const Step& step : steps) {
      try {
        copy_step(step);
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::incomplete) {
          context_.warn(text("step {} was not copied: {}", step.step, error.what()));
          continue;
        }
        // What stops the whole copy comes first.
        const bool stops = error.kind() == ErrorKind::io || error.kind() == ErrorKind::interrupted;
        faults.insert(stops ? faults.begin() : faults.end(), error.faults().begin(),
                      error.faults().end());
        if (stops) break;
      }
    }
    if (!faults.empty()) throw Error(std::move(faults));
    return result_;
  }

private:
  // With them, a Manager takes the copies for its own steps.
  void copy_marks(const RunFolder::Names& names) {
    const std::set<std::string> there = to_.marks(context_, to_.read_names(context_));
    const std::set<std::string> ours = from_.marks(context_, names);
    if (!there.empty() && !std::ranges::includes(ours, there) && !options_.overwrite) {
      throw Error(Fault{.kind = ErrorKind::exists,
                        .cause = "it holds another run, whose steps would mix with these",
                        .operation = "copy",
                        .path = to_utf8(to_.root()),
                        .advice = "Choose another path, or ask to overwrite"});
    }
    for (const std::string& id : ours) {
      if (!there.contains(id)) to_.mark(context_, id);
    }
  }

  void copy_step(const Step& step) {
    if (step.fault) throw Error(*step.fault);
    if (step.status != StepStatus::complete) fail(ErrorKind::incomplete, "it was not committed");
    if (store::open(context_, step.path)->presence() == store::Presence::absent) {
      fail(ErrorKind::incomplete, "it has been deleted meanwhile");
    }
    const store::Stored source = store::open_stored(context_, step.path);
    CopyOptions options = options_;
    if (const auto there = to_.describe(context_, {}, step.step); there && there->has_manifest()) {
      const Manifest theirs = store::open_stored(context_, there->path).manifest;
      const bool same = is_copy_of(theirs, source.manifest);
      if (same && there->status == StepStatus::complete) {
        ++result_.present_count;
        return;
      }
      options.overwrite = options.overwrite || same || is_earlier_save(theirs, source.manifest);
    }
    copy_checkpoint(context_, source, to_.path_of(step.step), options, result_);
  }

  aio::Context& context_;
  RunFolder from_;
  RunFolder to_;
  const CopyOptions& options_;
  CopyResult result_;
};

} // namespace
} // namespace checkpoint

CopyResult copy_checkpoints(const std::filesystem::path& source,
                            const std::filesystem::path& destination, const CopyOptions& options) {
  aio::Context context(options.io);
  const aio::Path from = store::locate(context, source);
  const aio::Path to = store::locate(context, destination);
  if (store::key_of(from) == store::key_of(to))
    refuse("{} cannot be copied to itself", to_utf8(from));
  return context.with_statistics([&] {
    if (!store::read_seal(context, from)) {
      store::open(context, from)->check_present();
      const auto names = checkpoint::RunFolder(from).read_names(context);
      if (!names.steps.empty()) return checkpoint::RunCopy(context, from, to, options).run(names);
    }
    CopyResult result;
    checkpoint::copy_checkpoint(context, store::open_stored(context, from), to, options, result);
    return result;
  });
}

} // namespace dscheckpoint
