#include "checkpoint/group/rendezvous.hpp"

#include "base/failure.hpp"
#include "store/saves.hpp"

#include <algorithm>
#include <thread>

namespace dscheckpoint::checkpoint {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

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
  } catch (const std::runtime_error& error) {
    return {{.kind = ErrorKind::interrupted, .cause = error.what()}};
  } catch (const std::logic_error& error) {
    return {{.kind = ErrorKind::interrupted, .cause = error.what()}};
  } catch (...) { // not what(), which would need the GIL for a Python exception
    return {{.kind = ErrorKind::interrupted, .cause = "it was interrupted"}};
  }
}

} // namespace

Rendezvous::Rendezvous(aio::Context& context, CallId call, std::string_view phase,
                       std::unique_ptr<store::NoteBoard> board)
    : context_(context), call_(std::move(call)), progress_{phase}, board_(std::move(board)),
      others_failure_([this] {
        const Progress latest = context_.latest_progress();
        progress_ = {progress_.phase, latest.bytes_done, latest.bytes_total};
        if (Clock::now() >= next_check_) check();
      }),
      liveness_(call_.timeout) {}

void Rendezvous::attend(const std::function<void()>& work) {
  try {
    enter();
    check();
    work();
  } catch (...) {
    abort(std::current_exception());
    leave();
    throw;
  }
  leave();
}

void Rendezvous::enter() {
  entered_ = board_->enter();
  if (!entered_) {
    fail_here(ErrorKind::usage,
              text("rank {} is here already: two processes have that rank, or an earlier "
                   "launch had this job's name",
                   call_.rank),
              "Give each process its own rank, and each launch and group its own job name");
  }
  context_.also_obey(&others_failure_);
}

void Rendezvous::leave() noexcept {
  context_.also_obey(nullptr);
  if (!entered_) return;
  try {
    // After a success the other ranks are about to leave. Rank 0 waits briefly for them, so that it
    // can remove the board before its call returns.
    const bool last = call_.rank == 0 && outcome_ &&
                      wait([&] { return board_->others_have_left(); }, parting_wait());
    if (departed_ && !outcome_) given_up_on_.push_back(*departed_);
    board_->leave({outcome_.has_value(), last, given_up_on_});
  } catch (const std::exception& error) {
    context_.warn(text("could not clear away {}: {}", to_utf8(board_->path()), error.what()));
  }
  board_.reset();
}

void Rendezvous::fail_here(ErrorKind kind, std::string cause, std::string advice) const {
  throw Error(Fault{.kind = kind,
                    .cause = std::move(cause),
                    .operation = std::string(progress_.phase),
                    .path = to_utf8(call_.directory),
                    .advice = std::move(advice)});
}

void Rendezvous::draft(std::string body, std::vector<Fault> faults) {
  board_->draft({session_, call_.rank, call_.size, std::move(faults), std::move(body)});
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
  std::optional<format::Note> note = board_->read({Slot::verdict}, 0);
  if (!note) return;
  told_ = true;
  if (note->faults.empty()) {
    if (!done_own_part_) note->session = "none that this rank has taken part in";
    check_origin(*note);
    outcome_ = std::move(note->body);
    return;
  }
  fail_for(std::move(*note));
}

void Rendezvous::fail_for(format::Note note) {
  for (Fault& fault : note.faults) fault.cause = text("on rank {}: {}", note.rank, fault.cause);
  failure_ = std::make_exception_ptr(Error(std::move(note.faults)));
  std::rethrow_exception(failure_);
}

// A call that ends quickly never looks for a farewell.
std::optional<format::Note> Rendezvous::read_farewell() {
  const Clock::duration interval = milliseconds(250) + 4 * poll_interval();
  if (!call_.farewell || Clock::now() < last_farewell_check_ + interval) return std::nullopt;
  last_farewell_check_ = Clock::now();
  return make_board(context_, call_.at(*call_.farewell))->read({Slot::verdict}, 0);
}

