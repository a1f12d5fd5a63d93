// The Bucket driver for gs:// and az://. It calls obstore through dscheckpoint/_obstore.py.
#include "python/native/binding.hpp"

#include "aio/threads.hpp"
#include "base/failure.hpp"
#include "store/bucket/bucket_store.hpp"
#include "store/bucket/pacing.hpp"
#include "store/bucket/upload_check.hpp"

#include <nanobind/stl/tuple.h>

#include <cerrno>
#include <condition_variable>
#include <cstring>
#include <future>

namespace dscheckpoint::python {
namespace {

using store::bucket::Clock;
using store::bucket::Patience;

// What _obstore.request() has returned.
template <class Value> struct Answer {
  std::string outcome;
  std::string words; // of a failure
  Value value = {};

  [[nodiscard]] bool is(std::string_view name) const { return outcome == name; }
};

// How obstore itself repeats a request after a 408, a 429, a 5xx or a broken connection.
struct Retries {
  unsigned count = 0;
  Clock::duration first_pause = std::chrono::milliseconds(50);
  Clock::duration longest_pause = first_pause;
  Clock::duration time_limit = std::chrono::hours(24);
};

double in_seconds(Clock::duration length) { return std::chrono::duration<double>(length).count(); }

// Calls _obstore.request() with a method's name and its arguments, and returns the whole answer.
struct Requester {
  std::string scheme;
  std::string name;
  Retries retries;

  template <class... Arguments>
  nb::object operator()(const char* method, const Arguments&... arguments) const {
    const nb::object request = nb::module_::import_("dscheckpoint._obstore").attr("request");
    const nb::tuple limits =
        nb::make_tuple(retries.count, in_seconds(retries.first_pause),
                       in_seconds(retries.longest_pause), in_seconds(retries.time_limit));
    return call_python(request, scheme, name, limits, method, arguments...);
  }
};

std::string string_of(nb::handle bytes) {
  const auto held = nb::cast<nb::bytes>(bytes);
  return {held.c_str(), held.size()};
}

// obstore's calls cannot be interrupted, so each runs on a detached thread that its caller may stop
// waiting for. `call` and `convert` run with the GIL, and must own all that they use.
template <class Call, class Convert> auto start_request(Requester ask, Call call, Convert convert) {
  using Result = Answer<decltype(convert(nb::handle()))>;
  std::packaged_task<Result()> task([ask = std::move(ask), call = std::move(call), convert] {
    const HeldGil held;
    try {
      const nb::object answer = call(ask);
      Result result{nb::cast<std::string>(answer[0])};
      if (result.is("ok")) result.value = convert(answer[1]);
      if (!result.is("ok")) result.words = nb::cast<std::string>(answer[1]);
      return result;
    } catch (const std::exception& error) {
      return Result{"hopeless", error.what()};
    }
  });
  std::future<Result> answer = task.get_future();
  aio::start_thread(std::move(task)).detach();
  return answer;
}

bool no_value(nb::handle /*none*/) { return true; }

class ObstoreBucket final : public store::bucket::Bucket {
public:
  ObstoreBucket(aio::Context& context, const std::string& scheme, const std::string& name)
      : Bucket(context, scheme, name), scheme_(scheme), pacing_(*this, url_of("")) {}

  std::optional<store::bucket::Head> head(const std::string& key, std::uint64_t most_bytes,
                                          Patience patience) override {
    auto answer = ask(
        patience, [=](const Requester& request) { return request("head", key, most_bytes); },
        [](nb::handle found) {
          return store::bucket::Head{
              nb::cast<std::uint64_t>(found[0]), nb::cast<std::string>(found[1]),
              std::chrono::seconds(nb::cast<std::int64_t>(found[2])), string_of(found[3])};
        });
    count_transfer(0, answer.value.start.size());
    if (answer.is("missing")) return std::nullopt;
    check(answer, "GetObject", key);
    return std::move(answer.value);
  }

