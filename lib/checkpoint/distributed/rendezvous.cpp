// What the ranks say in a rendezvous, and how they wait. meeting_door.cpp has the way in and out.
#include "checkpoint/distributed/rendezvous.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/names.hpp"
#include "store/file/ownership.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr milliseconds progress_interval(50);
constexpr std::string_view new_job_advice = "Give each launch and each group a job name of its own";

// "rank 2", or "ranks 2, 5, 6".
std::string rank_list(const std::vector<std::uint32_t>& ranks) {
  constexpr std::size_t shown = 16;
  std::string out = ranks.size() == 1 ? "rank" : "ranks";
  for (std::size_t i = 0; i < std::min(ranks.size(), shown); ++i) {
    out += text("{} {}", i == 0 ? "" : ",", ranks[i]);
  }
  return ranks.size() > shown ? text("{} and {} more", out, ranks.size() - shown) : out;
}

std::vector<Fault> faults_in(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    return error.faults();
  } catch (const std::bad_alloc&) {
    return {{.kind = ErrorKind::io, .cause = "it is out of memory"}};
  } catch (...) {
    return {{.kind = ErrorKind::interrupted, .cause = "it was interrupted"}};
  }
}

IoOptions with_progress(IoOptions options, std::function<void(const Progress&)> on_progress) {
  options.on_progress = std::move(on_progress);
  return options;
}

} // namespace

Rendezvous::Rendezvous(CallId turn, const IoOptions& options, std::string_view phase)
    : call_(std::move(turn)), on_progress_(options.on_progress), progress_{phase},
      context_(
          with_progress(options,
                        [this](const Progress& progress) {
                          progress_ = {progress_.phase, progress.bytes_done, progress.bytes_total};
                          if (on_progress_) on_progress_(progress);
                          if (Clock::now() >= next_look_) look();
                        })),
      folder_(context_, call_.directory / format::rendezvous_name(call_.job_id, call_.serial)),
      watch_(context_, call_.timeout), reported_(call_.rank == 0 ? call_.size : 0) {}

void Rendezvous::fail_here(ErrorKind kind, std::string cause, std::string advice) const {
  throw Error(Fault{.kind = kind,
                    .cause = std::move(cause),
                    .operation = std::string(progress_.phase),
                    .path = to_utf8(call_.directory),
                    .advice = std::move(advice)});
}

void Rendezvous::write_draft(std::string body, std::vector<Fault> faults) {
  const aio::Path draft = folder_.file_of(call_.rank, RendezvousFolder::draft);
  aio::File file(context_, draft, aio::Access::create);
  file.write(0, bytes_of(format::encode_note(
                    {session_, call_.rank, call_.size, std::move(faults), std::move(body)})));
  file.close();
}

void Rendezvous::publish(const aio::Path& to) {
  aio::rename_checked(context_, folder_.file_of(call_.rank, RendezvousFolder::draft), to, false);
}

// None while the name is listed but cannot be opened yet.
std::optional<format::Note> Rendezvous::read_note(const aio::Path& path) {
  return aio::reopening([&]() -> std::optional<format::Note> {
    const auto file = aio::File::open_if_present(context_, path, aio::Access::read);
    if (!file) return std::nullopt;
    return parsing(path, "Check the storage, then try again", [&] {
      const std::uint64_t size = file->status().size_bytes;
      check_limit("its size", size, 2 * limits::max_manifest_bytes);
      return format::decode_note(file->read_text(0, size));
    });
  });
}

void Rendezvous::check_origin(const format::Note& note) const {
  if (note.group_size != call_.size) {
    fail_here(ErrorKind::usage,
              text("the group has {} ranks for rank {}, and {} for rank {}", note.group_size,
                   note.rank, call_.size, call_.rank),
              "Give all ranks the same size");
  }
  if (note.session != session_) {
    fail_here(ErrorKind::usage, "an earlier launch has left files under this job's name",
              std::string(new_job_advice));
  }
}

void Rendezvous::read_verdict() {
  std::optional<format::Note> note = read_note(folder_.path() / RendezvousFolder::verdict);
  if (!note) return;
  told_ = true;
  if (note->faults.empty()) {
    if (!done_own_part_) note->session = "none that this rank has taken part in";
    check_origin(*note);
    outcome_ = std::move(note->body);
    return;
  }
  for (Fault& fault : note->faults) fault.cause = text("on rank {}: {}", note->rank, fault.cause);
  failure_ = std::make_exception_ptr(Error(std::move(note->faults)));
  std::rethrow_exception(failure_);
}

void Rendezvous::look_at_others(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    const auto reporter = rank_in(name, RendezvousFolder::part);
    if (reporter && *reporter < reported_.size()) reported_[*reporter] = true;
    const auto leaver = rank_in(name, RendezvousFolder::left);
    if (!leaver || outcome_) continue;
    read_verdict(); // it may have come since the listing
    if (outcome_) continue;
    fail_here(ErrorKind::io, text("rank {} has failed, and could not write down why", *leaver),
              "See that rank's own error; its disk may be full");
  }
}

