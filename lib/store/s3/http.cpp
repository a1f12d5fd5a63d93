#include "store/s3/http.hpp"

#include "aio/context.hpp"
#include "aio/per_process.hpp"
#include "base/failure.hpp"
#include "store/s3/encodings.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <cstring>

namespace dscheckpoint::store::s3 {
namespace {

// CURLOPT_QUICK_EXIT, which headers before 7.87 lack.
constexpr auto quick_exit_option = static_cast<CURLoption>(CURLOPTTYPE_LONG + 322);
constexpr long buffer_bytes = 256 << 10;
constexpr std::size_t most_idle_connections = 128;

[[noreturn]] void lack_curl(std::string cause) {
  throw Error(Fault{.cause = std::move(cause), .advice = "Install libcurl 7.81 or later"});
}

struct CurlStart {
  std::mutex mutex; // before 7.84, two threads must not start libcurl at once
};

// libcurl brings some thirty libraries, so only a process that uses a bucket loads it.
struct Curl {
  static void* find(const char* name) {
    std::string problem;
    void* found = aio::find_in_library(DSCHECKPOINT_CURL_NAME, name, problem);
    if (found == nullptr) lack_curl(text("a bucket needs libcurl: {}", problem));
    return found;
  }

  // NOLINTNEXTLINE(*-macro-parentheses)
#define CURL_CALL(name)                                                                            \
  decltype(&curl_##name) name = reinterpret_cast<decltype(&curl_##name)>(find("curl_" #name))
  CURL_CALL(global_init);
  CURL_CALL(easy_init);
  CURL_CALL(easy_reset);
  CURL_CALL(easy_setopt);
  CURL_CALL(easy_getinfo);
  CURL_CALL(easy_strerror);
  CURL_CALL(easy_cleanup);
  CURL_CALL(multi_init);
  CURL_CALL(multi_add_handle);
  CURL_CALL(multi_perform);
  CURL_CALL(multi_poll);
  CURL_CALL(multi_info_read);
  CURL_CALL(multi_remove_handle);
  CURL_CALL(multi_strerror);
  CURL_CALL(multi_cleanup);
  CURL_CALL(slist_append);
  CURL_CALL(slist_free_all);
  CURL_CALL(easy_escape);
  CURL_CALL(easy_unescape);
  CURL_CALL(free);
  CURL_CALL(getdate);
#undef CURL_CALL

  Curl() {
    const std::lock_guard lock(aio::per_process<CurlStart>().mutex);
    if (global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) lack_curl("libcurl cannot start");
  }
};

const Curl& curl() { return aio::per_process<Curl>(); }

void check_multi(CURLMcode code) {
  if (code != CURLM_OK) fail(ErrorKind::io, text("libcurl: {}", curl().multi_strerror(code)));
}

// curl_easy_perform() could be left only once a second, so each handle has a multi handle.
class Connection {
public:
  Connection() {
    if (!multi_ || !easy_) throw std::bad_alloc();
  }

  HttpReply exchange(const HttpRequest& request,
                     const std::function<void(Clock::duration)>& watch) {
    request_ = &request;
    reply_ = {};
    configure(request);
    check_multi(curl().multi_add_handle(multi_.get(), easy_.get()));
    const auto remove = [&](CURL* easy) { curl().multi_remove_handle(multi_.get(), easy); };
    const std::unique_ptr<CURL, decltype(remove)> added(easy_.get(), remove);
    const CURLcode code = run(watch);
    reply_.status = info<long>(CURLINFO_RESPONSE_CODE);
    if (code != CURLE_OK && reply_.failure.empty()) {
      reply_.failure = message_[0] != '\0' ? message_.data() : curl().easy_strerror(code);
      reply_.hopeless = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_URL_MALFORMAT ||
                        code == CURLE_SSL_CACERT_BADFILE || code == CURLE_UNSUPPORTED_PROTOCOL;
    }
    return std::move(reply_);
  }

private:
  template <class Value> void set(CURLoption option, Value value) {
    const CURLcode code = curl().easy_setopt(easy_.get(), option, value);
    if (code != CURLE_OK) fail(ErrorKind::io, text("libcurl: {}", curl().easy_strerror(code)));
  }

