#include "checkpoint/run/step_copy.hpp"

#include "base/failure.hpp"
#include "checkpoint/copy/checkpoint_copy.hpp"
#include "checkpoint/read/verify.hpp"
#include "store/sealed.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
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

std::optional<store::Stored> open_if_sound(aio::Context& context, const aio::Path& path) {
  if (!store::read_seal(context, path)) return std::nullopt;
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

} // namespace

void copy_marks(aio::Context& context, const RunFolder& from, const RunFolder& to, bool mix,
                std::string_view advice) {
  const std::set<std::string> ours = from.marks(context, from.read_names(context));
  store::open(context, to.root())->with_place([&] {
    const std::set<std::string> there = to.marks(context, to.read_names(context));
    if (!std::ranges::includes(ours, there) && !mix) {
      throw Error(Fault{.kind = ErrorKind::exists,
                        .cause = "it holds another run, whose steps would mix with these",
                        .operation = "copy",
                        .path = to_utf8(to.root()),
                        .advice = std::string(advice)});
    }
    for (const std::string& id : ours) {
      if (!there.contains(id)) to.mark(context, id);
    }
  });
}

void copy_step(aio::Context& context, const aio::Path& from, const aio::Path& to,
               CopyOptions options, CopyResult& result, ChangedFiles changed) {
  if (store::open(context, from)->presence() == store::Presence::absent) {
    fail(ErrorKind::incomplete, text("{} has been deleted meanwhile", to_utf8(from)));
  }
  const store::Stored source = store::open_stored(context, from);
  if (const std::optional<store::Stored> there = open_if_sound(context, to)) {
    const bool same = is_copy_of(there->manifest, source.manifest);
    if (same && is_intact_copy(context, *there, changed)) {
      store::open(context, to)->publish(there->manifest); // a killed copy may not have synced it
      ++result.present_count;
      return;
    }
    options.overwrite =
        options.overwrite || same || is_earlier_save(there->manifest, source.manifest);
  }
  copy_checkpoint(context, source, to, options, result);
}

} // namespace dscheckpoint::checkpoint
