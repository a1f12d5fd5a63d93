// How the ranks of a group agree during one call. One process is a group of one.
#pragma once

#include "checkpoint/distributed/call_id.hpp"

namespace dscheckpoint::checkpoint {

// Rank 0 broadcasts what is to be done, each other rank reports, and all learn one outcome. Every
// call that waits throws as soon as another rank has failed, or has given no heartbeat for too
// long.
class Coordinator {
public:
  virtual ~Coordinator() = default;

  // Runs `work`, which makes the calls below, and tells the others if it throws. Meanwhile the
  // context's operation is cancelled when another rank fails.
  virtual void attend(const std::function<void()>& work) = 0;
  virtual void
  abort(const std::exception_ptr& why) noexcept = 0; // tells them before attend() would
  virtual void check() = 0;                          // throws if another has failed
  // Waits for `done`, and returns false if that takes longer than the group's timeout.
  virtual bool wait_for(const std::function<bool()>& done) = 0;

  // Rank 0, in this order. Preparing takes the space, so that a full disk cannot stop conclude().
  virtual void broadcast(std::string body) = 0;
  virtual void gather(const std::function<void(const format::Note&)>& take) = 0; // by rank
  virtual void prepare_outcome(std::string body) = 0;
  virtual void conclude() = 0;
  // Rank 0, after abort(): whether the ranks that may be writing have stopped within a few seconds.
  virtual bool await_departures() noexcept = 0;

  // The other ranks, in this order.
  virtual std::string await_broadcast() = 0;
  virtual void report(std::string body, std::vector<Fault> findings) = 0;
  virtual std::string await_outcome() = 0;
};

// `phase` names the call in progress reports and errors.
std::unique_ptr<Coordinator> make_coordinator(aio::Context& context, const CallId& call,
                                              std::string_view phase);

// Inside attend(), in place of its other calls. It returns when every rank has come this far.
void pass_barrier(Coordinator& coordinator, const CallId& call);

// Stands in for a call that this rank cannot make, so that the others fail at once with `why`.
void withdraw(const CallId& call, const std::exception_ptr& why, const IoOptions& options) noexcept;

} // namespace dscheckpoint::checkpoint