  // For an option that some versions of libcurl, or some of its TLS libraries, do not have.
  template <class Value> void set_if_known(CURLoption option, Value value) {
    static_cast<void>(curl().easy_setopt(easy_.get(), option, value));
  }

  // Replaces both of libcurl's built-in paths, which are those of the machine that built it.
  void trust_only(const Trust& trust) {
    const auto or_null = [](const std::string& path) {
      return path.empty() ? nullptr : path.c_str();
    };
    set(CURLOPT_CAINFO, or_null(trust.file));
    set_if_known(CURLOPT_CAPATH, or_null(trust.folder));
    set_if_known(CURLOPT_PROXY_CAINFO, or_null(trust.file));
    set_if_known(CURLOPT_PROXY_CAPATH, or_null(trust.folder));
  }

  template <class Value> Value info(CURLINFO which) {
    Value value = 0;
    return curl().easy_getinfo(easy_.get(), which, &value) == CURLE_OK ? value : 0;
  }

  void configure(const HttpRequest& request) {
    curl().easy_reset(easy_.get());
    headers_.reset();
    for (const auto& [name, value] : request.headers) {
      const std::string header = text("{}: {}", name, value);
      curl_slist* longer = curl().slist_append(headers_.get(), header.c_str());
      if (longer == nullptr) throw std::bad_alloc();
      if (!headers_) headers_.reset(longer);
    }
    message_[0] = '\0';
    set(CURLOPT_ERRORBUFFER, message_.data());
    set(CURLOPT_NOSIGNAL, 1L);
    set_if_known(quick_exit_option, 1L); // so that leaving does not wait for a name to resolve
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    set(CURLOPT_USERAGENT, text("dscheckpoint/{}", version()).c_str());
    set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
    set(CURLOPT_NOBODY, request.method == "HEAD" ? 1L : 0L);
    set(CURLOPT_HTTPHEADER, headers_.get());
    // Windows's TLS would refuse a private CA that publishes no revocation list.
    set_if_known(CURLOPT_SSL_OPTIONS, static_cast<long>(CURLSSLOPT_REVOKE_BEST_EFFORT));
    if (!request.trust.file.empty() || !request.trust.folder.empty()) trust_only(request.trust);
    if (request.method == "PUT" || request.method == "POST") {
      const auto* body = reinterpret_cast<const char*>(request.body.data());
      set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
      set(CURLOPT_POSTFIELDS, request.body.empty() ? "" : body);
    }
    set(CURLOPT_BUFFERSIZE, buffer_bytes);
    set(CURLOPT_UPLOAD_BUFFERSIZE, buffer_bytes);
    set(CURLOPT_HEADERFUNCTION, &receive<&Connection::take_header>);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, &receive<&Connection::take_body>);
    set(CURLOPT_WRITEDATA, this);
  }

  CURLcode run(const std::function<void(Clock::duration)>& watch) {
    Clock::time_point moved = Clock::now();
    Clock::time_point watched = moved;
    curl_off_t moved_bytes = 0;
    for (int count = 0;;) {
      check_multi(curl().multi_perform(multi_.get(), &count));
      if (const CURLMsg* ended = curl().multi_info_read(multi_.get(), &count)) {
        return ended->data.result;
      }
      const Clock::time_point now = Clock::now();
      const curl_off_t bytes = info<curl_off_t>(CURLINFO_SIZE_DOWNLOAD_T) +
                               info<curl_off_t>(CURLINFO_SIZE_UPLOAD_T) +
                               info<long>(CURLINFO_HEADER_SIZE);
      if (std::exchange(moved_bytes, bytes) != bytes) moved = now;
      if (now - moved > request_->stall_timeout) {
        reply_.failure = text("the server has been silent for {:g} s",
                              std::chrono::duration<double>(request_->stall_timeout).count());
        return CURLE_OPERATION_TIMEDOUT;
      }
      if (now - watched >= aio::report_interval) {
        watched = now;
        watch(now - moved);
      }
      const int wait_ms = static_cast<int>(aio::report_interval.count());
      check_multi(curl().multi_poll(multi_.get(), nullptr, 0, wait_ms, nullptr));
    }
  }

