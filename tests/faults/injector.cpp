#include "faults/injector.hpp"

#include "faults/harness.hpp"

#include <cerrno>

namespace dscheckpoint::testing {
namespace {

using aio::Cause;

constexpr int quota_code = 122; // EDQUOT on Linux; standard C++ has no name for it

std::uint32_t nothing(std::uint32_t) { return 0; }
std::uint32_t half(std::uint32_t size) { return (size + 1) / 2; }
std::uint32_t all_but_a_byte(std::uint32_t size) { return size > 1 ? size - 1 : size; }

std::vector<Injury> make_injuries() {
  using enum Call;
  const std::set needs_space{create, write,  allocate,       resize, advise,
                             sync,   close,  make_directory, rename, rename_exclusive,
                             link,   remove, sync_directory};
  const std::set transfers{read, write};
  const std::set renames{rename, rename_exclusive, link};
  const auto happens = [](Cause cause, int code) { return Fate{aio::Status{cause, code}, true}; };
  return {
      {"EIO", Fate::fail(Cause::other, EIO), {}},
      {"EINTR", Fate::fail(Cause::transient, EINTR), {}, 0},
      {"EAGAIN", Fate::fail(Cause::transient, EAGAIN), {}, 1},
      {"ENOSPC", Fate::fail(Cause::no_space, ENOSPC), needs_space, 0},
      {"EDQUOT", Fate::fail(Cause::no_space, quota_code), needs_space, 1},
      {"EMFILE", Fate::fail(Cause::too_many_files, EMFILE), {make_queue, open, create, list}},
      {"half a transfer", {.shorten = half}, transfers},
      {"a transfer one byte short", {.shorten = all_but_a_byte}, transfers},
      {"an empty transfer", {.shorten = nothing}, transfers},
      // NFS repeats a request whose answer was lost, and reports the result of the repeat.
      {"EIO though it happened", happens(Cause::other, EIO), renames},
      {"ENOENT though it happened", happens(Cause::not_found, ENOENT), renames},
  };
}

} // namespace

const std::vector<Injury>& injuries() {
  static const std::vector<Injury> all = make_injuries();
  return all;
}

Fate Injector::decide(const Event& event) {
  const std::lock_guard lock(mutex_);
  const unsigned index = counts[event.call]++;
  if (injury_ == nullptr) return {};
  if (event.call == Call::rename || event.call == Call::rename_exclusive) {
    const std::string name = event.path.filename().string();
    // An export over a sharded set begins to publish by moving the old index aside.
    published_ = published_ || without_ids(name) == name || name.ends_with(".old");
  }
  if (hits.empty()) {
    if (event.call != point_.call || index != point_.index) return {};
    hit_before_publishing = !published_;
  } else if (duration_ == Duration::once || !injury_->applies_to(event.call) ||
             (duration_ == Duration::same_call && event.call != point_.call)) {
    return {};
  }
  hits.push_back(event);
  hit_after_publishing = published_;
  return injury_->fate;
}

} // namespace dscheckpoint::testing
