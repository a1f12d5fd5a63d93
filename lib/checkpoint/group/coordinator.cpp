#include "checkpoint/group/coordinator.hpp"

#include "base/failure.hpp"
#include "checkpoint/group/key_value_board.hpp"
#include "checkpoint/group/rendezvous.hpp"
#include "store/registry.hpp"

namespace dscheckpoint::checkpoint {
namespace {

class OneProcess final : public Coordinator {
public:
  void attend(const std::function<void()>& work) override { work(); }
  void abort(const std::exception_ptr& /*why*/) noexcept override {}
  void check() override {}
  bool wait_for(const std::function<bool()>& done) override { return done(); }

  void ask(std::string /*body*/) override {}
  void broadcast(std::string /*body*/) override {}
  void gather(const std::function<void(const format::Note&)>& /*take*/) override {}
  void prepare_outcome(std::string /*body*/) override {}
  void conclude() override {}
  bool await_departures() noexcept override { return true; }
  void await_readers() noexcept override {}

  std::optional<std::string> await_question() override { refuse_following(); }
  std::string await_broadcast() override { refuse_following(); }
  void report(std::string /*body*/, std::vector<Fault> /*findings*/) override {
    refuse_following();
  }
  std::string await_outcome() override { refuse_following(); }

private:
  [[noreturn]] static void refuse_following() { refuse("a group of one has only rank 0"); }
};

} // namespace

std::unique_ptr<store::NoteBoard> make_board(aio::Context& context, const CallId& call) {
  return call.key_value_store ? make_key_value_board(context, call)
                              : store::commits(context, call.directory)->make_board(call);
}

std::unique_ptr<Coordinator> make_coordinator(aio::Context& context, const CallId& call,
                                              std::string_view phase) {
  if (call.is_alone()) return std::make_unique<OneProcess>();
  return std::make_unique<Rendezvous>(context, call, phase, make_board(context, call));
}

void withdraw(const CallId& call, const std::exception_ptr& why,
              const IoOptions& options) noexcept {
  try {
    aio::Context context(options);
    make_coordinator(context, call, "withdraw")->attend([&] { std::rethrow_exception(why); });
  } catch (...) {
    // The caller already has `why`. If the other ranks could not be told, they will time out.
  }
}

} // namespace dscheckpoint::checkpoint