  template <bool (Connection::*take)(std::string_view)>
  static std::size_t receive(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    try {
      return (static_cast<Connection*>(self)->*take)({data, size}) ? size : 0;
    } catch (const std::bad_alloc&) {
      return 0;
    }
  }

  bool take_header(std::string_view line) {
    const std::size_t colon = line.find(':');
    if (colon == line.npos) return true;
    reply_.headers[lower_case(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
    return true;
  }

  bool take_body(std::string_view bytes) {
    const std::span into = request_->into;
    if (!into.empty() && info<long>(CURLINFO_RESPONSE_CODE) / 100 == 2) {
      if (bytes.size() > into.size() - reply_.filled_bytes) return refuse_excess();
      std::memcpy(into.data() + reply_.filled_bytes, bytes.data(), bytes.size());
      reply_.filled_bytes += bytes.size();
      return true;
    }
    if (reply_.body.size() + bytes.size() > request_->most_bytes) return refuse_excess();
    reply_.body += bytes;
    return true;
  }

  bool refuse_excess() {
    reply_.failure = "the server sends more than was asked for";
    reply_.hopeless = true;
    return false;
  }

  template <class Handle, class Free> using Owner = std::unique_ptr<Handle, Free>;
  Owner<CURLM, decltype(Curl::multi_cleanup)> multi_{curl().multi_init(), curl().multi_cleanup};
  Owner<curl_slist, decltype(Curl::slist_free_all)> headers_{nullptr, curl().slist_free_all};
  std::array<char, CURL_ERROR_SIZE> message_{};
  Owner<CURL, decltype(Curl::easy_cleanup)> easy_{curl().easy_init(), curl().easy_cleanup};
  const HttpRequest* request_ = nullptr;
  HttpReply reply_;
};

struct IdleConnections {
  std::mutex mutex;
  std::vector<std::unique_ptr<Connection>> all;
};

std::string take_text(char* made, std::size_t size) {
  const std::unique_ptr<char, decltype(Curl::free)> owner(made, curl().free);
  if (!owner) throw std::bad_alloc();
  return size == SIZE_MAX ? std::string(made) : std::string(made, size);
}

} // namespace

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpReply perform(const HttpRequest& request, const std::function<void(Clock::duration)>& watch) {
  auto& idle = aio::per_process<IdleConnections>();
  std::unique_ptr<Connection> connection;
  std::unique_lock lock(idle.mutex);
  if (!idle.all.empty()) {
    connection = std::move(idle.all.back());
    idle.all.pop_back();
  }
  lock.unlock();
  if (!connection) connection = std::make_unique<Connection>();
  HttpReply reply = connection->exchange(request, watch);
  lock.lock();
  if (idle.all.size() < most_idle_connections) idle.all.push_back(std::move(connection));
  return reply;
}

std::string percent_encode(std::string_view bytes, bool keep_slashes) {
  std::string out;
  while (true) {
    const std::string part(bytes.substr(0, keep_slashes ? bytes.find('/') : bytes.npos));
    out += take_text(curl().easy_escape(nullptr, part.c_str(), static_cast<int>(part.size())),
                     SIZE_MAX);
    if (part.size() == bytes.size()) return out;
    out += '/';
    bytes.remove_prefix(part.size() + 1);
  }
}

std::string percent_decode(std::string_view encoded) {
  std::string spaced(encoded);
  std::ranges::replace(spaced, '+', ' ');
  int size = 0;
  char* made = curl().easy_unescape(nullptr, spaced.c_str(), 0, &size);
  return take_text(made, size);
}

std::optional<std::time_t> parse_http_date(const std::string& spelling) {
  const std::time_t moment = curl().getdate(spelling.c_str(), nullptr);
  return moment < 0 ? std::nullopt : std::optional(moment);
}

} // namespace dscheckpoint::store::s3
