#include "checkpoint/repair/drafts.hpp"

#include "aio/system.hpp"
#include "base/failure.hpp"
#include "checkpoint/write/writer.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "store/saves.hpp"

#include <algorithm>
#include <set>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::uint64_t draft_bit = std::uint64_t{1} << 63U;

[[noreturn]] void stop_repair(const store::Place& directory, std::string cause,
                              std::string advice) {
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = std::move(cause),
                    .operation = "repair",
                    .path = to_utf8(directory),
                    .advice = std::move(advice)});
}

} // namespace

Drafts::Drafts(aio::Context& context, Recovered& found)
    : context_(context), found_(found), store_(store::open(context, found.stored.directory)),
      access_(context, found.stored) {}

std::string Drafts::new_name() const {
  std::uint64_t number = 0;
  aio::fill_random(std::as_writable_bytes(std::span(&number, 1)));
  return format::shard_name(found_.stored.manifest.id, number | draft_bit);
}

void Drafts::clear() {
  const store::Stored& stored = found_.stored;
  std::set<std::string_view> needed;
  for (const ShardInfo& shard : stored.manifest.shards) needed.insert(shard.name);
  store::tidying(context_, [&] {
    auto saves = store::list_saves(context_, stored.directory);
    for (const std::string& name : saves[stored.manifest.id].shards) {
      const std::string shard = to_utf8(from_utf8(name).replace_extension(".shard"));
      if (format::shard_number(shard).value_or(0) >= draft_bit && !needed.contains(shard)) {
        store_->remove(name);
      }
    }
    // A marker that holds this checkpoint's manifest under another ID comes from fence().
    for (const store::SaveTrace& save :
         store::commits(context_, found_.stored.directory)->saves()) {
      if (save.running || save.committed || save.id == stored.manifest.id) continue;
      const std::string name = format::marker_name(save.id, format::Role::pending);
      const auto marker = store_->open(name, {});
      const std::string start = marker ? marker->read_start(512) : "";
      if (start.find(text("\n\"id\":\"{}\"", stored.manifest.id)) != start.npos)
        store_->remove(name);
    }
  });
}

bool Drafts::check_same_checkpoint() {
  const store::Place& directory = found_.stored.directory;
  const std::optional<std::string> stamp =
      found_.unreadable ? "" : store::read_stamp(context_, directory);
  const bool same =
      found_.unreadable
          ? store::object_status(context_, store::manifest_path(directory)) == found_.unreadable
          : stamp.value_or("") == found_.stamp;
  if (!same) {
    stop_repair(directory, "the checkpoint was replaced or removed during the repair",
                "Verify it again");
  }
  return stamp.has_value();
}

void Drafts::promote(const std::string& draft, const std::string& name, const Wanted& wanted) {
  access_.give(wanted, draft, name);
  check_same_checkpoint();
  store_->promote(draft, name, true);
}

// A rename cannot ask whether it replaces the damaged manifest or one that a save has just
// committed. So the draft poses as the marker of an abandoned save. A save that begins from now on
// takes that marker away, which fails our rename, and one that began earlier shows as running.
std::string Drafts::fence(const std::string& draft) {
  std::string name = draft;
  const std::string id = store::new_id();
  if (found_.stored.directory.is_local()) {
    name = format::marker_name(id, format::Role::pending);
    store_->promote(draft, name, true);
  }
  for (const store::SaveTrace& save : store::commits(context_, found_.stored.directory)->saves()) {
    if (!save.running || save.id == id) continue;
    store_->remove(name);
    stop_repair(found_.stored.directory, "a save to this checkpoint is running",
                "Wait until it has finished, then verify the checkpoint again");
  }
  return name;
}

void Drafts::restore_manifest(const std::string& name) {
  Manifest again;
  const std::string encoded = store::read_manifest_copy(context_, found_.source, again);
  if (again.id != found_.stored.manifest.id) {
    fail(ErrorKind::incomplete, text("{} was replaced during the repair", to_utf8(found_.source)));
  }
  const Wanted wanted = access_.for_manifest(name);
  std::string draft = new_name();
  write_manifest_copy(*store_->create(draft, {}), encoded);
  check_manifest_copy(context_, found_.stored.directory / draft, encoded);
  if (name != format::manifest_name) return promote(draft, name, wanted);
  access_.give(wanted, draft, name);
  const bool replacing = check_same_checkpoint();
  if (replacing) {
    draft = fence(draft);
    check_same_checkpoint();
  }
  try {
    store_->promote(draft, name, replacing);
  } catch (const Error&) {
    check_same_checkpoint(); // a save that has taken the draft away is the better explanation
    throw;
  }
  found_.stamp = encoded.substr(0, format::manifest_stamp_bytes);
  found_.unreadable.reset();
}

} // namespace dscheckpoint::checkpoint
