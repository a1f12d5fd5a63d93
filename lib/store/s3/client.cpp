#include "store/s3/client.hpp"

#include "aio/per_process.hpp"
#include "base/failure.hpp"
#include "store/s3/signature.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>

namespace dscheckpoint::store::s3 {
namespace {

using std::chrono::milliseconds;

constexpr std::uint64_t most_xml_bytes = 8 << 20;
constexpr milliseconds last_chance(300); // for clearing up, on a server that seems to be gone

struct KnownBuckets {
  std::mutex mutex;
  std::map<std::string, Knowledge> all; // by the client's place
};

Knowledge& knowledge_of(const std::string& place) {
  auto& known = aio::per_process<KnownBuckets>();
  const std::lock_guard lock(known.mutex);
  return known.all[place];
}

bool is_among(std::string_view code, std::initializer_list<std::string_view> codes) {
  return std::ranges::find(codes, code) != codes.end();
}

bool is_expiry(const Reply& reply) {
  return is_among(reply.code, {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired",
                               "InvalidToken", "InvalidTokenId"});
}

// A 503 without such a code may come from a load balancer whose servers are dead.
bool is_throttling(const Reply& reply) {
  return reply.status == 429 ||
         is_among(reply.code,
                  {"SlowDown", "SlowDownRead", "SlowDownWrite", "Throttling", "ThrottlingException",
                   "ThrottledException", "RequestThrottled", "RequestThrottledException",
                   "TooManyRequestsException", "RequestLimitExceeded", "BandwidthLimitExceeded"});
}

bool is_misdirected(const Reply& reply) {
  return reply.status / 100 == 3 || is_among(reply.code, {"AuthorizationHeaderMalformed",
                                                          "IllegalLocationConstraintException"});
}

bool is_passing(const Reply& reply) {
  if (!reply.failure.empty()) return !reply.hopeless;
  if (reply.status >= 500) return reply.status != 501 && reply.status != 507;
  return reply.status == 200 || reply.status == 408 || is_throttling(reply) ||
         reply.is_checksum_mismatch() ||
         is_among(reply.code,
                  {"RequestTimeout", "RequestTimeoutException", "IncompleteBody",
                   "ConditionalRequestConflict", "OperationAborted", "PriorRequestNotComplete"});
}

// Whether the reply is one that the caller has asked to see.
bool is_answer(const Request& request, const Reply& reply) {
  if (!reply.failure.empty()) return false;
  if (reply.status / 100 == 2) return reply.code.empty();
  if (request.is_trial && (reply.status == 400 || reply.status == 501)) {
    return reply.is_checksum_mismatch() ||
           !(is_passing(reply) || is_expiry(reply) || is_misdirected(reply));
  }
  return request.answers.contains(reply.status) && reply.code != "NoSuchBucket";
}

std::chrono::seconds retry_after(const Reply& reply) {
  const std::string value = reply.header("retry-after");
  unsigned seconds = 0; // a date in that header leaves it at 0
  std::from_chars(value.data(), value.data() + value.size(), seconds);
  return std::chrono::seconds(seconds);
}

const char* remedy_for(const Reply& reply) {
  if (reply.hopeless) return "Check the endpoint. For a private certificate, set AWS_CA_BUNDLE";
  if (!reply.failure.empty()) return "Check the network and the endpoint, then try again";
  if (is_expiry(reply)) return "Renew the credentials; a credential_process does so by itself";
  if (reply.code == "NoSuchBucket") return "Check the bucket's name, or create the bucket";
  if (reply.code == "RequestTimeTooSkewed") return "Set this machine's clock";
  if (reply.code == "InvalidObjectState") return "Restore the object from its archive first";
  if (is_among(reply.code, {"InvalidAccessKeyId", "SignatureDoesNotMatch"})) {
    return "Check the credentials, and that they are for this endpoint";
  }
  if (reply.status == 401 || reply.status == 403) {
    return "Check that the credentials may list the bucket, and get, put and delete its objects";
  }
  if (is_misdirected(reply)) return "Set AWS_REGION to the bucket's region";
  if (reply.status == 507) return "Free some space on the server";
  if (is_throttling(reply)) return "Try again later, or with fewer ranks or jobs at once";
  if (is_passing(reply)) return "Try again later, or raise AWS_MAX_ATTEMPTS";
  return "Check the path and the endpoint";
}

} // namespace

bool Reply::is_checksum_mismatch() const {
  return is_among(code, {"BadDigest", "InvalidDigest", "XAmzContentChecksumMismatch"});
}

Client::Client(const bucket::Bucket& bucket)
    : bucket_(bucket), settings_(bucket.name()), credentials_(settings_),
      knowledge_(knowledge_of(place())), pacing_(bucket, place()) {}

// If `wait` throws after a silence, the clean-up that follows must not wait as long again.
template <class Wait>
void Client::note_if_given_up(Clock::time_point silent_since, const Wait& wait) {
  try {
    wait();
  } catch (...) {
    Health sound = Health::sound;
    if (Clock::now() - silent_since > last_chance)
      health_.compare_exchange_strong(sound, Health::doubtful);
    throw;
  }
}

milliseconds Client::timeout_for(Patience patience) const {
  const milliseconds usual = bucket_.settings().stall_timeout;
  if (patience.kind != Patience::Kind::clearing) return usual;
  return std::min(usual, health_ == Health::sound ? milliseconds(10'000) : last_chance);
}

Reply Client::attempt(const Request& request, const Credentials& credentials, Patience patience) {
  std::unique_lock lock(knowledge_.mutex);
  const std::string region = knowledge_.region.empty() ? settings_.region : knowledge_.region;
  lock.unlock();

  HttpRequest http{.method = request.method,
                   .url = settings_.url_of(bucket_.name(), region) + "/" +
                          percent_encode(request.key, true),
                   .headers = request.headers,
                   .body = request.body,
                   .into = request.into,
                   .most_bytes = std::max(request.most_bytes, most_xml_bytes),
                   .trust = settings_.trust,
                   .stall_timeout = timeout_for(patience)};
  char separator = '?';
  for (const auto& [name, value] : request.query) {
    http.url += text("{}{}={}", std::exchange(separator, '&'), name, percent_encode(value));
  }
  if (http.method[0] == 'P') http.headers["content-type"] = "application/octet-stream";
  sign(http, credentials, region);

  Reply reply{perform(http, [&](Clock::duration silence) {
    note_if_given_up(Clock::now() - silence, [&] { pacing_.heed(patience); });
  })};
  const bool accepted = reply.status / 100 == 2;
  // An error may hide in any 200. Only an object, which has an ETag, is no message to us.
  const bool is_object = accepted && request.result == nullptr && http.method == "GET" &&
                         !reply.header("etag").empty();
  if (!is_object) reply.xml = parse_xml(reply.body).value_or(Element{});
  if (reply.xml.name == "Error") reply.code = reply.xml.of("Code");
  if (!accepted || !reply.failure.empty() || !reply.code.empty()) return reply;
  if (request.result != nullptr && reply.xml.name != request.result) {
    reply.failure = "the reply is not the XML that S3 defines";
  } else if (reply.filled_bytes != request.into.size()) {
    reply.failure = "the server sent less than was asked for";
  }
  return reply;
}

bool Client::follow_region(const Reply& reply, const Credentials& credentials, Patience patience) {
  if (!is_misdirected(reply)) return false;
  std::string region = reply.header("x-amz-bucket-region");
  if (region.empty()) region = reply.xml.of("Region");
  if (region.empty()) { // even a refusal of this request names it
    const Request head_bucket{.operation = "HeadBucket", .method = "HEAD"};
    region = attempt(head_bucket, credentials, patience).header("x-amz-bucket-region");
  }
  if (!is_region(region)) return false;
  const std::lock_guard lock(knowledge_.mutex);
  knowledge_.region = region;
  return true;
}

Reply Client::send(const Request& request, Patience patience) {
  const bool clearing = patience.kind == Patience::Kind::clearing;
  if (clearing && health_ == Health::down) reject(request, {{.failure = "the server is gone"}});
  const unsigned most_failures = clearing ? std::min(most_attempts(), 3U) : most_attempts();
  const Clock::time_point start = Clock::now();
  std::optional<Credentials> rejected;
  bool redirected = false;
  for (unsigned attempts = 1, failures = 0;; ++attempts) {
    Credentials credentials;
    note_if_given_up(start, [&] {
      pacing_.wait_for_turn(patience, start);
      credentials = credentials_.get(std::exchange(rejected, std::nullopt), timeout_for(patience),
                                     [&] { pacing_.heed(patience); });
    });
    const Clock::time_point sent = Clock::now();
    Reply reply = attempt(request, credentials, patience);
    reply.attempts = attempts;
    if (is_answer(request, reply)) {
      health_ = Health::sound;
      pacing_.speed_up();
      return reply;
    }
    if (!redirected && follow_region(reply, credentials, patience)) {
      redirected = true;
      continue;
    }
    if (is_throttling(reply)) pacing_.slow_down(sent, retry_after(reply));
    // Throttling is limited by time and not by attempts, unless the user has limited those.
    const bool is_excused = is_throttling(reply) && !clearing && !settings_.most_attempts;
    if (is_excused && Clock::now() - start > pacing_.longest_throttling()) reject(request, reply);
    if (!is_excused) ++failures;
    if (is_expiry(reply)) rejected = credentials;
    if (!is_passing(reply) && (!rejected || failures > 2)) reject(request, reply);
    if (failures >= most_failures || (clearing && health_ != Health::sound)) {
      if (!reply.failure.empty()) health_ = clearing ? Health::down : Health::doubtful;
      reject(request, reply);
    }
    bucket_.context().record([](Statistics& statistics) { ++statistics.retries; });
    if (is_excused) continue;
    note_if_given_up(start,
                     [&] { pacing_.sleep(bucket::Bucket::pause_after(failures), patience); });
  }
}

// Only the code and the message of an error are shown. Its other elements may repeat a token.
void Client::reject(const Request& request, const Reply& reply) const {
  std::string cause = reply.failure;
  if (reply.status >= 200) {
    cause +=
        text("{}HTTP {} {}", cause.empty() ? "" : "; ", reply.status, reply.code.substr(0, 64));
    if (cause.ends_with(' ')) cause.pop_back();
    const std::string message = reply.xml.of("Message");
    if (!message.empty()) cause += ": " + message.substr(0, message.find_last_not_of('.', 300) + 1);
    const std::string id = reply.header("x-amz-request-id");
    if (!id.empty()) cause += text(" (request ID {})", id.substr(0, 128));
  }
  if (reply.attempts > 1) cause += text(", after {} attempts", reply.attempts);
  const int code = reply.code == "NoSuchBucket" ? ENOENT : reply.status == 403 ? EACCES : 0;
  const auto prefix = request.query.find("prefix");
  throw Error(
      Fault{.kind = ErrorKind::io,
            .cause = std::move(cause),
            .operation = request.operation,
            .path = bucket_.url_of(prefix == request.query.end() ? request.key : prefix->second),
            .os_code = code,
            .advice = remedy_for(reply)});
}

} // namespace dscheckpoint::store::s3
