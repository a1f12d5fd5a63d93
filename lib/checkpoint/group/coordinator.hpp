// How the ranks of a group agree during one call. One process is a group of one.
#pragma once

#include "checkpoint/group/call_id.hpp"

namespace dscheckpoint::checkpoint {

// Rank 0 broadcasts what is to be done, each other rank reports, and all ranks learn one outcome.
// Before its broadcast, rank 0 may ask a few questions, which the others answer by reports too. A
// report goes to the rank's parent in the group's tree, and stands for all the ranks below it.
// Every method that waits throws as soon as another rank has failed or its heartbeat times out.
class Coordinator {
public:
  virtual ~Coordinator() = default;

  // Joins the call and runs `work`, which uses the methods below. If `work` throws, the other ranks
  // are told. If another rank fails meanwhile, the context's operation is cancelled.
  virtual void attend(const std::function<void()>& work) = 0;
  // Tells the other ranks of a failure now, before the exception reaches attend().
  virtual void abort(const std::exception_ptr& why) noexcept = 0;
  virtual void check() = 0; // throws if another rank has failed
  // Waits for `done`, and returns false if that takes longer than the group's timeout.
  virtual bool wait_for(const std::function<bool()>& done) = 0;

  // Every rank calls it after each question and after the broadcast. It passes the reports of the
  // rank's children to `take`, in rank order.
  virtual void gather(const std::function<void(const format::Note&)>& take) = 0;

  // Rank 0 calls these four in order, the first of them up to three times. prepare_outcome() writes
  // the outcome in advance, so that a full disk cannot stop conclude().
  virtual void ask(std::string body) = 0;
  virtual void broadcast(std::string body) = 0;
  virtual void prepare_outcome(std::string body) = 0;
  virtual void conclude() = 0;
  // For rank 0, after abort(). Waits a few seconds at most for the ranks that may still be writing,
  // and returns whether they have all stopped.
  virtual bool await_departures() noexcept = 0;
  // For rank 0, after abort(). Waits a few seconds at most until the other ranks have read why,
  // since their key-value store may end with this process.
  virtual void await_readers() noexcept = 0;

  // Every other rank calls these, with a report after each question and after the broadcast.
  // await_question() returns nothing once the broadcast has come instead.
  virtual std::optional<std::string> await_question() = 0;
  virtual std::string await_broadcast() = 0;
  virtual void report(std::string body, std::vector<Fault> findings) = 0;
  virtual std::string await_outcome() = 0;
};

// Returns the board in the group's key-value store, or else the one in the call's directory.
std::unique_ptr<store::NoteBoard> make_board(aio::Context& context, const CallId& call);

// `phase` names the call in progress reports and errors.
std::unique_ptr<Coordinator> make_coordinator(aio::Context& context, const CallId& call,
                                              std::string_view phase);

// Takes the place of a call that this rank cannot make, so that the others fail at once with `why`.
void withdraw(const CallId& call, const std::exception_ptr& why, const IoOptions& options) noexcept;

} // namespace dscheckpoint::checkpoint
