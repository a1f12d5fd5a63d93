// Entering and leaving a rendezvous.
#include "base/failure.hpp"
#include "checkpoint/distributed/rendezvous.hpp"
#include "checkpoint/read/stored.hpp"
#include "format/names.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

void create_empty(aio::Context& context, const aio::Path& path) {
  if (aio::status_if_present(context, path)) return;
  if (const auto file = aio::File::open_if_present(context, path, aio::Access::create)) {
    file->close();
  }
}

} // namespace

void Rendezvous::attend(const std::function<void()>& work) {
  try {
    enter();
    look();
    work();
  } catch (...) {
    give_up(std::current_exception());
    leave();
    throw;
  }
  leave();
}

void Rendezvous::enter() {
  constexpr unsigned most_tries = 8;
  for (unsigned tries = 1; !heartbeat_; ++tries) {
    try {
      directory_is_new_ = directory_is_new_ || !aio::status_if_present(context_, call_.directory);
      new_directories_.emplace(context_, call_.directory);
      aio::NewDirectories(context_, folder_.others()).keep();
      heartbeat_.emplace(context_, folder_.file_of(call_.rank, RendezvousFolder::alive),
                         call_.timeout);
    } catch (const Error& error) {
      const aio::Cause cause = aio::status_of(error.fault().os_code, "").cause;
      if (cause == aio::Cause::exists) {
        fail_here(ErrorKind::usage,
                  text("rank {} is here already: two processes have that rank, or an earlier "
                       "launch had this job's name",
                       call_.rank),
                  "Give each process its own rank, and each launch and group its own job name");
      }
      // The last to leave a rendezvous that failed removes the folders that it finds empty.
      if (cause != aio::Cause::not_found || tries == most_tries) throw;
    }
  }
}

bool Rendezvous::others_have_left() const {
  const std::vector<std::string> names = folder_.names_in(folder_.others());
  const auto count = std::ranges::count_if(names, [&](const std::string& name) {
    return rank_in(name, RendezvousFolder::left).value_or(call_.size) < call_.size;
  });
  return static_cast<std::uint64_t>(count) + 1 >= call_.size;
}

void Rendezvous::tidy_up() {
  const bool directory_was_made =
      directory_is_new_ ||
      aio::status_if_present(context_, folder_.path() / RendezvousFolder::made);
  if (!outcome_) clear_dead(context_, call_.directory);
  folder_.remove();
  if (outcome_ || !directory_was_made || aio::discard_directory(context_, call_.directory)) return;
  // Other ranks may have gone on to the next rendezvous, which then inherits the task.
  create_empty(context_, call_.directory / format::rendezvous_name(call_.job_id, call_.serial + 1) /
                             RendezvousFolder::made);
}

// Returns whether this rank was the last.
bool Rendezvous::sign_out() {
  for (const std::uint32_t rank : given_up_on_) {
    create_empty(context_, folder_.file_of(rank, RendezvousFolder::left));
  }
  if (directory_is_new_ && !outcome_) {
    // Another rank may be creating it too, and a full disk must not keep this one from leaving.
    try {
      create_empty(context_, folder_.path() / RendezvousFolder::made);
    } catch (const Error&) {}
  }
  const aio::Path left = folder_.file_of(call_.rank, RendezvousFolder::left);
  const aio::Status renamed =
      aio::rename_path(context_, folder_.file_of(call_.rank, RendezvousFolder::alive), left, true);
  if (renamed.cause != aio::Cause::not_found) aio::check(renamed, left);
  const std::vector<std::string> names = folder_.names_in(folder_.path());
  const std::string first_left = text("0{}", RendezvousFolder::left);
  return names.empty() || (std::ranges::binary_search(names, first_left) && others_have_left());
}

void Rendezvous::leave() noexcept {
  if (!heartbeat_) return;
  if (outcome_) new_directories_->keep();
  try {
    // After a success the others are about to go, and rank 0 returns to a folder that is clean.
    const auto longest = std::min<Clock::duration>(call_.timeout / 2, std::chrono::seconds(5));
    const bool alone =
        call_.rank == 0 && outcome_ && wait_for([&] { return others_have_left(); }, longest);
    heartbeat_.reset();
    if (alone || sign_out()) tidy_up();
  } catch (const std::exception& error) {
    context_.warn(text("could not clear away {}: {}", to_utf8(folder_.path()), error.what()));
  }
  heartbeat_.reset();
  new_directories_.reset();
}

void withdraw(const CallId& turn, const std::exception_ptr& why,
              const IoOptions& options) noexcept {
  try {
    Rendezvous(turn, options, "withdraw").attend([&] { std::rethrow_exception(why); });
  } catch (...) {
    // The caller has `why`. If the others could not be told, their timeout names this rank.
  }
}

} // namespace dscheckpoint::checkpoint
