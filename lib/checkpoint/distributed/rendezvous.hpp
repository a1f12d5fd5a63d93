// One round of talk between the ranks of a group, through a folder. Rank 0 calls, the others
// report, and all learn one verdict. docs/distributed.md gives the reasons for each step.
#pragma once

#include "aio/paths.hpp"
#include "checkpoint/distributed/call_id.hpp"
#include "format/notes.hpp"
#include "store/file/heartbeat.hpp"
#include "store/file/rendezvous_folder.hpp"

namespace dscheckpoint::checkpoint {

inline constexpr std::string_view caching_advice =
    "A mount with directory caching hides the other ranks' files: turn that off (sshfs -o "
    "dir_cache=no; rclone --dir-cache-time 0)";

// Every call that waits throws as soon as another rank has failed, or has been silent too long.
class Rendezvous {
public:
  Rendezvous(CallId turn, const IoOptions& options, std::string_view phase);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;

  // Enters, runs `work`, tells the others if it throws, and leaves. The last to leave tidies up.
  void attend(const std::function<void()>& work);
  void give_up(const std::exception_ptr& why) noexcept; // to tell them before attend() would

  [[nodiscard]] const CallId& turn() const { return call_; }
  // Work that reports its progress to this context stops when another rank has failed.
  [[nodiscard]] aio::Context& context() { return context_; }
  void look(); // throws if one has
  // Waits for `done`, and returns false if that takes longer than `longest`.
  bool wait_for(const std::function<bool()>& done, std::optional<Clock::duration> longest = {});

  // Rank 0, in this order. Preparing takes the space, so that a full disk cannot stop the verdict.
  void call(std::string body);
  void gather(const std::function<void(const format::Note&)>& take); // in the order of the ranks
  void prepare_outcome(std::string body);
  void conclude();

  // The other ranks, in this order.
  std::string await_call();
  void report(std::string body, std::vector<Fault> findings = {});
  std::string await_outcome();

private:
  void enter();
  void leave() noexcept;
  bool sign_out();
  [[nodiscard]] bool others_have_left() const;
  void tidy_up();

  void write_draft(std::string body, std::vector<Fault> faults);
  void publish(const aio::Path& to);
  std::optional<format::Note> read_note(const aio::Path& path);
  void check_origin(const format::Note& note) const;
  void read_verdict();
  void look_at_others(const std::vector<std::string>& names);
  void check_heartbeats();
  [[noreturn]] void fail_here(ErrorKind kind, std::string cause, std::string advice) const;
  [[nodiscard]] Clock::duration poll_interval() const;

  CallId call_;
  std::function<void(const Progress&)> on_progress_; // the caller's
  Progress progress_;
  aio::Context context_;
  RendezvousFolder folder_;
  std::optional<aio::NewDirectories> new_directories_;
  bool directory_is_new_ = false;
  std::optional<Heartbeat> heartbeat_; // from entering to leaving
  Watch watch_;
  Clock::time_point next_look_;

  std::string session_;
  bool called_ = false;
  bool done_own_part_ = false;
  std::vector<bool> reported_; // by rank; only rank 0 keeps it
  std::optional<std::string> outcome_;
  std::exception_ptr failure_; // another rank's
  bool told_ = false;          // a verdict is there
  std::vector<std::uint32_t> given_up_on_;
};

// Attends only to fail, with `why`.
void withdraw(const CallId& turn, const std::exception_ptr& why, const IoOptions& options) noexcept;

} // namespace dscheckpoint::checkpoint