  bool read(const std::string& key, const std::string& etag, std::uint64_t offset,
            std::span<std::byte> out, Patience patience) override {
    const std::uint64_t end = offset + out.size();
    auto answer = ask(
        patience, [=](const Requester& request) { return request("read", key, etag, offset, end); },
        string_of);
    count_transfer(0, answer.value.size());
    if (answer.is("missing") || answer.is("unmet")) return false;
    if (answer.is("ok") && answer.value.size() != out.size()) {
      answer = {"unknown", "the server sent another number of bytes than was asked for"};
    }
    check(answer, "GetObject", key);
    std::memcpy(out.data(), answer.value.data(), out.size());
    return true;
  }

  std::vector<store::bucket::Entry> list(const std::string& prefix, store::bucket::Listing listing,
                                         Patience patience) override {
    using store::bucket::Listing;
    using Rows = std::vector<std::tuple<std::string, bool, std::uint64_t, std::int64_t>>;
    const auto answer = ask(
        patience,
        [=](const Requester& request) {
          return request("list", prefix, listing != Listing::shallow, listing != Listing::any);
        },
        [](nb::handle rows) { return nb::cast<Rows>(rows); });
    count_transfer(0, 0);
    check(answer, "ListObjects", prefix);
    std::vector<store::bucket::Entry> entries;
    for (const auto& [name, is_folder, size_bytes, age] : answer.value) {
      entries.push_back({name, is_folder, size_bytes, std::chrono::seconds(age)});
    }
    return entries;
  }

  std::optional<std::string> put(const std::string& key, std::span<const std::byte> bytes,
                                 const store::bucket::Condition& condition,
                                 Patience patience) override {
    const auto content = std::make_shared<std::vector<std::byte>>(bytes.begin(), bytes.end());
    using store::bucket::StoredPut;
    const auto put_once =
        [&](const store::bucket::Condition& required) -> std::optional<StoredPut> {
      const auto answer = ask(
          patience,
          [=](const Requester& request) {
            return request("put", key, nb::bytes(content->data(), content->size()), required);
          },
          [](nb::handle etags) { return nb::cast<std::tuple<std::string, std::string>>(etags); });
      count_transfer(bytes.size(), 0);
      if (required && (answer.is("unmet") || answer.is("missing"))) return std::nullopt;
      check(answer, "PutObject", key);
      const auto& [etag, servers_etag] = answer.value;
      return StoredPut{etag, store::bucket::is_md5_of(servers_etag, bytes)};
    };
    return put_until_intact(*this, key, bytes, condition, patience,
                            most_attempts_.value_or(usual_attempts), put_once);
  }

  std::shared_ptr<store::ObjectWriter> upload(const std::string& key, const std::string& note_key,
                                              store::WriteHints hints, Patience patience) override;

  void remove(const std::string& key, Patience patience) override {
    const auto answer = ask(
        patience, [=](const Requester& request) { return request("remove", key); }, no_value);
    count_transfer(0, 0);
    if (!answer.is("missing")) check(answer, "DeleteObject", key);
  }

  [[nodiscard]] store::ServerHabits habits() const override {
    return {.uploads = text("obstore sends no checksum; {}", store::bucket::compared_uploads)};
  }

  [[nodiscard]] store::bucket::Pacing& pacing() { return pacing_; }

  // Only obstore can repeat one part of an upload, so it must outlast the throttling itself.
  [[nodiscard]] Requester requester_for_parts() const {
    return {scheme_,
            name(),
            {.count = most_attempts_.value_or(1'000'000) - 1,
             .longest_pause = 5 * pacing_.longest_gap(),
             .time_limit = pacing_.longest_throttling()}};
  }

