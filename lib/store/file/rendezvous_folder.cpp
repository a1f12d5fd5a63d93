#include "store/file/rendezvous_folder.hpp"

#include "aio/paths.hpp"
#include "aio/side_by_side.hpp"
#include "base/text.hpp"
#include "store/file/lease.hpp"
#include "store/file/ownership.hpp"
#include "store/note_board.hpp"

#include <algorithm>
#include <charconv>

namespace dscheckpoint::store {
namespace {

// Whether an ID is one that programs commonly give to folders of their own: a UUID without dashes.
bool is_uuid(std::string_view id) {
  return std::string_view("13457").find(id[12]) != id.npos && // the version
         std::string_view("89ab").find(id[16]) != id.npos;    // the variant
}

} // namespace

std::optional<std::uint32_t> rank_in(std::string_view name, std::string_view suffix) {
  if (!name.ends_with(suffix)) return std::nullopt;
  const char* end = name.data() + name.size() - suffix.size();
  std::uint32_t rank = 0;
  const auto parsed = std::from_chars(name.data(), end, rank);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(rank) : std::nullopt;
}

aio::Path RendezvousFolder::file_of(std::uint32_t rank, std::string_view suffix) const {
  return (rank == 0 ? path_ : others()) / text("{}{}", rank, suffix);
}

std::vector<std::string> RendezvousFolder::names_in(const aio::Path& folder) const {
  std::vector<std::string> names;
  const aio::Status status = context_.retrying([&] { return context_.os().list(folder, names); });
  if (status.cause == aio::Cause::not_found || status.cause == aio::Cause::stale) return {};
  aio::check(status, folder);
  std::ranges::sort(names);
  return names;
}

std::vector<aio::Path> RendezvousFolder::files() const {
  using Slot = NoteBoard::Slot;
  std::vector<std::string> suffixes{std::string(alive), std::string(left), std::string(draft)};
  for (const Slot slot : Slot::all_of(Slot::report)) suffixes.push_back('.' + slot.word());
  std::vector<std::string> words{std::string(made), Slot{Slot::verdict}.word()};
  for (const Slot slot : Slot::all_of(Slot::broadcast)) words.push_back(slot.word());
  std::vector<aio::Path> found;
  for (const aio::Path& folder : {path_, others()}) {
    const auto status = aio::status_if_present(context_, folder, aio::Links::keep);
    if (!status || status->type != aio::FileType::directory) break;
    for (const std::string& name : names_in(folder)) {
      const bool of_a_rank = std::ranges::any_of(
          suffixes, [&](std::string_view suffix) { return rank_in(name, suffix).has_value(); });
      if (of_a_rank || std::ranges::count(words, name) > 0) {
        found.push_back(folder / name);
      }
    }
  }
  return found;
}

bool RendezvousFolder::is_abandoned() const {
  const std::vector<aio::Path> found = files();
  if (found.empty())
    return !is_uuid(to_utf8(path_.filename())) || aio::status_if_present(context_, others());
  const auto is_held = [&](const aio::Path& file) {
    return rank_in(to_utf8(file.filename()), alive) && Lease::may_be_held(context_, file);
  };
  return std::ranges::none_of(found, is_held) &&
         std::ranges::all_of(found, std::bind_front(is_own_note, std::ref(context_)));
}

void RendezvousFolder::remove() const {
  const auto status = aio::status_if_present(context_, path_, aio::Links::keep);
  if (!status || status->type != aio::FileType::directory) return;
  const std::vector<aio::Path> found = files();
  aio::side_by_side(found.size(), [&](std::size_t i) { aio::discard_file(context_, found[i]); });
  aio::discard_directory(context_, others());
  aio::discard_directory(context_, path_);
}

} // namespace dscheckpoint::store
