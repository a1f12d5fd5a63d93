#include "checkpoint/group/job_name.hpp"

#include "base/failure.hpp"
#include "checkpoint/group/exchange.hpp"
#include "checkpoint/group/key_value_client.hpp"
#include "store/saves.hpp"

#include <algorithm>
#include <set>
#include <sstream>
#include <thread>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::string_view newcomers_prefix = "newcomers/";
constexpr const char* questions_key = "nonces";
constexpr std::string_view joining_advice = "Every rank must make the Group";

// Rank 0's side. It answers stale nonces too, since it cannot tell them from new ones.
class Answers {
public:
  Answers(CallId call, const IoOptions& options)
      : call_(std::move(call)), client_(call_, stop_on_cancellation(options)) {
    call_.key_prefix = newcomers_prefix;
  }

  // Returns whether every other rank has confirmed.
  bool give() {
    const std::string confirmed = client_.get(call_.job_id).value_or("");
    if (std::ranges::count(confirmed, ' ') + 1 >= std::ptrdiff_t{call_.size}) return true;
    std::istringstream nonces(client_.get(questions_key).value_or(""));
    for (std::string nonce; nonces >> nonce;) {
      if (answered_.insert(nonce).second) client_.set(nonce, call_.job_id);
    }
    return false;
  }

  // The other ranks are waiting for this call's outcome, so none is asking for a later group's ID.
  void clear_away() {
    client_.remove({answered_.begin(), answered_.end()});
    client_.remove({questions_key, call_.job_id});
    client_.flush();
  }

private:
  CallId call_;
  KeyValueClient client_;
  std::set<std::string> answered_;
};

} // namespace

std::string ask_for_job_id(CallId call, const IoOptions& options) {
  using std::chrono::milliseconds;
  call.key_prefix = newcomers_prefix;
  KeyValueClient client(call, stop_on_cancellation(options));
  const std::string nonce = store::new_id();
  client.append(questions_key, nonce + ' ');
  for (milliseconds waited{}; waited <= call.timeout;) {
    if (const std::optional<std::string> job_id = client.get(nonce)) {
      client.append(*job_id, text("{} ", call.rank));
      client.flush();
      return *job_id;
    }
    const milliseconds pause = std::min(milliseconds(1) + waited / 8, milliseconds(500));
    std::this_thread::sleep_for(pause);
    waited += pause;
    if (options.cancellation) options.cancellation->check();
  }
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = text("timed out after {} s: rank 0 did not come",
                                  static_cast<double>(call.timeout.count()) / 1000),
                    .advice = std::string(joining_advice)});
}

void confirm_job_id(CallId call, const IoOptions& options) {
  call.absence_advice = joining_advice;
  aio::Context context(options);
  const auto coordinator = make_coordinator(context, call, "");
  coordinator->attend([&] {
    if (call.rank == 0) {
      // The coordinator ends this wait, and names the ranks that have not come in time.
      Answers answers(call, options);
      while (!coordinator->wait_for([&] { return answers.give(); })) {}
      answers.clear_away();
    }
    exchange(*coordinator, call);
  });
}

} // namespace dscheckpoint::checkpoint