  template <class Value>
  void check(const Answer<Value>& answer, const char* operation, const std::string& key) const {
    if (answer.is("ok")) return;
    const char* advice =
        "Check the bucket's name, the network, and the GOOGLE_ or AZURE_ variables";
    if (answer.is("denied")) {
      advice =
          "Check that the credentials may list the bucket, and get, put and delete its objects";
    } else if (answer.is("forked")) {
      advice =
          "Start the process with multiprocessing's spawn method, or fork before the first use "
          "of such a URL";
    }
    throw Error(Fault{.kind = ErrorKind::io,
                      .cause = answer.words,
                      .operation = operation,
                      .path = url_of(key),
                      .os_code = answer.is("denied") ? EACCES : 0,
                      .advice = advice});
  }

private:
  static constexpr unsigned usual_attempts = 10;
  static constexpr unsigned quick_attempts = 6; // their pauses add up to about 3 s

  static std::optional<unsigned> attempts_by_setting() {
    const char* name = "AWS_MAX_ATTEMPTS";
    const double attempts = store::bucket::positive_setting(name, store::bucket::variable(name), 0);
    if (attempts == 0) return std::nullopt;
    return std::max(1U, static_cast<unsigned>(attempts));
  }

  // obstore's errors carry no status: throttling, a dead server and a bad request are all
  // "unknown". So each such failure slows the process down, and counts as throttling if the bucket
  // has ever answered. After the quick attempts, obstore gets retries of its own, with a known
  // pause. If it fails before one pause has passed, it has judged the failure to be permanent.
  template <class Call, class Convert>
  Answer<std::invoke_result_t<Convert, nb::handle>> ask(Patience patience, const Call& call,
                                                        Convert convert) {
    const bool is_clearing = patience.kind == Patience::Kind::clearing;
    const unsigned limit = std::min(most_attempts_.value_or(usual_attempts), is_clearing ? 3 : ~0U);
    const Clock::time_point start = Clock::now();
    Retries retries;
    for (unsigned attempts = 1;; ++attempts) {
      pacing_.wait_for_turn(patience, start);
      const Clock::time_point sent = Clock::now();
      auto pending = start_request({scheme_, name(), retries}, call, convert);
      while (pending.wait_for(aio::report_interval) != std::future_status::ready) {
        attempts == 1 ? pacing_.heed(patience) : pacing_.heed_while_throttled(patience, start);
        if (is_clearing && Clock::now() - start > std::chrono::seconds(10)) {
          return {"unknown", "the server does not answer"};
        }
      }
      auto answer = pending.get();
      if (answer.is("ok") || answer.is("missing") || answer.is("unmet")) pacing_.speed_up();
      const bool is_permanent = retries.count > 0 && Clock::now() - sent < retries.first_pause;
      if (!answer.is("unknown") || is_permanent) return answer;
      pacing_.slow_down(sent);
      const bool is_excused = pacing_.has_ever_succeeded() && !is_clearing && !most_attempts_;
      if (is_excused ? Clock::now() - start > pacing_.longest_throttling() : attempts >= limit) {
        return answer;
      }
      context().record([](Statistics& statistics) { ++statistics.retries; });
      if (attempts < quick_attempts || most_attempts_) {
        pacing_.sleep(pause_after(attempts), patience);
      } else {
        retries = {.count = 2, .first_pause = pacing_.longest_gap()};
      }
    }
  }

  std::string scheme_;
  std::optional<unsigned> most_attempts_ = attempts_by_setting();
  store::bucket::Pacing pacing_;
};

// Hands one part at a time from an upload's writer to obstore's thread.
class PartPipe {
public:
  // Returns false if the last part has not been taken within a short while. An empty part ends the
  // object.
  bool offer(std::string& part) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, aio::report_interval, [&] { return !part_; })) return false;
    part_ = std::exchange(part, {});
    changed_.notify_all();
    return true;
  }

  std::string take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return part_ || is_aborted_; });
    if (is_aborted_ || !part_) throw std::runtime_error("the upload was aborted");
    std::string part = std::move(*part_);
    part_.reset();
    changed_.notify_all();
    return part;
  }

  void abort() {
    const std::lock_guard lock(mutex_);
    is_aborted_ = true;
    changed_.notify_all();
  }

private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::string> part_;
  bool is_aborted_ = false;
};