void Rendezvous::note_others(const store::NoteBoard::Listing& listing) {
  for (const std::uint32_t rank : listing.reported) {
    if (std::ranges::binary_search(children_, rank)) reported_.insert(rank);
  }
  for (const std::uint32_t rank : listing.left) {
    if (outcome_) return;
    read_verdict(); // the verdict may have been posted since the listing
    if (outcome_) continue;
    fail_here(ErrorKind::io, text("rank {} has failed, and could not write down why", rank),
              "See that rank's own error; its disk may be full");
  }
}

void Rendezvous::check_heartbeats() {
  std::vector<std::uint32_t> absent;
  std::vector<std::uint32_t> dead;
  const auto judge = [&](std::uint32_t rank) {
    const Liveness::State state = liveness_.check(*board_, rank);
    if (state == Liveness::State::living) return;
    (state == Liveness::State::absent ? absent : dead).push_back(rank);
    given_up_on_.push_back(rank);
  };
  if (call_.rank != 0) judge(0);
  for (const std::uint32_t rank : children_) {
    if (!reported_.contains(rank)) judge(rank);
  }
  if (absent.empty() && dead.empty()) return;
  std::string cause =
      text("timed out after {} s:", static_cast<double>(call_.timeout.count()) / 1000);
  if (!absent.empty()) cause += text(" {} did not come", rank_list(absent));
  if (!absent.empty() && !dead.empty()) cause += ", and";
  if (!dead.empty()) cause += text(" {} stopped giving signs of life", rank_list(dead));
  std::string advice =
      absent.empty() ? "See whether that process was killed" : call_.absence_advice;
  if (!call_.key_value_store) advice += text(". {}", caching_advice);
  fail_here(ErrorKind::incomplete, std::move(cause), std::move(advice));
}

void Rendezvous::check() {
  if (failure_) std::rethrow_exception(failure_);
  if (outcome_) return;
  next_check_ = Clock::now() + poll_interval() + milliseconds(100);
  // A rank says farewell after its last call has ended. If that was this call, then a listing that
  // is made after the farewell was read shows the verdict.
  std::optional<format::Note> farewell = read_farewell();
  const std::optional<store::NoteBoard::Listing> listing = board_->list(round_);
  if (!listing) {
    fail_here(ErrorKind::incomplete,
              "the other ranks have gone on without this one, or their folder was removed",
              "See the other ranks' errors");
  }
  if (listing->has_verdict) read_verdict();
  has_broadcast_ = listing->has_broadcast;
  questions_listed_ = listing->question_count;
  note_others(*listing);
  if (farewell && !outcome_) {
    departed_ = farewell->rank;
    read_verdict(); // a mount may have served an old listing
    if (!outcome_) fail_for(std::move(*farewell));
  }
  if (!outcome_ && liveness_.is_due()) check_heartbeats();
}

// The interval grows with the group, so that all ranks together poll at most 2,000 times a second.
Clock::duration Rendezvous::group_interval() const {
  return milliseconds(2) + microseconds(500) * call_.size;
}

Clock::duration Rendezvous::poll_interval() const {
  return std::max<Clock::duration>(group_interval(), board_->least_poll_interval());
}

Clock::duration Rendezvous::parting_wait() const {
  return std::min<Clock::duration>(call_.timeout / 2, std::chrono::seconds(5));
}

bool Rendezvous::wait(const std::function<bool()>& done, std::optional<Clock::duration> longest) {
  const Clock::time_point start = Clock::now();
  Clock::time_point last_progress = start;
  // Most waits are short, so the first polls come sooner, and soonest in a key-value store.
  const Clock::duration first_pause =
      call_.key_value_store ? group_interval() / 128 : poll_interval() / 16;
  while (!done()) {
    const Clock::duration waited = Clock::now() - start;
    if (longest && waited > *longest) return false;
    const Clock::time_point until =
        Clock::now() + std::min(poll_interval(), first_pause + waited / 8);
    do {
      std::this_thread::sleep_until(std::min(until, last_progress + aio::report_interval));
      if (Clock::now() < last_progress + aio::report_interval) continue;
      last_progress = Clock::now();
      if (!outcome_) context_.report(progress_);
    } while (Clock::now() < until);
    check();
  }
  return true;
}

