#include "store/s3/client.hpp"

#include "aio/per_process.hpp"
#include "base/failure.hpp"
#include "store/s3/signature.hpp"

#include <algorithm>
#include <cerrno>
#include <thread>

namespace dscheckpoint::store::s3 {
namespace {

using std::chrono::milliseconds;

constexpr std::uint64_t most_xml_bytes = 8 << 20;
constexpr milliseconds last_chance(300); // for clearing up, on a server that seems to be gone

struct Regions {
  std::mutex mutex;
  std::map<std::string, std::string> learnt; // by the client's place
};

bool is_among(std::string_view code, std::initializer_list<std::string_view> codes) {
  return std::ranges::find(codes, code) != codes.end();
}

bool is_expiry(const Reply& reply) {
  return is_among(reply.code, {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired",
                               "InvalidToken", "InvalidTokenId"});
}

bool is_passing(const Reply& reply) {
  if (!reply.failure.empty()) return !reply.hopeless;
  if (reply.status >= 500) return reply.status != 501 && reply.status != 507;
  return reply.status == 200 || reply.status == 408 || reply.status == 429 ||
         is_among(reply.code, {"RequestTimeout", "ConditionalRequestConflict", "OperationAborted",
                               "IncompleteBody", "BadDigest", "XAmzContentChecksumMismatch"});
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
  if (reply.status / 100 == 3 || reply.code == "AuthorizationHeaderMalformed") {
    return "Set AWS_REGION to the bucket's region";
  }
  if (reply.status == 507) return "Free some space on the server";
  if (is_passing(reply)) return "Try again later, or raise AWS_MAX_ATTEMPTS";
  return "Check the path and the endpoint";
}

} // namespace

void Client::heed(Patience patience, Clock::duration silence) {
  try {
    bucket_.heed(patience);
  } catch (...) {
    Health sound = Health::sound;
    if (silence > last_chance) health_.compare_exchange_strong(sound, Health::doubtful);
    throw;
  }
}

Reply Client::attempt(const Request& request, const Credentials& credentials, Patience patience) {
  auto& regions = aio::per_process<Regions>();
  std::unique_lock lock(regions.mutex);
  const auto learnt = regions.learnt.find(place());
  const std::string region = learnt == regions.learnt.end() ? settings_.region : learnt->second;
  lock.unlock();

  HttpRequest http{.method = request.method,
                   .url = settings_.url_of(bucket_.name(), region) + "/" +
                          percent_encode(request.key, true),
                   .headers = request.headers,
                   .body = request.body,
                   .into = request.into,
                   .most_bytes = std::max(request.most_bytes, most_xml_bytes),
                   .trust = settings_.trust,
                   .stall_timeout = bucket_.settings().stall_timeout};
  char separator = '?';
  for (const auto& [name, value] : request.query) {
    http.url += text("{}{}={}", std::exchange(separator, '&'), name, percent_encode(value));
  }
  if (http.method[0] == 'P') http.headers["content-type"] = "application/octet-stream";
  sign(http, credentials, region);
  if (patience.kind == Patience::Kind::clearing) {
    const milliseconds longest = health_ == Health::sound ? milliseconds(10'000) : last_chance;
    http.stall_timeout = std::min(bucket_.settings().stall_timeout, longest);
  }

  Reply reply{perform(http, [&](Clock::duration silence) { heed(patience, silence); })};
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

bool Client::follow_region(const Reply& reply) {
  const std::string region =
      reply.xml.of("Region").empty() ? reply.header("x-amz-bucket-region") : reply.xml.of("Region");
  const bool misdirected = reply.status / 100 == 3 || reply.code == "AuthorizationHeaderMalformed";
  if (!misdirected || !is_region(region)) return false;
  auto& regions = aio::per_process<Regions>();
  const std::lock_guard lock(regions.mutex);
  regions.learnt[place()] = region;
  return true;
}

Reply Client::send(const Request& request, Patience patience) {
  const bool clearing = patience.kind == Patience::Kind::clearing;
  if (clearing && health_ == Health::down) reject(request, {{.failure = "the server is gone"}});
  const unsigned most_attempts =
      clearing ? std::min(settings_.most_attempts, 3U) : settings_.most_attempts;
  const Clock::time_point start = Clock::now();
  std::optional<Credentials> rejected;
  bool redirected = false;
  for (unsigned attempts = 1;; ++attempts) {
    const Credentials credentials = credentials_.get(std::exchange(rejected, std::nullopt));
    Reply reply = attempt(request, credentials, patience);
    const bool answered = reply.status / 100 == 2 ? reply.code.empty()
                                                  : request.answers.contains(reply.status) &&
                                                        reply.code != "NoSuchBucket";
    if (answered && reply.failure.empty()) {
      health_ = Health::sound;
      return reply;
    }
    if (!redirected && follow_region(reply)) {
      redirected = true;
      continue;
    }
    if (is_expiry(reply)) rejected = credentials;
    if (!is_passing(reply) && (!rejected || attempts > 2)) reject(request, reply, attempts);
    if (attempts >= most_attempts || (clearing && health_ != Health::sound)) {
      if (!reply.failure.empty()) health_ = clearing ? Health::down : Health::doubtful;
      reject(request, reply, attempts);
    }
    bucket_.context().record([](Statistics& statistics) { ++statistics.retries; });
    for (const auto end = Clock::now() + bucket::Bucket::pause_after(attempts);
         Clock::now() < end;) {
      std::this_thread::sleep_until(std::min(end, Clock::now() + aio::report_interval));
      heed(patience, Clock::now() - start);
    }
  }
}

// Only the code and the message of an error are shown. Its other elements may repeat a token.
void Client::reject(const Request& request, const Reply& reply, unsigned attempts) const {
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
  if (attempts > 1) cause += text(", after {} attempts", attempts);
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