class ObstoreUpload final : public store::ObjectWriter {
public:
  ObstoreUpload(ObstoreBucket& bucket, std::string key, std::uint64_t most_bytes, Patience patience)
      : bucket_(bucket), key_(std::move(key)), patience_(patience),
        part_bytes_(store::bucket::part_bytes_for(most_bytes)) {}
  ObstoreUpload(const ObstoreUpload&) = delete;
  ObstoreUpload& operator=(const ObstoreUpload&) = delete;

  ~ObstoreUpload() override {
    pipe_->abort();
    if (ending_.valid()) ending_.wait_for(std::chrono::seconds(5)); // for obstore to abort it
  }

  std::uint64_t append(std::span<const std::byte> bytes, const OnPlaced& on_placed) override {
    const std::lock_guard lock(mutex_);
    const std::uint64_t offset = std::exchange(end_, end_ + bytes.size());
    on_placed(offset);
    bucket_.context().pace(bytes.size());
    part_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    if (part_.size() >= part_bytes_) send_part();
    return offset;
  }

  void finish() override {
    if (!ending_.valid()) {
      bucket_.put(key_, bytes_of(part_), std::nullopt, patience_);
      return;
    }
    if (!part_.empty()) send_part();
    hand_over();
    while (!has_ended(aio::report_interval)) bucket_.pacing().heed(patience_);
    read_back(bucket_, key_, sent_, patience_);
  }

private:
  // Throws the upload's failure, at every call.
  bool has_ended(Clock::duration longest) {
    if (ending_.wait_for(longest) != std::future_status::ready) return false;
    bucket_.check(ending_.get(), "UploadPart", key_);
    return true;
  }

  // If this throws, the bytes stay in `part_`, so the object can have no gap.
  void send_part() {
    bucket_.pacing().wait_for_turn(patience_, Clock::now());
    if (!ending_.valid()) start();
    const store::bucket::UncheckedRange range(end_ - part_.size(), bytes_of(part_));
    hand_over();
    sent_.push_back(range);
    bucket_.count_transfer(range.size_bytes, 0);
  }

  void hand_over() {
    do {
      has_ended({});
      bucket_.pacing().heed(patience_);
    } while (!pipe_->offer(part_));
  }

  void start() {
    const auto call = [pipe = pipe_, key = key_,
                       part_bytes = part_bytes_](const Requester& request) {
      const auto next_part = [pipe] {
        const std::string part = without_gil([&] { return pipe->take(); });
        return nb::bytes(part.data(), part.size());
      };
      return request("upload", key, nb::cpp_function(next_part), part_bytes);
    };
    ending_ = start_request(bucket_.requester_for_parts(), call, no_value).share();
  }

  ObstoreBucket& bucket_;
  std::string key_;
  Patience patience_;
  std::uint64_t part_bytes_;
  std::shared_ptr<PartPipe> pipe_ = std::make_shared<PartPipe>();

  std::mutex mutex_; // for the rest, during appends
  std::string part_;
  std::uint64_t end_ = 0;
  std::vector<store::bucket::UncheckedRange> sent_; // obstore shows no part's ETag
  std::shared_future<Answer<bool>> ending_;         // valid once the object has more than one part
};

std::shared_ptr<store::ObjectWriter> ObstoreBucket::upload(const std::string& key,
                                                           const std::string& /*note_key*/,
                                                           store::WriteHints hints,
                                                           Patience patience) {
  return std::make_shared<ObstoreUpload>(*this, key, hints.most_bytes, patience);
}

std::unique_ptr<store::bucket::Bucket>
open_obstore(aio::Context& context, const std::string& scheme, const std::string& name) {
  return std::make_unique<ObstoreBucket>(context, scheme, name);
}

} // namespace

void bind_obstore(nb::module_& module) {
  module.def("serve_through_obstore", [] {
    for (const char* scheme : {"gs", "az"})
      store::serve(scheme, store::bucket::driver_of(open_obstore));
  });
}

} // namespace dscheckpoint::python