void Rendezvous::announce(unsigned round, std::string body) {
  if (session_.empty()) session_ = store::new_id();
  round_ = round;
  reported_.clear();
  draft(std::move(body), {});
  board_->post({Slot::broadcast, round});
}

void Rendezvous::gather(const std::function<void(const format::Note&)>& take) {
  if (!children_.empty()) check();
  for (const std::uint32_t rank : children_) {
    wait([&] { return reported_.contains(rank); });
    std::optional<format::Note> note;
    if (!wait(
            [&] {
              return (note = board_->read({Slot::report, round_}, rank)).has_value();
            },
            call_.timeout)) {
      fail_here(ErrorKind::io, text("the report of rank {} is listed, but is not there", rank),
                "Check the file system");
    }
    check_origin(*note);
    take(*note);
    context_.report(progress_);
  }
}

void Rendezvous::conclude() {
  done_own_part_ = true;
  try {
    board_->post({Slot::verdict});
  } catch (const Error&) {
    check(); // throws if another rank has posted a failure first
    if (!outcome_) throw;
  }
  told_ = true;
  outcome_.emplace();
}

// Only ranks that have entered matter: one that enters later finds the verdict before it writes.
bool Rendezvous::await_departures() noexcept {
  if (session_.empty() || round_ != 0) return true; // no rank has been told to write
  try {
    for (const Clock::time_point end = Clock::now() + parting_wait(); Clock::now() < end;
         std::this_thread::sleep_for(poll_interval())) {
      const store::NoteBoard::Listing listing = board_->list(round_).value();
      std::set<std::uint32_t> present(listing.entered.begin(), listing.entered.end());
      for (const std::uint32_t rank : listing.left) present.erase(rank);
      if (present.empty()) return listing.has_verdict;
      if (!given_up_on_.empty()) break; // a timed-out rank may only be paused, and write later
    }
  } catch (const std::exception&) { // NOLINT(*-empty-catch)
  }
  return false;
}

void Rendezvous::await_readers() noexcept {
  if (!call_.key_value_store || !given_up_on_.empty()) return;
  try {
    const Clock::time_point end = Clock::now() + parting_wait();
    while (!board_->others_have_left() && Clock::now() < end) {
      std::this_thread::sleep_for(poll_interval());
    }
  } catch (const std::exception&) { // NOLINT(*-empty-catch): the store has gone already
  }
}

std::string Rendezvous::receive(unsigned round) {
  std::optional<format::Note> note;
  wait([&] { return (note = board_->read({Slot::broadcast, round}, 0)).has_value(); });
  if (session_.empty()) session_ = note->session;
  check_origin(*note);
  round_ = round;
  reported_.clear();
  return std::move(note->body);
}

std::optional<std::string> Rendezvous::await_question() {
  wait([&] { return has_broadcast_ || questions_listed_ > question_count_; });
  if (questions_listed_ <= question_count_) return std::nullopt;
  return receive(++question_count_);
}

std::string Rendezvous::await_broadcast() {
  if (await_question()) refuse("rank 0 is saving, and this rank is not");
  return receive(0);
}

void Rendezvous::report(std::string body, std::vector<Fault> findings) {
  draft(std::move(body), std::move(findings));
  done_own_part_ = round_ == 0;
  board_->post({Slot::report, round_});
}

std::string Rendezvous::await_outcome() {
  wait([&] { return outcome_.has_value(); });
  return *outcome_;
}

void Rendezvous::abort(const std::exception_ptr& why) noexcept {
  if (told_) return;
  try {
    board_->discard_draft();
    draft({}, faults_in(why));
    board_->post({Slot::verdict});
    told_ = true;
  } catch (const std::exception&) {
    // Another rank posted a verdict first, or the others will see this rank leave or time out.
  }
}

} // namespace dscheckpoint::checkpoint