void Rendezvous::check_heartbeats() {
  std::vector<std::uint32_t> absent;
  std::vector<std::uint32_t> dead;
  const auto check = [&](std::uint32_t rank) {
    const Watch::Finding finding =
        watch_.look_at(rank, folder_.file_of(rank, RendezvousFolder::alive));
    if (finding == Watch::Finding::living) return;
    (finding == Watch::Finding::absent ? absent : dead).push_back(rank);
    given_up_on_.push_back(rank);
  };
  if (call_.rank != 0) check(0);
  for (std::uint32_t rank = 1; rank < reported_.size(); ++rank) {
    if (!reported_[rank]) check(rank);
  }
  if (absent.empty() && dead.empty()) return;
  std::string cause =
      text("timed out after {} s:", static_cast<double>(call_.timeout.count()) / 1000);
  if (!absent.empty()) cause += text(" {} did not come", rank_list(absent));
  if (!absent.empty() && !dead.empty()) cause += ", and";
  if (!dead.empty()) cause += text(" {} stopped giving signs of life", rank_list(dead));
  fail_here(ErrorKind::incomplete, std::move(cause),
            text("{}. {}",
                 absent.empty() ? "See whether that process was killed"
                                : "Every rank must make this call, with the same path on a shared "
                                  "file system",
                 caching_advice));
}

void Rendezvous::look() {
  if (failure_) std::rethrow_exception(failure_);
  if (outcome_) return;
  next_look_ = Clock::now() + poll_interval() + milliseconds(100);
  // A listing makes an NFS client forget that a name was missing; a stat does not.
  const std::vector<std::string> names = folder_.names_in(folder_.path());
  if (names.empty()) {
    fail_here(ErrorKind::incomplete,
              "the other ranks have gone on without this one, or their folder was removed",
              "See the other ranks' errors");
  }
  if (std::ranges::binary_search(names, RendezvousFolder::verdict)) read_verdict();
  called_ = std::ranges::binary_search(names, RendezvousFolder::call);
  look_at_others(call_.rank == 0 ? folder_.names_in(folder_.others()) : names);
  if (!outcome_ && watch_.is_due()) check_heartbeats();
}

// However large the group, it asks the file server at most 2,000 times a second.
Clock::duration Rendezvous::poll_interval() const {
  return milliseconds(2) + microseconds(500) * call_.size;
}

bool Rendezvous::wait_for(const std::function<bool()>& done,
                          std::optional<Clock::duration> longest) {
  const Clock::time_point start = Clock::now();
  Clock::time_point last_progress = start;
  while (!done()) {
    const Clock::duration waited = Clock::now() - start;
    if (longest && waited > *longest) return false;
    const Clock::time_point until =
        Clock::now() + std::min(poll_interval(), poll_interval() / 16 + waited / 8);
    do {
      std::this_thread::sleep_until(std::min(until, last_progress + progress_interval));
      if (Clock::now() < last_progress + progress_interval) continue;
      last_progress = Clock::now();
      if (on_progress_ && !outcome_) on_progress_(progress_);
    } while (Clock::now() < until);
    look();
  }
  return true;
}

void Rendezvous::call(std::string body) {
  session_ = new_id();
  write_draft(std::move(body), {});
  publish(folder_.path() / RendezvousFolder::call);
}

void Rendezvous::gather(const std::function<void(const format::Note&)>& take) {
  look();
  for (std::uint32_t rank = 1; rank < call_.size; ++rank) {
    wait_for([&] { return static_cast<bool>(reported_[rank]); });
    const aio::Path path = folder_.file_of(rank, RendezvousFolder::part);
    std::optional<format::Note> note;
    if (!wait_for([&] { return (note = read_note(path)).has_value(); }, call_.timeout)) {
      fail_here(ErrorKind::io, text("the report of rank {} is listed, but is not there", rank),
                "Check the file system");
    }
    check_origin(*note);
    take(*note);
    context_.report(progress_);
  }
}

void Rendezvous::prepare_outcome(std::string body) { write_draft(std::move(body), {}); }

void Rendezvous::conclude() {
  done_own_part_ = true;
  try {
    publish(folder_.path() / RendezvousFolder::verdict);
  } catch (const Error&) {
    look(); // a rank that has given up meanwhile was first
    if (!outcome_) throw;
  }
  told_ = true;
  outcome_.emplace();
}

std::string Rendezvous::await_call() {
  std::optional<format::Note> note;
  wait_for([&] { return called_ && (note = read_note(folder_.path() / RendezvousFolder::call)); });
  session_ = note->session;
  check_origin(*note);
  return std::move(note->body);
}

void Rendezvous::report(std::string body, std::vector<Fault> findings) {
  write_draft(std::move(body), std::move(findings));
  done_own_part_ = true;
  publish(folder_.file_of(call_.rank, RendezvousFolder::part));
}

std::string Rendezvous::await_outcome() {
  wait_for([&] { return outcome_.has_value(); });
  return *outcome_;
}

void Rendezvous::give_up(const std::exception_ptr& why) noexcept {
  if (told_) return;
  try {
    if (heartbeat_)
      aio::discard_file(context_, folder_.file_of(call_.rank, RendezvousFolder::draft));
    write_draft({}, faults_in(why));
    publish(folder_.path() / RendezvousFolder::verdict);
    told_ = true;
  } catch (const std::exception&) {
    // Another rank was first; or the others see this one leave; or their timeout names it.
  }
}

} // namespace dscheckpoint::checkpoint
