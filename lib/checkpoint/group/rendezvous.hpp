// The Coordinator for ranks that share a note board. docs/distributed.md explains each step.
// With a key-value store, each rank checks that it sees rank 0's marker before it writes. After a
// failure, rank 0 waits up to five seconds for the other ranks to stop, and clears the folder.
#pragma once

#include "checkpoint/group/coordinator.hpp"
#include "checkpoint/group/liveness.hpp"

#include <set>

namespace dscheckpoint::checkpoint {

inline constexpr std::string_view caching_advice =
    "A mount with directory caching hides the other ranks' files: turn that off (sshfs -o "
    "dir_cache=no; rclone --dir-cache-time 0)";

class Rendezvous final : public Coordinator {
public:
  Rendezvous(aio::Context& context, CallId call, std::string_view phase,
             std::unique_ptr<store::NoteBoard> board);

  void attend(const std::function<void()>& work) override;
  void abort(const std::exception_ptr& why) noexcept override;
  void check() override;
  bool wait_for(const std::function<bool()>& done) override { return wait(done, call_.timeout); }

  void ask(std::string body) override { announce(++question_count_, std::move(body)); }
  void broadcast(std::string body) override { announce(0, std::move(body)); }
  void gather(const std::function<void(const format::Note&)>& take) override;
  void prepare_outcome(std::string body) override { draft(std::move(body), {}); }
  void conclude() override;
  bool await_departures() noexcept override;
  void await_readers() noexcept override;

  std::optional<std::string> await_question() override;
  std::string await_broadcast() override;
  void report(std::string body, std::vector<Fault> findings) override;
  std::string await_outcome() override;

private:
  using Slot = store::NoteBoard::Slot;

  void enter();
  void leave() noexcept;
  bool wait(const std::function<bool()>& done, std::optional<Clock::duration> longest = {});
  void draft(std::string body, std::vector<Fault> faults);
  void announce(unsigned round, std::string body);
  std::string receive(unsigned round);
  void check_origin(const format::Note& note) const;
  void read_verdict();
  std::optional<format::Note> read_farewell();
  [[noreturn]] void fail_for(format::Note note);
  void note_others(const store::NoteBoard::Listing& listing);
  void check_heartbeats();
  [[noreturn]] void fail_here(ErrorKind kind, std::string cause, std::string advice) const;
  [[nodiscard]] Clock::duration group_interval() const;
  [[nodiscard]] Clock::duration poll_interval() const;
  [[nodiscard]] Clock::duration parting_wait() const;

  aio::Context& context_;
  CallId call_;
  Progress progress_; // reported repeatedly while this rank waits
  std::unique_ptr<store::NoteBoard> board_;
  CancellationToken others_failure_;
  Liveness liveness_;
  Clock::time_point next_check_;
  Clock::time_point last_farewell_check_ = Clock::now();

  std::string session_;
  bool entered_ = false;
  bool has_broadcast_ = false;
  bool done_own_part_ = false;
  unsigned question_count_ = 0; // that this rank has asked or received
  unsigned questions_listed_ = 0;
  unsigned round_ = 0; // to which the next report belongs
  std::vector<std::uint32_t> children_ = call_.children();
  std::set<std::uint32_t> reported_; // the children that have reported in that round
  std::optional<std::string> outcome_;
  std::exception_ptr failure_; // another rank's failure, once it is known
  bool told_ = false;          // some rank has posted the verdict
  std::vector<std::uint32_t> given_up_on_;
  std::optional<std::uint32_t> departed_; // a rank that has said farewell
};

} // namespace dscheckpoint::checkpoint
